package carry

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/tracee"
)

var pageSize = uint64(os.Getpagesize())

// guest is a halted process that makes calls for this one.
type guest struct {
	pid  int
	call tracee.Call
	// page holds the calls' arguments, once one has needed it.
	page uint64
}

func visit(pid int, use func(*guest) error) func(tracee.Call) error {
	return func(call tracee.Call) error {
		g := &guest{pid: pid, call: call}
		return errors.Join(use(g), g.unmap())
	}
}

// inside visits any thread of a process.
func (c container) inside(halted tracee.Halted, inner int, use func(*guest) error) error {
	pid, err := c.pid(inner)
	if err != nil {
		return err
	}
	if err := halted.Borrow(pid, visit(pid, use)); err != nil {
		return fmt.Errorf("%s: %w", title(pid), err)
	}
	return nil
}

// mapPage makes a shared mapping, which never becomes one with a neighbour.
func (g *guest) mapPage() (err error) {
	if g.page == 0 {
		g.page, err = g.call(unix.SYS_MMAP, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS, ^uint64(0), 0)
	}
	return err
}

func (g *guest) unmap() (err error) {
	if g.page != 0 {
		_, err = g.call(unix.SYS_MUNMAP, g.page, pageSize)
		g.page = 0
	}
	return err
}

// put writes a value of fixed size to the guest's page, and returns its address.
func (g *guest) put(value any) (uint64, error) {
	data, err := binary.Append(nil, binary.NativeEndian, value)
	if uint64(len(data)) > pageSize {
		return 0, unix.E2BIG
	}
	if err := errors.Join(err, g.mapPage()); err != nil {
		return 0, err
	}
	_, err = unix.ProcessVMWritev(g.pid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(g.page), Len: len(data)}}, 0)
	return g.page, err
}

// fetch reads a value back from the guest's page.
func (g *guest) fetch(value any) error {
	data := make([]byte, binary.Size(value))
	if _, err := unix.ProcessVMReadv(g.pid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(g.page), Len: len(data)}}, 0); err != nil {
		return err
	}
	_, err := binary.Decode(data, binary.NativeEndian, value)
	return err
}
