package carry

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/helper"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// Only a process inside a PID namespace can read or set its counter, so the helper visits the frozen container.
// A restored one would start again at 2, and give out the pids of children that a program still remembers.

func lastPid(c reach.Container) (int, error) {
	output, err := visitPidCounter(c.Namespace("pid"))
	if err != nil {
		return 0, fmt.Errorf("read the pid counter: %w", err)
	}
	return strconv.Atoi(output)
}

func setLastPid(namespace string, last int) error {
	if _, err := visitPidCounter(namespace, strconv.Itoa(last)); err != nil {
		return fmt.Errorf("set the pid counter: %w", err)
	}
	return nil
}

// SparePids is for containers that are about to be restored into the PID namespace at that path. What CRIU runs
// beside them there is then given none of their pids.
func SparePids(namespace string, containers []image.Dir) error {
	taken := []int{1}
	for _, images := range containers {
		tree, err := images.Processes()
		if err != nil {
			return err
		}
		for _, p := range tree {
			for _, id := range append(p.GetThreads(), p.GetPgid(), p.GetSid()) {
				taken = append(taken, int(id))
			}
		}
	}
	return setLastPid(namespace, beforeWidestGap(taken))
}

// beforeWidestGap goes by the lowest pid_max that kernels have by default.
func beforeWidestGap(taken []int) (pid int) {
	const pidMax = 32768
	taken = append(slices.DeleteFunc(taken, func(pid int) bool { return pid >= pidMax }), pidMax)
	slices.Sort(taken)
	widest := 0
	for i, next := range taken[1:] {
		if next-taken[i] > widest {
			pid, widest = taken[i], next-taken[i]
		}
	}
	return pid
}

func visitPidCounter(namespace string, args ...string) (string, error) {
	var output []byte
	err := proc.InNamespace(namespace, func() (err error) {
		visitor := exec.Command(helper.Path, args...)
		visitor.Args[0], visitor.Env = helper.PidCounter, []string{"GOMAXPROCS=1"}
		output, err = visitor.CombinedOutput()
		return err
	})
	text := strings.TrimSpace(string(output))
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, text)
	}
	return text, nil
}
