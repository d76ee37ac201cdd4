package fixups

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/mnt"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
)

// MaskKey is the name under which a dump is to take each of Masks for an external mount.
const MaskKey = "drover-mask"

// Masks lists the empty, read-only tmpfs mounts by which runc hides folders such as /proc/acpi. CRIU would run tar for each, on both nodes.
func Masks(pid int, spec *specs.Spec) (paths []string, err error) {
	mounts, err := proc.Mounts(pid)
	for _, m := range mounts {
		if m.FSType != "tmpfs" || m.Root != "/" || !slices.Contains(strings.Split(m.VFSOptions, ","), "ro") || !slices.Contains(spec.Linux.MaskedPaths, m.Mountpoint) {
			continue
		}
		if names, err := os.ReadDir(fmt.Sprintf("/proc/%d/root%s", pid, m.Mountpoint)); err == nil && len(names) == 0 {
			paths = append(paths, m.Mountpoint)
		}
	}
	return paths, err
}

// CompleteMasks has a restore mount each anew, as a file system of a kind whose content CRIU does not know.
func CompleteMasks(images image.Dir) error {
	for _, path := range images.Find("mountpoints-*") {
		if err := image.Rewrite(path, completeMasks); err != nil {
			return err
		}
	}
	return nil
}

func completeMasks(mounts []*mnt.MntEntry) ([]*mnt.MntEntry, error) {
	devices := map[uint32]bool{}
	for _, m := range mounts {
		if m.GetExtKey() != MaskKey {
			continue
		} else if m.GetFstype() != uint32(mnt.Fstype_TMPFS) || m.GetSbFlags()&unix.MS_RDONLY == 0 {
			return nil, fmt.Errorf("the mount at %s changed just before the pause", m.GetMountpoint())
		}
		devices[m.GetRootDev()], m.ExtKey = true, nil
	}
	for _, m := range mounts {
		if devices[m.GetRootDev()] {
			m.Fstype, m.Fsname = new(uint32(mnt.Fstype_AUTO)), new("tmpfs")
		}
	}
	return mounts, nil
}
