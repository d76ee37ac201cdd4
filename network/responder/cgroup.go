package responder

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"
)

// kubeletCgroup returns the ID of the process's cgroup2 cgroup. It refuses one that holds this
// process too, since that is not the kubelet's own.
func kubeletCgroup(pid int) (uint64, error) {
	path, err := cgroupPath(pid)
	if err != nil {
		return 0, fmt.Errorf("find the kubelet's cgroup: %w", err)
	}
	own, err := cgroupPath(os.Getpid())
	if err != nil {
		return 0, err
	}
	if path == "/" || strings.HasPrefix(own+"/", path+"/") {
		return 0, fmt.Errorf("the kubelet shares the cgroup2 cgroup %s with other programs; run it in one of its own, as a systemd service does", path)
	}
	if strings.HasPrefix(path+"/", "/../") {
		return 0, fmt.Errorf("the kubelet's cgroup %s is outside this cgroup namespace", path)
	}
	root, err := cgroup2Root()
	if err != nil {
		return 0, err
	}
	dir := filepath.Join(root, path)
	var stat unix.Stat_t
	members, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err := errors.Join(err, unix.Stat(dir, &stat)); err != nil {
		return 0, fmt.Errorf("find the kubelet's cgroup: %w", err)
	}
	if !slices.Contains(strings.Fields(string(members)), strconv.Itoa(pid)) {
		return 0, fmt.Errorf("the kubelet is not in %s; is cgroup2 mounted from another cgroup namespace?", dir)
	}
	return stat.Ino, nil
}

func cgroupPath(pid int) (string, error) {
	_, path, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err == nil && path == "" {
		err = fmt.Errorf("process %d is in no cgroup2 cgroup", pid)
	}
	return path, err
}

func cgroup2Root() (string, error) {
	for _, dir := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var fs unix.Statfs_t
		if unix.Statfs(dir, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC {
			return dir, nil
		}
	}
	return "", errors.New("cgroup2 is mounted neither at /sys/fs/cgroup nor at /sys/fs/cgroup/unified")
}
