package freezer

import (
	"errors"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// PidsByInnerPid lists the processes of a frozen cgroup by the pids that they see.
func (c Cgroup) PidsByInnerPid() (map[int]int, error) {
	pids, err := c.Pids()
	if err != nil {
		return nil, err
	}
	byInner := map[int]int{}
	for _, pid := range pids {
		status, err := proc.StatusOf(pid)
		if err == nil {
			byInner[status.InnerID()] = pid
		} else if !errors.Is(err, unix.ESRCH) {
			return nil, err
		}
	}
	return byInner, nil
}
