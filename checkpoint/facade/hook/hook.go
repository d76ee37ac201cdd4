// Package hook is the kernel's side of the facade: an eBPF program that edits the results of system calls
// in moved pods, by a table for each.
//
// Every system call of the node passes the program, so the shims share one copy. Nothing is pinned: the
// kernel removes it when the last of them has ended.
package hook

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

//go:embed bpf/hook.o
var object []byte

// Hook is a share in the node's program.
type Hook struct {
	link                  link.Link
	tables, rings, owners *ebpf.Map
	// slots is only held: the kernel schedules no task work from a map that no process has open.
	slots *ebpf.Map
}

// whereabouts are the kernel's IDs of a Hook's parts.
type whereabouts struct {
	Link                         link.ID
	Tables, Rings, Owners, Slots ebpf.MapID
}

// Join finds the program by a note in dir, which must not outlast a reboot, or else loads it.
func Join(dir string) (*Hook, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	sum := sha256.Sum256(object)
	note, err := os.OpenFile(filepath.Join(dir, fmt.Sprintf("hook-%x", sum[:8])), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = note.Close() }()
	if err := unix.Flock(int(note.Fd()), unix.LOCK_EX); err != nil {
		return nil, err
	}
	var at whereabouts
	if json.NewDecoder(note).Decode(&at) == nil {
		if h, err := at.open(); err == nil {
			h.forgetOrphans()
			return h, nil
		}
	}
	h, err := Load()
	if err != nil {
		return nil, err
	}
	if at, err = h.whereabouts(); err == nil {
		text, _ := json.Marshal(at)
		_, err = note.WriteAt(text, 0) // What may follow it is never read.
	}
	if err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

// Load attaches a copy of the program that no other process finds. The error says why this node cannot.
func Load() (h *Hook, err error) {
	for _, m := range allMeans {
		if h, err = load(m); err == nil || errors.Is(err, errPreempted) {
			break
		}
	}
	return h, err
}

// means are what a kernel lets the program do; see bpf/memory.h and bpf/clerk.h.
type means struct{ write, yield bool }

// allMeans has the best first. The kernel refuses those that it lacks.
var allMeans = []means{{true, true}, {false, true}, {true, false}, {false, false}}

func load(m means) (*Hook, error) {
	spec, err := ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
	if err != nil {
		return nil, err
	}
	space, err := SpaceOf(os.Getpid())
	if err := errors.Join(err, spec.Variables["node_space"].Set(space), spec.Variables["numbers"].Set(callNumbers),
		spec.Variables["may_write"].Set(m.write), spec.Variables["may_yield"].Set(m.yield)); err != nil {
		return nil, err
	}
	if m.yield {
		spec.Programs["drover_facade"].Flags |= unix.BPF_F_SLEEPABLE
	}
	var loaded struct {
		Program *ebpf.Program `ebpf:"drover_facade"`
		Tables  *ebpf.Map     `ebpf:"tables"`
		Rings   *ebpf.Map     `ebpf:"rings"`
		Owners  *ebpf.Map     `ebpf:"owners"`
		Slots   *ebpf.Map     `ebpf:"slots"`
	}
	if err := spec.LoadAndAssign(&loaded, nil); err != nil {
		return nil, fmt.Errorf("load an eBPF program: %w", err)
	}
	defer func() { _ = loaded.Program.Close() }()
	h := &Hook{tables: loaded.Tables, rings: loaded.Rings, owners: loaded.Owners, slots: loaded.Slots}
	if h.link, err = link.AttachTracing(link.TracingOptions{Program: loaded.Program}); err != nil {
		h.Close()
		return nil, fmt.Errorf("attach an eBPF program to system calls: %w", err)
	}
	if err := checkPreemption(loaded.Program); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (h *Hook) whereabouts() (at whereabouts, err error) {
	info, err := h.link.Info()
	if err != nil {
		return at, err
	}
	var errs [4]error
	at.Link = info.ID
	at.Tables, errs[0] = idOf(h.tables)
	at.Rings, errs[1] = idOf(h.rings)
	at.Owners, errs[2] = idOf(h.owners)
	at.Slots, errs[3] = idOf(h.slots)
	return at, errors.Join(errs[:]...)
}

func idOf(m *ebpf.Map) (ebpf.MapID, error) {
	info, err := m.Info()
	if err != nil {
		return 0, err
	}
	id, _ := info.ID()
	return id, nil
}

func (at whereabouts) open() (*Hook, error) {
	h := &Hook{}
	var errs [5]error
	h.link, errs[0] = link.NewFromID(at.Link)
	h.tables, errs[1] = ebpf.NewMapFromID(at.Tables)
	h.rings, errs[2] = ebpf.NewMapFromID(at.Rings)
	h.owners, errs[3] = ebpf.NewMapFromID(at.Owners)
	h.slots, errs[4] = ebpf.NewMapFromID(at.Slots)
	if err := errors.Join(errs[:]...); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

// forgetOrphans frees what shims have left behind that were killed.
func (h *Hook) forgetOrphans() {
	var pod Network
	var owner uint32
	var orphans []Network
	for owners := h.owners.Iterate(); owners.Next(&pod, &owner); {
		if unix.Kill(int(owner), 0) == unix.ESRCH {
			orphans = append(orphans, pod)
		}
	}
	for _, pod := range orphans {
		h.forget(pod)
	}
}

func (h *Hook) forget(pod Network) {
	_, _, _ = h.tables.Delete(pod), h.rings.Delete(pod), h.owners.Delete(pod) // A pod need not have all three.
}

// Close gives up the share.
func (h *Hook) Close() {
	if h.link != nil {
		_ = h.link.Close()
	}
	_, _, _, _ = h.tables.Close(), h.rings.Close(), h.owners.Close(), h.slots.Close()
}
