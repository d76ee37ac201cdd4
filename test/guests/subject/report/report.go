// Package report is what the test subject says about itself.
package report

import "time"

// State is the answer to GET /state.
type State struct {
	// Instance is drawn when the program starts, and lives only in its memory.
	Instance string
	Hostname string
	// Confined means that some thread may use fewer CPUs than the program began with.
	Confined bool
	// Corrupt describes the first page that does not hold what was last written to it.
	Corrupt string
	// Writes counts each writer thread's changes to memory.
	Writes []uint64
	// Hits counts the requests to /hit/NAME, by name.
	Hits map[string]int
	// LongestGap is the longest time for which the program did not run.
	LongestGap time.Duration
}

// Beat is the datagram that the subject keeps sending to a witness.
type Beat struct {
	Instance string
	// Number rises by one with each beat, so two copies of a program send the same ones.
	Number uint64
	// Corrupt is as in State, but from a look at a few pages only.
	Corrupt string
	// Changed describes what the kernel no longer has as it was when the program started.
	Changed string
}
