package carry

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

type pipes struct {
	// Quiet has each descriptor that reads an empty FIFO which is not hung up.
	Quiet []quietFIFO
	// Unread has the content of FIFOs without a reader, which CRIU does not dump.
	Unread []fifoContent
	// Ended has the descriptors of each pipe that has lost its writers. A restore gives standard input a new one.
	Ended [][]descriptor
}

type quietFIFO struct {
	At          descriptor
	Flags, Size int
}

type fifoContent struct {
	At   descriptor
	Size int
	Data []byte
}

func (s *Source) readPipes(c container, held *holdings) error {
	p := &s.notes.Pipes
	for _, d := range held.fifos {
		if err := c.borrow(d, func(fd int) error { return p.readFIFO(d, fd) }); err != nil {
			return err
		}
	}
	for _, all := range held.pipes {
		err := c.borrow(all[0], func(fd int) error {
			if readiness(fd)&unix.POLLHUP != 0 {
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

func (p *pipes) readFIFO(d descriptor, fd int) error {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err != nil || flags&unix.O_PATH != 0 {
		return err
	}
	size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
	switch ready := readiness(fd); {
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
	unread, err := unreadBytes(fd)
	if unread == 0 {
		return nil, err
	}
	reader, err := reopen(fd, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer closeFd(reader)
	copied, err := copyPipe(reader, size)
	if err != nil {
		return nil, err
	}
	defer closeFd(copied)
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
	defer closeFd(ends[1])
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, size)
	if err == nil {
		_, err = unix.Tee(reader, ends[1], size, unix.SPLICE_F_NONBLOCK)
	}
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		closeFd(ends[0])
		return -1, err
	}
	return ends[0], nil
}

// openWithoutWriter has CRIU open the FIFOs that are only read, and quiet, as it does plain files. It opens a FIFO
// beside a writer of its own, whose leaving is a hang-up. The result is for adjustFIFOs.
func openWithoutWriter(images image.Dir, quiet []quietFIFO) (idle []quietFIFO, err error) {
	if len(quiet) == 0 {
		return nil, nil
	}
	holders, err := images.Descriptors()
	if err != nil {
		return nil, err
	}
	noted := map[descriptor]quietFIFO{}
	for _, q := range quiet {
		noted[q.At] = q
	}
	plain := map[uint32]uint32{} // A FIFO's entry refers to one for its path.
	err = image.Rewrite(images.File("files"), func(files []*fdinfo.FileEntry) ([]*fdinfo.FileEntry, error) {
		busy, paths := map[uint32]bool{}, map[uint32]bool{}
		for _, file := range files {
			if _, isQuiet := noted[descriptor(holders[file.GetId()])]; file.Fifo != nil && !isQuiet {
				busy[file.Fifo.GetPipeId()] = true
			}
		}
		for _, file := range files {
			if file.Fifo != nil && !busy[file.Fifo.GetPipeId()] {
				plain[file.GetId()], paths[file.Fifo.GetRegfId()] = file.Fifo.GetRegfId(), true
				idle = append(idle, noted[descriptor(holders[file.GetId()])])
			}
		}
		for _, file := range files {
			if file.Reg != nil && paths[file.GetId()] {
				const unseekable = ^uint64(0)
				file.Reg.Flags, file.Reg.Pos = new(file.Reg.GetFlags()|unix.O_NONBLOCK), new(unseekable)
			}
		}
		return slices.DeleteFunc(files, func(file *fdinfo.FileEntry) bool { return plain[file.GetId()] != 0 }), nil
	})
	if err != nil || len(plain) == 0 {
		return nil, err
	}
	for _, table := range images.Find("fdinfo-*") {
		err = errors.Join(err, image.Rewrite(table, func(entries []*fdinfo.FdinfoEntry) ([]*fdinfo.FdinfoEntry, error) {
			for _, entry := range entries {
				if id := plain[entry.GetId()]; id != 0 {
					entry.Id, entry.Type = &id, fdinfo.FdTypes_REG.Enum()
				}
			}
			return entries, nil
		}))
	}
	return idle, err
}

func (c container) adjustFIFOs(idle []quietFIFO) error {
	for _, f := range idle {
		err := c.borrow(f.At, func(fd int) error {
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

func (c container) refillFIFOs(contents []fifoContent) error {
	for _, content := range contents {
		if err := c.borrow(content.At, content.refill); err != nil {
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
	if unread, err := unreadBytes(fd); unread > 0 || err != nil {
		return err
	}
	both, err := reopen(fd, unix.O_RDWR)
	if err != nil {
		return err
	}
	defer closeFd(both)
	if _, err := unix.FcntlInt(uintptr(both), unix.F_SETPIPE_SZ, f.Size); err != nil {
		return err
	}
	if n, err := unix.Write(both, f.Data); n != len(f.Data) {
		return errors.Join(fmt.Errorf("only %d of %d unread bytes fit", max(n, 0), len(f.Data)), err)
	}
	return nil
}

// endPipes finds the pipes that have a writer again, and makes for each one that has none.
func (c container) endPipes(ended [][]descriptor, into *replacements) error {
	for _, all := range ended {
		if len(all) == 0 {
			continue
		}
		err := c.borrow(all[0], func(fd int) error {
			if readiness(fd)&unix.POLLHUP != 0 {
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
			*into = append(*into, replacement{copied, all})
			_, err = unix.FcntlInt(uintptr(copied), unix.F_SETFL, flags)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
