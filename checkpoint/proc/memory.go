package proc

import (
	"encoding/binary"
	"fmt"
	"os"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Mappings reads /proc/PID/maps.
func Mappings(pid int) ([]*procfs.ProcMap, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	return process.ProcMaps()
}

// MappingLink is the path that leads to a mapping's file.
func MappingLink(pid int, m *procfs.ProcMap) string {
	return fmt.Sprintf("/proc/%d/map_files/%x-%x", pid, m.StartAddr, m.EndAddr)
}

// Peek fills data from a task's memory, as far as that is mapped.
func Peek(id int, address uintptr, data []byte) (int, error) {
	return unix.ProcessVMReadv(id, []unix.Iovec{{Base: unsafe.SliceData(data), Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: address, Len: len(data)}}, 0)
}

// Poke writes to a task's memory.
func Poke(id int, address uintptr, data []byte) (int, error) {
	return unix.ProcessVMWritev(id, []unix.Iovec{{Base: unsafe.SliceData(data), Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: address, Len: len(data)}}, 0)
}

// Bits of a /proc/PID/pagemap entry.
const (
	PagePresent   = 1 << 63
	PageSwapped   = 1 << 62
	PageGuard     = 1 << 58
	PageProtected = 1 << 57
	PageExclusive = 1 << 56
	PageSoftDirty = 1 << 55
)

// PageHas reports whether the entry of the page at an address has a bit.
func PageHas(pid int, address, bit uint64) (bool, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return false, err
	}
	defer func() { _ = pagemap.Close() }()
	var entry [8]byte
	_, err = pagemap.ReadAt(entry[:], int64(address/uint64(os.Getpagesize()))*int64(len(entry)))
	return binary.NativeEndian.Uint64(entry[:])&bit != 0, err
}
