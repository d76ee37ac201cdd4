package kept

import (
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// reservedMark begins the file of a reserved address. What the file held before follows it.
const reservedMark = "drover-v1:"

// HostLocal is the folder in which the IPAM plugin host-local keeps a file for each address that is taken. The file
// names a sandbox, and the plugin removes it when that ends. One that names no sandbox stays taken.
//
// The plugin's own commands could only give an address up and ask for it again, and another pod could get it in between.
type HostLocal string

// UsualHostLocal has the folders of the networks that name no other place.
const UsualHostLocal = "/var/lib/cni/networks"

// Lease is an address's file.
type Lease struct {
	Reserved bool
	// holder is what the plugin wrote, or empty for an address that was free when it was reserved.
	holder string
}

// Sandbox returns the ID of the one that was given the address, or "".
func (l Lease) Sandbox() string {
	id, _, _ := strings.Cut(l.holder, "\r\n")
	return id
}

// Leases lists the addresses that are taken.
func (h HostLocal) Leases() (map[netip.Addr]Lease, error) {
	entries, err := os.ReadDir(string(h))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	leases := map[netip.Addr]Lease{}
	for _, entry := range entries {
		if addr, notOne := netip.ParseAddr(entry.Name()); notOne == nil {
			if text, gone := os.ReadFile(h.file(addr)); gone == nil {
				holder, reserved := strings.CutPrefix(string(text), reservedMark)
				leases[addr] = Lease{reserved, holder}
			}
		}
	}
	return leases, err
}

// Reserve makes the wanted addresses the only reserved ones, and returns the leases. An address that is no longer
// wanted goes back to its sandbox if that runs. runs is called while the plugin can take no address back.
func (h HostLocal) Reserve(wanted map[netip.Addr]bool, runs func(sandbox string) (bool, error)) (now map[netip.Addr]Lease, err error) {
	err = h.locked(func(leases map[netip.Addr]Lease) error {
		err := h.mark(slices.Collect(maps.Keys(wanted)), leases)
		for addr, lease := range leases {
			if lease.Reserved && !wanted[addr] {
				delete(leases, addr)
				err = errors.Join(err, h.release(addr, lease, runs))
			}
		}
		now = leases
		return err
	})
	return now, err
}

// locked calls change while the plugin waits.
func (h HostLocal) locked(change func(map[netip.Addr]Lease) error) error {
	if err := os.MkdirAll(string(h), 0o755); err != nil {
		return err
	}
	lock, err := os.OpenFile(filepath.Join(string(h), "lock"), os.O_CREATE|os.O_RDONLY, 0o750)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	leases, err := h.Leases()
	if err != nil {
		return err
	}
	return change(leases)
}

func (h HostLocal) mark(addrs []netip.Addr, leases map[netip.Addr]Lease) (err error) {
	for _, addr := range addrs {
		if lease := leases[addr]; !lease.Reserved {
			leases[addr] = Lease{true, lease.holder}
			err = errors.Join(err, os.WriteFile(h.file(addr), []byte(reservedMark+lease.holder), 0o600))
		}
	}
	return err
}

func (h HostLocal) release(addr netip.Addr, lease Lease, runs func(string) (bool, error)) error {
	if running, err := runs(lease.Sandbox()); err != nil {
		return err
	} else if running {
		return os.WriteFile(h.file(addr), []byte(lease.holder), 0o600)
	}
	return os.Remove(h.file(addr))
}

func (h HostLocal) file(addr netip.Addr) string { return filepath.Join(string(h), addr.String()) }
