package reach

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/tracee"
)

var pageSize = uint64(os.Getpagesize())

// Guest is a halted process that makes calls for this one.
type Guest struct {
	Pid  int
	Call tracee.Call
	// Page holds the calls' arguments, once one has needed it.
	Page uint64
}

// Visit adapts use to a borrowed thread, and frees the guest's page afterwards.
func Visit(pid int, use func(*Guest) error) func(tracee.Call) error {
	return func(call tracee.Call) error {
		g := &Guest{Pid: pid, Call: call}
		return errors.Join(use(g), g.Unmap())
	}
}

// Inside visits any thread of a process.
func (c Container) Inside(halted tracee.Halted, inner int, use func(*Guest) error) error {
	pid, err := c.Pid(inner)
	if err != nil {
		return err
	}
	if err := halted.Borrow(pid, Visit(pid, use)); err != nil {
		return fmt.Errorf("%s: %w", Title(pid), err)
	}
	return nil
}

// MapPage makes a shared mapping, which never becomes one with a neighbour.
func (g *Guest) MapPage() (err error) {
	if g.Page == 0 {
		g.Page, err = g.Call(unix.SYS_MMAP, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS, ^uint64(0), 0)
	}
	return err
}

// Unmap frees the page, if there is one.
func (g *Guest) Unmap() (err error) {
	if g.Page != 0 {
		_, err = g.Call(unix.SYS_MUNMAP, g.Page, pageSize)
		g.Page = 0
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
	_, err = unix.ProcessVMWritev(g.Pid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(g.Page), Len: len(data)}}, 0)
	return g.Page, err
}

// Fetch reads a value back from the guest's page.
func (g *Guest) Fetch(value any) error {
	data := make([]byte, binary.Size(value))
	if _, err := unix.ProcessVMReadv(g.Pid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(g.Page), Len: len(data)}}, 0); err != nil {
		return err
	}
	_, err := binary.Decode(data, binary.NativeEndian, value)
	return err
}
