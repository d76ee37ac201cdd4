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
	"path/filepath"

	"drover.dev/drover/checkpoint/carry/sockets"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/state"
)

const notesVersion = 2

var format = state.Notes[notes]{Subject: "carried state", Version: notesVersion, MaxBytes: 256 << 20}

// notes holds only what differs from a fresh process or socket.
type notes struct {
	Version int
	// LastPid is the one that the container's PID namespace gave out last.
	LastPid int
	CPUs    cpus

	Processes []processState
	Threads   []threadState
	Stops     []stop

	Sockets   sockets.Notes
	Terminals []terminal
	Pipes     pipes
	// ProcFiles is set if a file of some process or thread is open.
	ProcFiles bool
	// Gathering is only among what was taken.
	Gathering gathering
}

func notesFile(images image.Dir) string { return filepath.Join(string(images), "drover-carried.gob") }
