// Package facade keeps what the kernel tells a moved pod about itself, where no interface can set it:
// the device and inode numbers of the files that it holds, its place in a folder that it is listing,
// and its tasks' start times and CPU clocks.
//
// The source notes what the pod was last told. The target's shim finds the restored counterparts, and
// has package hook edit the results of the pod's system calls for as long as the pod lives.
package facade

import (
	"cmp"
	"fmt"
	"path/filepath"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/state"
)

const (
	notesVersion = 1
	notesFile    = "facade.notes"

	// MaxEntries bounds a container's table, which takes about 120 bytes of the kernel's memory for each:
	// four for a held file, and one for a task or a name that a listing has yet to yield.
	MaxEntries = 4 << 20
)

var format = state.Notes[notes]{Subject: "what the container was told", Version: notesVersion, MaxBytes: 64 * MaxEntries}

// notes are what one container was told. IDs are as it sees them.
type notes struct {
	Version   int
	Files     []heldFile
	Listings  []listing
	Threads   map[int]hook.Thread
	Processes map[int]hook.Process
	// Reliance says why the container must not go on without the facade, or is empty.
	Reliance string
}

// holding says how a process holds a file: by a descriptor, or by the mapping at an address.
type holding struct {
	Pid, Fd int
	Mapped  bool
	Address uint64
}

type heldFile struct {
	Holding holding
	Shown   hook.Identity
}

// listing is an open folder that has been read from.
type listing struct {
	Pid, Fd int
	// Remaining are the names that it has yet to yield.
	Remaining []hook.Name
}

func (n *notes) entries() int {
	const perFile = 4 // Its device and itself, and the one that each displaces.
	count := 1 + perFile*len(n.Files) + len(n.Threads) + len(n.Processes)
	for _, l := range n.Listings {
		count += 1 + len(l.Remaining)
	}
	return count
}

// readNotes returns empty ones for a checkpoint that was stored without any.
func readNotes(images image.Dir) (*notes, error) {
	n, err := format.Load(filepath.Join(string(images), notesFile))
	if n != nil && n.entries() > MaxEntries {
		return nil, fmt.Errorf("the notes on what the container was told have over %d entries", MaxEntries)
	}
	return cmp.Or(n, &notes{}), err
}
