package held

import (
	"context"
	"fmt"
	"strings"

	filelock "github.com/checkpoint-restore/go-criu/v7/crit/images/file-lock"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// relock takes again the POSIX locks that CRIU restores and then loses. It opens
// each mapped file once more and closes it, which ends all of a process's POSIX
// locks on that file. SQLite's write-ahead log and LMDB both rest on such locks.
func (c *arriving) relock(ctx context.Context) error {
	const posixFlag = 1
	locks, err := image.Entries[filelock.FileLockEntry](c.dir.Images().File("filelocks"))
	if err != nil {
		return err
	}
	byOwner := map[int][]*filelock.FileLockEntry{}
	for _, lock := range locks {
		if lock.GetFlag()&posixFlag != 0 {
			byOwner[int(lock.GetPid())] = append(byOwner[int(lock.GetPid())], lock)
		}
	}
	if len(byOwner) == 0 {
		return nil
	}
	cgroup, err := c.bundle.Cgroup()
	if err != nil {
		return err
	}
	lost, err := findLost(cgroup, byOwner)
	if err != nil || len(lost) == 0 {
		return err
	}
	return tracee.HoldCopy(ctx, cgroup, func(tracee.Halted) error {
		for pid, locks := range lost {
			if err := tracee.Borrow(pid, func(g *tracee.Guest) error { return takeLocks(g, locks) }); err != nil {
				return fmt.Errorf("take the file locks of process %d again: %w", locks[0].GetPid(), err)
			}
		}
		return nil
	})
}

// findLost takes locks by their owner's PID in the container, and returns those
// that are missing by its PID on the node.
func findLost(cgroup freezer.Cgroup, byOwner map[int][]*filelock.FileLockEntry) (map[int][]*filelock.FileLockEntry, error) {
	pids, err := cgroup.PidsByInnerPid()
	if err != nil {
		return nil, err
	}
	lost := map[int][]*filelock.FileLockEntry{}
	for inner, pid := range pids {
		for _, lock := range byOwner[inner] {
			info, err := proc.Info(pid, int(lock.GetFd()))
			if err != nil {
				return nil, err
			}
			if !strings.Contains(info, ": POSIX ") {
				lost[pid] = append(lost[pid], lock)
			}
		}
	}
	return lost, nil
}

// takeLocks uses the guest's page, since the process's own memory may not have arrived yet.
func takeLocks(g *tracee.Guest, locks []*filelock.FileLockEntry) error {
	for _, lock := range locks {
		// struct flock, with its padding.
		request := struct {
			Type, Whence int16
			_            int32
			Start, Len   int64
			_            int64
		}{Type: int16(lock.GetType()), Start: lock.GetStart(), Len: lock.GetLen()}
		if err := g.CallWith(request, unix.SYS_FCNTL, uint64(lock.GetFd()), unix.F_SETLK); err != nil {
			return err
		}
	}
	return nil
}
