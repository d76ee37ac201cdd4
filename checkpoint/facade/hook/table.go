package hook

import (
	"hash/fnv"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// TableVersion is raised by a change to the layout of a table. An agent reads those of shims of earlier releases.
const TableVersion = 1

const keyBytes, valueBytes = 24, 32

type kind uint32

const (
	kindDevice kind = iota + 1
	kindInode
	kindListing
	kindEntry
	kindSpace
	kindThread
	kindProcess
	kindClerk
)

type key struct {
	Kind          kind
	Scope         uint32
	First, Second uint64
}

type value [4]uint64

// Device is numbered as inside the kernel.
type Device uint32

const minorBits = 20

// DeviceOf takes an st_dev.
func DeviceOf(number uint64) Device {
	return Device(unix.Major(number)<<minorBits | unix.Minor(number))
}

// Identity is what tells one file from another.
type Identity struct {
	Device Device
	Inode  uint64
}

// Listing is an open folder whose entries are filtered. Tag is the signal that F_SETSIG has given its description.
type Listing struct {
	Folder uint64
	Tag    uint32
}

// MaxTag is the highest signal.
const MaxTag = 64

// Name stands for the name of an entry.
type Name uint64

// NameHash returns what stands for a name. The program computes the same.
func NameHash(name []byte) Name {
	sum := fnv.New64a()
	sum.Write(name)
	return Name(sum.Sum64())
}

// Tick is the unit of the times in /proc.
const Tick = 10 * time.Millisecond

// Usage is CPU time.
type Usage struct{ User, System time.Duration }

// Plus returns the sum.
func (u Usage) Plus(other Usage) Usage { return Usage{u.User + other.User, u.System + other.System} }

// Thread is a thread's past.
type Thread struct {
	Usage
	// Started is in ticks of its container's boot-time clock.
	Started uint64
}

// Process is a process's past.
type Process struct{ Own, Children Usage }

// Entries are gathered for a Table.
type Entries struct {
	keys   []key
	values []value
}

func (e *Entries) add(k key, v value) { e.keys, e.values = append(e.keys, k), append(e.values, v) }

// ShowDevice shows every file of one device as on another.
func (e *Entries) ShowDevice(actual, shown Device) {
	e.add(key{Kind: kindDevice, Scope: uint32(actual)}, value{uint64(shown)})
}

// ShowFile takes the identity that the file has after ShowDevice.
func (e *Entries) ShowFile(actual, shown Identity) {
	e.add(key{Kind: kindInode, Scope: uint32(actual.Device), First: actual.Inode}, value{uint64(shown.Device), shown.Inode})
}

// Filter makes a listing yield only those names, until it is rewound.
func (e *Entries) Filter(l Listing, names []Name) {
	e.add(key{Kind: kindListing, Scope: l.Tag, First: l.Folder}, value{})
	for _, name := range names {
		e.add(key{kindEntry, l.Tag, l.Folder, uint64(name)}, value{})
	}
}

// AddContainer takes the node's boot-time clock at the end of the restore, and by how many ticks the container's is ahead.
func (e *Entries) AddContainer(space Space, restoredAt time.Duration, aheadBy int64) {
	e.add(key{Kind: kindSpace, Scope: uint32(space)}, value{uint64(restoredAt), uint64(aheadBy)})
}

// AddThread takes an ID inside the container.
func (e *Entries) AddThread(space Space, id int, t Thread) {
	e.add(key{Kind: kindThread, Scope: uint32(space), First: uint64(id)}, value{uint64(t.User), uint64(t.System), t.Started})
}

// AddProcess takes an ID inside the container.
func (e *Entries) AddProcess(space Space, id int, p Process) {
	e.add(key{Kind: kindProcess, Scope: uint32(space), First: uint64(id)},
		value{uint64(p.Own.User), uint64(p.Own.System), uint64(p.Children.User), uint64(p.Children.System)})
}

// Table is what one pod is shown. The zero value changes nothing.
type Table struct{ entries *ebpf.Map }

// Close leaves the table with its pod.
func (t Table) Close() { _ = t.entries.Close() }

// Fill takes effect at once.
func (t Table) Fill(e Entries) error {
	if len(e.keys) == 0 {
		return nil
	}
	_, err := t.entries.BatchUpdate(e.keys, e.values, nil)
	return err
}

// RemoveContainer undoes AddContainer, without which its threads and processes are not looked up.
func (t Table) RemoveContainer(space Space) {
	_ = t.entries.Delete(key{Kind: kindSpace, Scope: uint32(space)}) // It is absent after a failed restore.
}

func (t Table) find(k key) (v value, found bool) {
	found = t.entries != nil && t.entries.Lookup(&k, &v) == nil
	return v, found
}

// Shown returns the identity that the pod sees.
func (t Table) Shown(id Identity) Identity {
	if device, ok := t.find(key{Kind: kindDevice, Scope: uint32(id.Device)}); ok {
		id.Device = Device(device[0])
	}
	if file, ok := t.find(key{Kind: kindInode, Scope: uint32(id.Device), First: id.Inode}); ok {
		return Identity{Device(file[0]), file[1]}
	}
	return id
}

// Filters reports whether a listing is filtered.
func (t Table) Filters(l Listing) bool {
	_, found := t.find(key{Kind: kindListing, Scope: l.Tag, First: l.Folder})
	return found
}

// Yields reports whether a filtered listing lets a name through.
func (t Table) Yields(l Listing, name Name) bool {
	_, found := t.find(key{kindEntry, l.Tag, l.Folder, uint64(name)})
	return found
}

// RestoredAt returns what AddContainer was given, or 0.
func (t Table) RestoredAt(space Space) time.Duration {
	v, _ := t.find(key{Kind: kindSpace, Scope: uint32(space)})
	return time.Duration(v[0])
}

// Thread returns what AddThread was given.
func (t Table) Thread(space Space, id int) (Thread, bool) {
	v, found := t.find(key{Kind: kindThread, Scope: uint32(space), First: uint64(id)})
	return Thread{Usage{time.Duration(v[0]), time.Duration(v[1])}, v[2]}, found
}

// Process returns what AddProcess was given, or nothing.
func (t Table) Process(space Space, id int) Process {
	v, _ := t.find(key{Kind: kindProcess, Scope: uint32(space), First: uint64(id)})
	return Process{Usage{time.Duration(v[0]), time.Duration(v[1])}, Usage{time.Duration(v[2]), time.Duration(v[3])}}
}
