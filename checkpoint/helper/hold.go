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

// The FIFOs beside a script that runs in the pod's PID namespace, from where it cannot name CRIU. It writes CRIU's pid on
// the node to Question, and reads a byte from Answer when that process has left the container's cgroup.
const (
	Question = "hold-question"
	Answer   = "hold-answer"
)

// hold makes a restore end with the container frozen. Merely waiting here would be no hold: if CRIU were killed,
// the restored tasks would run.
func hold() error {
	if os.Getenv("CRTOOLS_SCRIPT_ACTION") != "pre-resume" {
		return nil
	}
	err := leaveAndFreeze()
	// At this stage CRIU ignores a script's failure, and would let the tasks run.
	if first, _ := strconv.Atoi(os.Getenv("CRTOOLS_INIT_PID")); err != nil && first > 0 {
		if inPodsNamespace() {
			first = -1 // All but the sandbox's.
		}
		return errors.Join(err, syscall.Kill(first, syscall.SIGKILL))
	}
	return err
}

func inPodsNamespace() bool { return os.Getppid() == 0 }

func beside(name string) string { return path.Join(path.Dir(os.Args[0]), name) }

// askToMoveCRIU does not wait for a listener that has ended.
func askToMoveCRIU() error {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return err
	}
	_, parent, _ := strings.Cut(string(status), "\nPPid:\t")
	parent, _, _ = strings.Cut(parent, "\n")
	answer, err := syscall.Open(beside(Answer), syscall.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(set(beside(Question), parent+"\n"), syscall.SetNonblock(answer, false)); err != nil {
		return err
	}
	if n, _ := syscall.Read(answer, make([]byte, 1)); n != 1 {
		return errors.New("CRIU was not moved out of the container's cgroup")
	}
	return nil
}

// leaveAndFreeze takes CRIU along, which restores from inside the container's cgroup.
func leaveAndFreeze() error {
	cgroups, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	leave := func(pid int) error { return set(beside(Outside+"/cgroup.procs"), strconv.Itoa(pid)) }
	if inPodsNamespace() {
		err = askToMoveCRIU()
	} else {
		err = leave(os.Getppid())
	}
	if err := errors.Join(err, leave(os.Getpid())); err != nil {
		return err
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

// set writes to one of the kernel's files, or to a FIFO.
func set(file, value string) error {
	fd, err := syscall.Open(file, syscall.O_WRONLY|syscall.O_NONBLOCK, 0)
	if err == nil {
		_, err = syscall.Write(fd, []byte(value))
	}
	if err != nil {
		return &os.PathError{Op: "write " + value + " to", Path: file, Err: err}
	}
	return nil
}
