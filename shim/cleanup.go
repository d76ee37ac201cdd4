package shim

import (
	"context"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
)

// cleaner adds to the stock clean-up of the containers of a shim that died.
type cleaner struct{ shim.Manager }

// Stop first undoes the mounts of a runc that died in a restore. runc would delete all that they show.
func (c cleaner) Stop(ctx context.Context, id string) (shim.StopStatus, error) {
	cwd, err := os.Getwd()
	if err != nil {
		return shim.StopStatus{}, err
	}
	runtime, err := bundle.Bundle(filepath.Join(filepath.Dir(cwd), id)).Runtime()
	if err == nil {
		err = mount.UnmountRecursive(filepath.Join(runtime.Root, id, "criu-root"), unix.MNT_DETACH)
	}
	if err != nil && !os.IsNotExist(err) {
		log.G(ctx).WithError(err).Warn("unmount what a restore left")
	}
	return c.Manager.Stop(ctx, id)
}
