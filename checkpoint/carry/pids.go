package carry

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
)

// Only a process inside a PID namespace can read or set its counter, so a shell visits the frozen container.
// A restored one would start again at 2, and give out the pids of children that a program still remembers.

const lastPidFile = "/proc/sys/kernel/ns_last_pid"

// lastPid leaves the counter so that the shell's own pid is given out again.
func (c container) lastPid() (int, error) {
	output, err := c.runShell(`echo $(($$ - 1)) >` + lastPidFile + ` && echo $(($$ - 1))`)
	if err != nil {
		return 0, fmt.Errorf("read the pid counter: %w", err)
	}
	return strconv.Atoi(output)
}

// setLastPid starts over where the pid is beyond this node's highest, as the kernel would.
func (c container) setLastPid(pid int) error {
	if _, err := c.runShell(fmt.Sprintf(`echo %d >%s || echo 1 >%[2]s`, pid, lastPidFile)); err != nil {
		return fmt.Errorf("set the pid counter: %w", err)
	}
	return nil
}

func (c container) runShell(script string) (string, error) {
	var output []byte
	err := c.inNamespace("pid", func() (err error) {
		shell := exec.Command("/bin/sh", "-c", script)
		shell.Env = []string{}
		output, err = shell.CombinedOutput()
		return err
	})
	text := strings.TrimSpace(string(output))
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, text)
	}
	return text, nil
}
