package held

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	filelock "github.com/checkpoint-restore/go-criu/v7/crit/images/file-lock"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// relock takes again the POSIX locks that CRIU restores and then loses. It opens
// each mapped file once more and closes it, which ends all of a process's POSIX
// locks on that file. SQLite's write-ahead log and LMDB both rest on such locks.
func (c *arriving) relock(ctx context.Context) error {
	const posixFlag = 1
	_, locks, err := image.Read[filelock.FileLockEntry](c.dir.Images().File("filelocks"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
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
	cgroup, err := c.cgroup()
	if err != nil {
		return err
	}
	lost, err := findLost(cgroup, byOwner)
	if err != nil || len(lost) == 0 {
		return err
	}
	return tracee.WithStopped(ctx, cgroup, func() error {
		for pid, locks := range lost {
			if err := tracee.Borrow(pid, func(call tracee.Call) error { return takeLocks(pid, call, locks) }); err != nil {
				return fmt.Errorf("take the file locks of process %d again: %w", locks[0].GetPid(), err)
			}
		}
		return nil
	})
}

// findLost takes locks by their owner's PID in the container, and returns those
// that are missing by its PID on the node.
func findLost(cgroup freezer.Cgroup, byOwner map[int][]*filelock.FileLockEntry) (map[int][]*filelock.FileLockEntry, error) {
	pids, err := cgroup.Pids()
	if err != nil {
		return nil, err
	}
	lost := map[int][]*filelock.FileLockEntry{}
	for _, pid := range pids {
		proc, err := procfs.NewProc(pid)
		if err != nil {
			return nil, err
		}
		inner, err := innerPid(proc.PID)
		if err != nil {
			return nil, err
		}
		for _, lock := range byOwner[inner] {
			info, err := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%d", pid, lock.GetFd()))
			if err != nil {
				return nil, err
			}
			if !strings.Contains(string(info), ": POSIX ") {
				lost[pid] = append(lost[pid], lock)
			}
		}
	}
	return lost, nil
}

func takeLocks(pid int, call tracee.Call, locks []*filelock.FileLockEntry) error {
	// The process's own memory may not have arrived yet.
	size := uint64(os.Getpagesize())
	scratch, err := call(unix.SYS_MMAP, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, ^uint64(0), 0)
	if err != nil {
		return err
	}
	for _, lock := range locks {
		// struct flock, with its padding.
		request, _ := binary.Append(nil, binary.NativeEndian, struct {
			Type, Whence int16
			_            int32
			Start, Len   int64
			_            int64
		}{Type: int16(lock.GetType()), Start: lock.GetStart(), Len: lock.GetLen()})
		if _, err := unix.PtracePokeData(pid, uintptr(scratch), request); err != nil {
			return err
		}
		if _, err := call(unix.SYS_FCNTL, uint64(lock.GetFd()), unix.F_SETLK, scratch); err != nil {
			return err
		}
	}
	_, err = call(unix.SYS_MUNMAP, scratch, size)
	return err
}
