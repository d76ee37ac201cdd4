package hook

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"iter"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// record is a struct linux_dirent64.
type record []byte

const nextAt, lengthAt, typeAt, nameAt = 8, 16, 18, 19

func (r record) name() Name {
	name, _, _ := bytes.Cut(r[nameAt:], []byte{0})
	return NameHash(name)
}

// records ends early at one that is damaged, since a program can write to its own buffer.
func records(buffer []byte) iter.Seq[record] {
	return func(yield func(record) bool) {
		for len(buffer) > nameAt {
			length := int(binary.NativeEndian.Uint16(buffer[lengthAt:]))
			if length <= nameAt+1 || length > len(buffer) || !yield(buffer[:length]) {
				return
			}
			buffer = buffer[length:]
		}
	}
}

// Folder is a descriptor of this process for a description that a container has open.
type Folder int

// BorrowFolder takes a process's descriptor. Close the result.
func BorrowFolder(pid, fd int) (Folder, error) {
	own, err := proc.CopyDescriptor(pid, fd)
	return Folder(own), err
}

// Close leaves the container's descriptor open.
func (f Folder) Close() { _ = unix.Close(int(f)) }

// Position means something only to this file system.
func (f Folder) Position() (int64, error) { return unix.Seek(int(f), 0, io.SeekCurrent) }

// SeekTo takes a Position.
func (f Folder) SeekTo(position int64) error {
	_, err := unix.Seek(int(f), position, io.SeekStart)
	return err
}

// Listing returns how the program would know the description.
func (f Folder) Listing() (Listing, error) {
	var stat unix.Stat_t
	tag, err := unix.FcntlInt(uintptr(f), unix.F_GETSIG, 0)
	err = errors.Join(err, unix.Fstat(int(f), &stat))
	return Listing{Folder: stat.Ino, Tag: uint32(tag)}, err
}

// Entry is a name, and the position from which it is read.
type Entry struct {
	Name     Name
	Position int64
}

// Entries reads from a position to the end.
func (f Folder) Entries(position int64) (entries []Entry, err error) {
	err = f.scan(position, 64<<10, func(e Entry) bool { entries = append(entries, e); return true })
	return entries, err
}

// scan reads from a position for as long as visit returns true.
func (f Folder) scan(position int64, bufferBytes int, visit func(Entry) bool) error {
	if err := f.SeekTo(position); err != nil {
		return err
	}
	for buffer := make([]byte, bufferBytes); ; {
		n, err := unix.Getdents(int(f), buffer)
		if errors.Is(err, unix.ENOENT) {
			return nil // It has been removed.
		} else if n <= 0 {
			return err
		}
		for r := range records(buffer[:n]) {
			if !visit(Entry{r.name(), position}) {
				return nil
			}
			position = int64(binary.NativeEndian.Uint64(r[nextAt:]))
		}
	}
}
