package held

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// queue is a descriptor of our own for another process's inotify instance.
type queue int

// length is in bytes.
func (q queue) length() (int, error) { return reach.UnreadBytes(int(q)) }

// discard drops all but the last keep bytes of events.
func (q queue) discard(keep int) error {
	length, err := q.length()
	if err != nil || length <= keep {
		return err
	}
	_, err = unix.Read(int(q), make([]byte, length-keep))
	return err
}

// flag adds to the mask of the watch with that number, which must be of the open file.
func (q queue) flag(number, file int, flags uint32) error {
	found, err := unix.InotifyAddWatch(int(q), fmt.Sprint("/proc/self/fd/", file), flags|unix.IN_MASK_ADD)
	if err == nil && found != number {
		return fmt.Errorf("it is number %d, and was %d", found, number)
	}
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

// eachQueue visits the inotify instances of frozen processes, once for each descriptor.
func eachQueue(processes reach.Container, visit func(proc.Descriptor, queue) error) error {
	for _, inner := range processes.InnerPids() {
		fds, err := proc.Fds(processes[inner])
		if err != nil {
			return err
		}
		for _, fd := range fds {
			if name, _ := os.Readlink(proc.Link(processes[inner], fd)); name != inotifyLink {
				continue
			}
			d := proc.Descriptor{Pid: inner, Fd: fd}
			if err := processes.Borrow(d, func(own int) error { return visit(d, queue(own)) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func procPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }
