package held

import (
	"errors"
	"fmt"
	"os"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// queue is a descriptor of our own for another process's inotify instance.
type queue int

func openQueue(pid, fd int) (queue, error) {
	own, err := proc.CopyDescriptor(pid, fd)
	return queue(own), err
}

func (q queue) close() { _ = unix.Close(int(q)) }

// length is in bytes.
func (q queue) length() (int, error) {
	length, err := unix.IoctlGetUint32(int(q), unix.TIOCINQ)
	return int(length), err
}

// discard drops all but the last keep bytes of events.
func (q queue) discard(keep int) error {
	length, err := q.length()
	if err != nil || length <= keep {
		return err
	}
	_, err = unix.Read(int(q), make([]byte, length-keep))
	return err
}

// overflow leaves IN_Q_OVERFLOW in an empty queue, which is how inotify says that
// events were lost. Only the kernel can put it there: so the queue is flooded
// with events for a file in scratch, and those are taken out again.
func (q queue) overflow(scratch string) error {
	file, err := os.CreateTemp(scratch, "flood")
	if err != nil {
		return err
	}
	defer func() { _, _ = file.Close(), os.Remove(file.Name()) }()
	wd, err := unix.InotifyAddWatch(int(q), file.Name(), unix.IN_ACCESS|unix.IN_MODIFY)
	if err != nil {
		return err
	}
	one := make([]byte, 1)
	for before, now := -1, 0; now > before && err == nil; {
		// Like events in a row would be merged.
		for i := 0; i < 256 && err == nil; i++ {
			if _, err = file.WriteAt(one, 0); err == nil {
				_, err = file.ReadAt(one, 0)
			}
		}
		if before = now; err == nil {
			now, err = q.length()
		}
	}
	// The full queue has no room for this watch's IN_IGNORED.
	_, removeErr := unix.InotifyRmWatch(int(q), uint32(wd))
	return errors.Join(err, removeErr, q.discard(unix.SizeofInotifyEvent))
}

// innerPid returns the PID that a process has in its container.
func innerPid(pid int) (int, error) {
	status, err := proc.StatusOf(pid)
	return status.InnerID(), err
}

// eachQueue visits the inotify instances of frozen processes, once for each descriptor.
func eachQueue(pids []int, visit func(proc.Descriptor, queue) error) error {
	for _, pid := range pids {
		task, err := procfs.NewProc(pid)
		if err != nil {
			return err
		}
		inner, err := innerPid(task.PID)
		if err != nil {
			return err
		}
		fds, err := task.FileDescriptors()
		if err != nil {
			return err
		}
		for _, fd := range fds {
			if name, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", pid, fd)); name != inotifyLink {
				continue
			}
			q, err := openQueue(pid, int(fd))
			if err != nil {
				return err
			}
			err = visit(proc.Descriptor{Pid: inner, Fd: int(fd)}, q)
			if q.close(); err != nil {
				return err
			}
		}
	}
	return nil
}

func procPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }
