package shim

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/shim"
	runc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
)

// restoreRoot is where runc binds a container's root during a restore, in the container's state folder.
const restoreRoot = "criu-root"

// cleaner adds to the stock clean-up after a shim. containerd asks for it for the sandbox alone.
type cleaner struct{ shim.Manager }

// Stop first removes what the shim has left of a restore: frozen containers, and the mounts of each runc that died with it.
func (c cleaner) Stop(ctx context.Context, id string) (shim.StopStatus, error) {
	cwd, err := os.Getwd()
	if err == nil {
		stopped := bundle.Bundle(cwd).Sibling(id)
		err = errors.Join(killFrozen(ctx, stopped), unmountRestores(stopped))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warn("remove what a restore left")
	}
	return c.Manager.Stop(ctx, id)
}

// killFrozen spares the kubelet processes that no signal of its own can end.
func killFrozen(ctx context.Context, sandbox bundle.Bundle) error {
	runtime, err := sandbox.Runtime()
	if err != nil {
		return err
	}
	client := &runc.Runc{Command: runtime.Binary, Root: runtime.Root}
	all, err := client.List(ctx)
	for _, c := range all {
		if c.Status == "paused" && c.Annotations[annotationSandboxID] == sandbox.ID() {
			err = errors.Join(err, client.Delete(ctx, c.ID, &runc.DeleteOpts{Force: true}))
		}
	}
	return err
}

func unmountRestores(stopped bundle.Bundle) error {
	runtime, err := stopped.Runtime()
	if err != nil {
		return err
	}
	roots, err := fs.Glob(os.DirFS(runtime.Root), "*/"+restoreRoot)
	for _, root := range roots {
		id, root := filepath.Dir(root), filepath.Join(runtime.Root, root)
		// containerd may have removed the container's bundle already.
		spec, unread := stopped.Sibling(id).Spec()
		if errors.Is(unread, fs.ErrNotExist) || unread == nil && (id == stopped.ID() || spec.Annotations[annotationSandboxID] == stopped.ID()) {
			err = errors.Join(err, mount.UnmountRecursive(root, unix.MNT_DETACH), os.Remove(root), os.Remove(filepath.Dir(root)))
		}
	}
	return err
}
