package carry

import (
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

func setOwners(c reach.Container, halted tracee.Halted, owners []fixups.ThreadOwner) error {
	for _, o := range owners {
		err := c.Inside(halted, o.At.Pid, func(g *tracee.Guest) error {
			return g.CallWith([2]uint32{fixups.OwnerIsThread, o.Tid}, unix.SYS_FCNTL, uint64(o.At.Fd), unix.F_SETOWN_EX)
		})
		if err != nil {
			return fmt.Errorf("send the signals of descriptor %d to thread %d: %w", o.At.Fd, o.Tid, err)
		}
	}
	return nil
}

func openThreadFiles(c reach.Container, files []fixups.ThreadFile, into *reach.Replacements) error {
	const kept = unix.O_ACCMODE | unix.O_APPEND | unix.O_NONBLOCK | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_PATH
	for _, f := range files {
		fd, err := c.Open(f.Path, f.Flags&kept)
		if err == nil {
			*into = append(*into, reach.Replacement{Fd: fd, Holders: f.Holders})
		}
		if err == nil && f.Position > 0 {
			_, err = unix.Seek(fd, f.Position, io.SeekStart)
		}
		if err != nil {
			return fmt.Errorf("open %q: %w", f.Path, err)
		}
	}
	return nil
}
