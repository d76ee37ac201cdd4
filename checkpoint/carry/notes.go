// Package carry takes across what CRIU drops, gets wrong or refuses.
//
// A Source reads that state from one frozen container, and leaves notes among CRIU's images. A Target
// adjusts the images before the restore, and sets the state on the restored, frozen processes. What a
// Source had to take from the original, Undo puts back.
//
// Each kind of state has a file here, with its reading and its setting. Notes name processes and threads
// by the IDs that they have inside the container.
package carry

import (
	"bufio"
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"drover.dev/drover/checkpoint/criu/image"
)

const (
	notesVersion  = 1
	maxNotesBytes = 256 << 20
)

// notes holds only what differs from a fresh process or socket.
type notes struct {
	Version int
	// LastPid is the one that the container's PID namespace gave out last.
	LastPid int
	CPUs    cpus

	Processes []processState
	Threads   []threadState
	Stops     []stop

	Sockets      []socketState
	SocketFiles  []socketFile
	Listeners    []listener
	Queues       []datagramQueue
	GappedQueues []gappedQueue
	UDPQueues    []udpQueue
	Terminals    []terminal
	Pipes        pipes
	// ProcFiles is set if a file of some process or thread is open.
	ProcFiles bool
}

func notesFile(images image.Dir) string { return filepath.Join(string(images), "drover-carried.gob") }

func (n *notes) write(path string) error {
	n.Version = notesVersion
	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(n); err != nil {
		return err
	}
	if encoded.Len() > maxNotesBytes {
		return fmt.Errorf("the notes on carried state take over %d bytes", maxNotesBytes)
	}
	// A reader finds the earlier notes or these, also if this process dies.
	draft := path + ".new"
	if err := os.WriteFile(draft, encoded.Bytes(), 0o600); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// readNotes returns nil if there are none.
func readNotes(path string) (n *notes, err error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return n, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if err := gob.NewDecoder(bufio.NewReader(io.LimitReader(file, maxNotesBytes))).Decode(&n); err != nil {
		return nil, fmt.Errorf("read the notes on carried state: %w", err)
	}
	if n.Version != notesVersion {
		return nil, fmt.Errorf("the notes on carried state have version %d, and this node reads version %d", n.Version, notesVersion)
	}
	return n, nil
}
