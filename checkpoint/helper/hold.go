package helper

import (
	"errors"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Outside is the name of a link to a cgroup that is not the container's.
const Outside = "outside"

// hold makes a restore end with the container frozen. Merely waiting here would be no hold: if CRIU were killed,
// the restored tasks would run.
func hold() error {
	if os.Getenv("CRTOOLS_SCRIPT_ACTION") != "pre-resume" {
		return nil
	}
	err := leaveAndFreeze()
	// At this stage CRIU ignores a script's failure, and would let the tasks run.
	if first, _ := strconv.Atoi(os.Getenv("CRTOOLS_INIT_PID")); err != nil && first > 0 {
		return errors.Join(err, syscall.Kill(first, syscall.SIGKILL))
	}
	return err
}

// leaveAndFreeze takes CRIU along, which restores from inside the container's cgroup.
func leaveAndFreeze() error {
	cgroups, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	for _, pid := range []int{os.Getppid(), os.Getpid()} {
		if err := set(path.Join(path.Dir(os.Args[0]), Outside, "cgroup.procs"), strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return set(freezerOf(string(cgroups)))
}

// freezerOf takes a /proc/PID/cgroup, and returns the file and the word that freeze that process.
func freezerOf(cgroups string) (control, frozen string) {
	for line := range strings.Lines(cgroups) {
		_, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, cgroup, _ := strings.Cut(rest, ":")
		if slices.Contains(strings.Split(controllers, ","), "freezer") {
			return "/sys/fs/cgroup/freezer" + cgroup + "/freezer.state", "FROZEN"
		} else if controllers == "" {
			control, frozen = "/sys/fs/cgroup"+cgroup+"/cgroup.freeze", "1"
		}
	}
	return control, frozen
}

// set writes to one of the kernel's files.
func set(file, value string) error {
	fd, err := syscall.Open(file, syscall.O_WRONLY, 0)
	if err == nil {
		_, err = syscall.Write(fd, []byte(value))
	}
	if err != nil {
		return &os.PathError{Op: "write " + value + " to", Path: file, Err: err}
	}
	return nil
}
