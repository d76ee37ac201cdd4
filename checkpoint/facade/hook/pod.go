package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Network is the cookie of a network namespace, by which the program knows a pod.
type Network uint64

// OwnNetwork returns that of the calling thread.
func OwnNetwork() (Network, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(socket) }()
	cookie, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return 0, fmt.Errorf("read the cookie of a network namespace, which needs Linux 5.14: %w", err)
	}
	return Network(cookie), nil
}

// Space is the inode number of a PID namespace, by which the program knows a container.
type Space uint32

// SpaceOf returns that of a process.
func SpaceOf(pid int) (Space, error) {
	var stat unix.Stat_t
	err := unix.Stat(fmt.Sprintf("/proc/%d/ns/pid", pid), &stat)
	return Space(stat.Ino), err
}

// Pod is a pod that the program serves, with this process's help.
type Pod struct {
	hook    *Hook
	network Network
	ring    *ring
	// Table is the zero value until Begin.
	Table Table
	clerk *clerk
}

// Serve takes tens of milliseconds. The pod sees no difference until it has a table with entries.
func (h *Hook) Serve(network Network) (*Pod, error) {
	requests, err := newRing()
	if err != nil {
		return nil, err
	}
	p := &Pod{hook: h, network: network, ring: requests}
	if err := errors.Join(h.owners.Put(network, uint32(os.Getpid())), h.rings.Put(network, requests.Map)); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Begin gives the pod an empty table with room for that many entries. It takes an RCU grace period.
func (p *Pod) Begin(entries int) error {
	p.end()
	m, err := ebpf.NewMap(&ebpf.MapSpec{Name: "drover_table", Type: ebpf.Hash, KeySize: keyBytes, ValueSize: valueBytes, MaxEntries: uint32(entries + 1)})
	if err != nil {
		return err
	}
	p.Table = Table{m}
	if p.clerk, err = startClerk(p.ring, p.Table); err != nil {
		return err
	}
	return p.hook.tables.Put(p.network, m)
}

func (p *Pod) end() {
	if p.clerk != nil {
		p.clerk.stop()
	}
	p.Table.Close()
	p.clerk, p.Table = nil, Table{}
}

// Close frees the pod's table.
func (p *Pod) Close() {
	p.hook.forget(p.network)
	p.end()
	p.ring.close()
}

// Address finds a Pod from another process.
type Address struct {
	Version     int
	Table, Ring ebpf.MapID
}

// Address is valid from Begin to Close.
func (p *Pod) Address() (Address, error) {
	table, err := idOf(p.Table.entries)
	requests, ringErr := idOf(p.ring.Map)
	return Address{TableVersion, table, requests}, errors.Join(err, ringErr)
}

func (a Address) open(id ebpf.MapID) (*ebpf.Map, error) {
	if a.Version != TableVersion {
		return nil, fmt.Errorf("the pod's facade has version %d, and this release reads version %d", a.Version, TableVersion)
	}
	m, err := ebpf.NewMapFromID(id)
	if err != nil {
		return nil, fmt.Errorf("open the pod's facade: %s", err.Error()) // Not to be taken for a process that has ended.
	}
	return m, nil
}

// OpenTable opens the pod's table. Close it.
func (a Address) OpenTable() (Table, error) {
	m, err := a.open(a.Table)
	return Table{m}, err
}

// AwaitServed returns when no result of a frozen pod's calls has yet to be edited.
func (a Address) AwaitServed(ctx context.Context) error {
	m, err := a.open(a.Ring)
	if err != nil {
		return err
	}
	requests, err := mapRing(m)
	if err != nil {
		return err
	}
	defer requests.close()
	table, err := a.OpenTable()
	if err != nil {
		return err
	}
	defer table.Close()
	stopping := func() bool { clerk, _ := table.find(key{Kind: kindClerk}); return clerk[2] != 0 }
	for (!requests.empty() || stopping()) && ctx.Err() == nil {
		time.Sleep(100 * time.Microsecond)
	}
	return ctx.Err()
}
