package tracee

import (
	"encoding/binary"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

var pageSize = uint64(os.Getpagesize())

// Guest is a halted process that makes calls for this one.
type Guest struct {
	Pid int
	// Call makes a system call, and returns its result or its errno.
	Call func(number uint64, args ...uint64) (uint64, error)
	// Page holds the calls' arguments, once one has needed it.
	Page uint64
}

// MapPage makes a shared mapping, which never becomes one with a neighbour.
func (g *Guest) MapPage() (err error) {
	if g.Page == 0 {
		g.Page, err = g.Call(unix.SYS_MMAP, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS, ^uint64(0), 0)
	}
	return err
}

// CallWith makes a call whose last argument is the address of a value.
func (g *Guest) CallWith(value any, number uint64, args ...uint64) error {
	at, err := g.Put(value)
	if err == nil {
		_, err = g.Call(number, append(args, at)...)
	}
	return err
}

// unmap frees the page, if there is one.
func (g *Guest) unmap() (err error) {
	if g.Page != 0 {
		_, err = g.Call(unix.SYS_MUNMAP, g.Page, pageSize)
	}
	return err
}

// Put writes a value of fixed size to the guest's page, and returns its address.
func (g *Guest) Put(value any) (uint64, error) {
	data, err := binary.Append(nil, binary.NativeEndian, value)
	if uint64(len(data)) > pageSize {
		return 0, unix.E2BIG
	}
	if err := errors.Join(err, g.MapPage()); err != nil {
		return 0, err
	}
	_, err = proc.Poke(g.Pid, uintptr(g.Page), data)
	return g.Page, err
}

// Fetch reads a value back from the guest's page.
func (g *Guest) Fetch(value any) error {
	data := make([]byte, binary.Size(value))
	if _, err := proc.Peek(g.Pid, uintptr(g.Page), data); err != nil {
		return err
	}
	_, err := binary.Decode(data, binary.NativeEndian, value)
	return err
}
