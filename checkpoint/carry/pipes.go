package carry

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

type pipes struct {
	// Quiet has each descriptor that reads an empty FIFO which is not hung up.
	Quiet []quietFIFO
	// Unread has the content of FIFOs without a reader, which CRIU does not dump.
	Unread []fifoContent
	// Ended has the descriptors of each pipe that has lost its writers. A restore gives standard input a new one.
	Ended [][]proc.Descriptor
}

type quietFIFO struct {
	At          proc.Descriptor
	Flags, Size int
}

type fifoContent struct {
	At   proc.Descriptor
	Size int
	Data []byte
}

func (s *Source) readPipes(c reach.Container, held *reach.Holdings) error {
	p := &s.notes.Pipes
	if err := c.BorrowEach(held.FIFOs, p.readFIFO); err != nil {
		return err
	}
	for _, all := range held.Pipes {
		err := c.Borrow(all[0], func(fd int) error {
			if reach.Readiness(fd)&unix.POLLHUP != 0 {
				p.Ended = append(p.Ended, all)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *pipes) readFIFO(d proc.Descriptor, fd int) error {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err != nil || flags&unix.O_PATH != 0 {
		return err
	}
	size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
	switch ready := reach.Readiness(fd); {
	case err != nil:
	case flags&unix.O_ACCMODE == unix.O_RDONLY && ready == 0:
		p.Quiet = append(p.Quiet, quietFIFO{d, flags, size})
	case ready&unix.POLLERR != 0:
		var data []byte
		if data, err = peekPipe(fd, size); len(data) > 0 {
			p.Unread = append(p.Unread, fifoContent{d, size, data})
		}
	}
	return err
}

func peekPipe(fd, size int) ([]byte, error) {
	unread, err := reach.UnreadBytes(fd)
	if unread == 0 {
		return nil, err
	}
	reader, err := reach.Reopen(fd, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer reach.Close(reader)
	copied, err := copyPipe(reader, size)
	if err != nil {
		return nil, err
	}
	defer reach.Close(copied)
	data := make([]byte, unread)
	if n, err := unix.Read(copied, data); n != unread {
		return nil, errors.Join(fmt.Errorf("only %d of %d unread bytes could be copied", max(n, 0), unread), err)
	}
	return data, nil
}

// copyPipe returns the end of a new pipe that has the same content, and no writer.
func copyPipe(reader, size int) (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return -1, err
	}
	defer reach.Close(ends[1])
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, size)
	if err == nil {
		_, err = unix.Tee(reader, ends[1], size, unix.SPLICE_F_NONBLOCK)
	}
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		reach.Close(ends[0])
		return -1, err
	}
	return ends[0], nil
}

func adjustFIFOs(c reach.Container, idle []quietFIFO) error {
	for _, f := range idle {
		err := c.Borrow(f.At, func(fd int) error {
			_, flagsErr := unix.FcntlInt(uintptr(fd), unix.F_SETFL, f.Flags)
			_, sizeErr := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, f.Size)
			return errors.Join(flagsErr, sizeErr)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func refillFIFOs(c reach.Container, contents []fifoContent) error {
	for _, content := range contents {
		if err := c.Borrow(content.At, content.refill); err != nil {
			return err
		}
	}
	return nil
}

// refilling keeps two containers that write to one FIFO from both finding it empty.
var refilling sync.Mutex

func (f fifoContent) refill(fd int) error {
	refilling.Lock()
	defer refilling.Unlock()
	if unread, err := reach.UnreadBytes(fd); unread > 0 || err != nil {
		return err
	}
	return reach.FillPipe(fd, unix.O_RDWR, f.Size, f.Data)
}

// endPipes finds the pipes that have a writer again, and makes for each one that has none.
func endPipes(c reach.Container, ended [][]proc.Descriptor, into *reach.Replacements) error {
	for _, all := range ended {
		if len(all) == 0 {
			continue
		}
		err := c.Borrow(all[0], func(fd int) error {
			if reach.Readiness(fd)&unix.POLLHUP != 0 {
				return nil
			}
			flags, flagsErr := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
			size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
			if err := errors.Join(err, flagsErr); err != nil {
				return err
			}
			copied, err := copyPipe(fd, size)
			if err != nil {
				return err
			}
			*into = append(*into, reach.Replacement{Fd: copied, Holders: all})
			_, err = unix.FcntlInt(uintptr(copied), unix.F_SETFL, flags)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// prepareFIFOs returns those of the quiet FIFOs that adjustFIFOs must see to.
func prepareFIFOs(images image.Dir, quiet []quietFIFO) ([]quietFIFO, error) {
	at := map[proc.Descriptor]bool{}
	for _, q := range quiet {
		at[q.At] = true
	}
	idle, err := fixups.OpenWithoutWriter(images, at)
	return slices.DeleteFunc(slices.Clone(quiet), func(q quietFIFO) bool { return !idle[q.At] }), err
}
