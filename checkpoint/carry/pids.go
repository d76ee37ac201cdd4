package carry

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint/helper"
	"drover.dev/drover/checkpoint/proc/reach"
)

// Only a process inside a PID namespace can read or set its counter, so the helper visits the frozen container.
// A restored one would start again at 2, and give out the pids of children that a program still remembers.

func lastPid(c reach.Container) (int, error) {
	output, err := visitPidCounter(c)
	if err != nil {
		return 0, fmt.Errorf("read the pid counter: %w", err)
	}
	return strconv.Atoi(output)
}

func setLastPid(c reach.Container, pid int) error {
	if _, err := visitPidCounter(c, strconv.Itoa(pid)); err != nil {
		return fmt.Errorf("set the pid counter: %w", err)
	}
	return nil
}

func visitPidCounter(c reach.Container, args ...string) (string, error) {
	var output []byte
	err := c.InNamespace("pid", func() (err error) {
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
