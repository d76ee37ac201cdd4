package node

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// A host path is compared up to these sizes.
const maxHostBytes, maxHostNames = 1 << 30, 100_000

// addHostPaths adds a digest of what each container sees of the node's own files, under "NAME at MOUNTPATH".
func addHostPaths(contents map[string]string, object *corev1.Pod, pod journal.Pod) error {
	for _, container := range replacement.LongRunning(&object.Spec) {
		for _, mount := range container.VolumeMounts {
			i := slices.IndexFunc(pod.Containers, func(c journal.Container) bool { return c.Name == container.Name })
			if i < 0 || !slices.ContainsFunc(object.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.HostPath != nil }) {
				continue
			}
			spec, err := pod.Containers[i].Bundle.Spec()
			if err != nil {
				return err
			}
			for _, m := range spec.Mounts {
				if filepath.Clean(m.Destination) != filepath.Join("/", mount.MountPath) {
					continue
				}
				sum, err := digestOf(m.Source)
				if err != nil {
					return v1alpha1.Problemf(v1alpha1.ReasonHostPath, "volume %s cannot be compared between nodes: %v", mount.Name, err)
				}
				contents[container.Name+" at "+mount.MountPath] = v1alpha1.HostContent + sum
			}
		}
	}
	return nil
}

// HookMounts returns the pod's SourceReport.HookMounts.
func HookMounts(pod journal.Pod) (map[string]string, error) {
	digests := map[string]string{}
	for _, c := range pod.Containers {
		mounts, err := c.Bundle.HookMounts()
		if err != nil && !proc.Gone(err) {
			return nil, err
		}
		for _, m := range mounts {
			if m.Source == "" || digests[m.Source] != "" {
				continue
			}
			if digests[m.Source], err = digestOf(m.Source); err != nil {
				return nil, v1alpha1.Problemf(v1alpha1.ReasonHostPath, "the mount at %s of container %s cannot be compared between nodes: %v", m.Path, c.Name, err)
			}
		}
	}
	return digests, nil
}

// CheckHookMounts compares another node's HookMounts with this one's files.
func CheckHookMounts(digests map[string]string, node string) error {
	for _, path := range slices.Sorted(maps.Keys(digests)) {
		if own, err := digestOf(path); err != nil || own != digests[path] {
			return v1alpha1.Problemf(v1alpha1.ReasonHostPath, "a runtime hook has mounted %s, which is missing or has other files on %s", path, node)
		}
	}
	return nil
}

// digestOf sums up the names, owners, modes and content of a file or a tree, and not their times.
func digestOf(top string) (string, error) {
	hash := sha256.New()
	var names, bytes int64
	err := filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		var system unix.Statfs_t
		if err == nil && info.Mode().Type() != fs.ModeSymlink {
			err = unix.Statfs(path, &system)
		}
		if err != nil {
			return err
		}
		owner := info.Sys().(*syscall.Stat_t)
		target, _ := os.Readlink(path) // Only a link has one.
		_, _ = fmt.Fprintf(hash, "%q %s %d %d %q\n", path[len(top):], info.Mode(), owner.Uid, owner.Gid, target)
		switch names, bytes = names+1, bytes+info.Size(); {
		case names > maxHostNames || bytes > maxHostBytes:
			return fmt.Errorf("it has over %d files or %d MiB", maxHostNames, maxHostBytes>>20)
		case info.Mode().Type() == fs.ModeSymlink:
			return nil
		case system.Blocks == 0:
			return fmt.Errorf("%s shows the state of the node's kernel", path)
		case info.IsDir():
			return nil
		case !info.Mode().IsRegular():
			return fmt.Errorf("%s is a socket, a pipe or a device", path)
		}
		file, err := os.Open(path)
		if err == nil {
			_, _ = fmt.Fprintln(hash, info.Size())
			_, err = io.CopyN(hash, file, info.Size())
		}
		return errors.Join(err, file.Close())
	})
	return hex.EncodeToString(hash.Sum(nil)), err
}
