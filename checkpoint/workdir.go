package checkpoint

import (
	"os"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"
)

// RemoveWorkDir removes the folder of a Capture or a Staging, with the tmpfs of its images. A CRIU that was
// killed leaves the node's cgroups mounted there, and removing the folder's tree
// would remove those that are empty.
func RemoveWorkDir(dir string) error {
	if err := mount.UnmountRecursive(dir, unix.MNT_DETACH); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
