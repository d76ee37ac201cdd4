package reach

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// Replacement is a file that this process has open, to be put under descriptors of the container.
type Replacement struct {
	Fd      int
	Holders []proc.Descriptor
}

// Replacements own their descriptors.
type Replacements []Replacement

// Close closes this process's.
func (all *Replacements) Close() {
	for _, r := range *all {
		Close(r.Fd)
	}
}

// Replace has each holder take its new file.
func (c Container) Replace(halted tracee.Halted, all Replacements) error {
	for _, r := range all {
		for _, d := range r.Holders {
			if err := c.Inside(halted, d.Pid, func(g *tracee.Guest) error { return install(g, r.Fd, uint64(d.Fd)) }); err != nil {
				return fmt.Errorf("replace descriptor %d: %w", d.Fd, err)
			}
		}
	}
	return nil
}

// install sends the guest one of this process's descriptors, to take the place of one of its own.
func install(g *tracee.Guest, ours int, number uint64) (err error) {
	var pair [2]int32
	if err := g.CallWith(pair, unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_DGRAM, 0); err != nil {
		return err
	}
	if err := g.Fetch(&pair); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, closeIn(g, pair[0]), closeIn(g, pair[1])) }()
	sender, err := proc.CopyDescriptor(g.Pid, int(pair[0]))
	if err != nil {
		return err
	}
	defer Close(sender)
	if err := unix.Sendmsg(sender, nil, unix.UnixRights(ours), nil, 0); err != nil {
		return err
	}
	// A struct msghdr, and its control message.
	var received struct {
		Data                   [4]uint64
		Control, Length, Flags uint64
		Header                 unix.Cmsghdr
		Fd, Padding            int32
	}
	received.Control, received.Length, received.Fd = g.Page+unix.SizeofMsghdr, uint64(unix.CmsgSpace(4)), -1
	if _, err := g.Put(received); err != nil {
		return err
	}
	if _, err := g.Call(unix.SYS_RECVMSG, uint64(pair[1]), g.Page, unix.MSG_DONTWAIT); err != nil {
		return err
	}
	if err := g.Fetch(&received); err != nil {
		return err
	}
	flags, err := g.Call(unix.SYS_FCNTL, number, unix.F_GETFD)
	if err == nil {
		_, err = g.Call(unix.SYS_DUP3, uint64(received.Fd), number, flags&unix.FD_CLOEXEC*unix.O_CLOEXEC)
	}
	return errors.Join(err, closeIn(g, received.Fd))
}

func closeIn(g *tracee.Guest, fd int32) error {
	_, err := g.Call(unix.SYS_CLOSE, uint64(fd))
	return err
}
