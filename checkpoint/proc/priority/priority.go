// Package priority gives the work of a pause the node's CPUs first, on cgroup v1 and v2.
//
// CRIU runs a part of a dump, and all of a restore, inside the container's cgroup. On v2 that cannot be left for
// one controller alone, and a real-time policy is denied there on kernels with CONFIG_RT_GROUP_SCHED. So the
// weights and limits on the way to it are changed for a moment.
package priority

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"drover.dev/drover/checkpoint/proc/freezer"
)

const noteVersion = 1

// Claim names one user of a Board.
type Claim string

// Board holds a node's controls for any number of claims, which may overlap. A node has only one at a time.
type Board struct {
	// Note is the file from which a later Board puts back what this one could not. It need not outlast a reboot.
	Note string
	// Limit is how long a claim lasts that is neither renewed nor released.
	Limit time.Duration

	mu      sync.Mutex
	changes map[Control]*change
	expiry  map[Claim]*time.Timer
}

// change is what a control held before, and holds now.
type change struct {
	Own    string `json:"own"`
	Raised string `json:"raised"`
	claims []Claim
}

type note struct {
	Version int                 `json:"version"`
	Changes map[Control]*change `json:"changes"`
}

// Raise holds the controls until Release. Calling it again renews the claim, and takes in cgroups that
// have been made or set since. One that does not exist is no error.
func (b *Board) Raise(claim Claim, wishes []Wish) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.renew(claim)
	var due []Control
	var errs []error
	for _, wish := range wishes {
		present, err := wish.Control.read()
		if err != nil {
			errs = append(errs, unlessGone(err))
			continue
		}
		held := b.changes[wish.Control]
		if !wish.metBy(present) {
			if held == nil {
				held = &change{}
				b.changes[wish.Control] = held
			}
			held.Own, held.Raised, due = present, wish.Value, append(due, wish.Control)
		}
		if held != nil && !slices.Contains(held.claims, claim) {
			held.claims = append(held.claims, claim)
		}
	}
	if due != nil {
		if err := b.writeNote(); err != nil {
			return err
		}
	}
	for _, control := range due {
		errs = append(errs, unlessGone(control.write(b.changes[control].Raised)))
	}
	return errors.Join(errs...)
}

// Lower takes a weight down to the wish, for whenever no claim holds it. One that is lower already stays.
func (b *Board) Lower(wish Wish) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if held := b.changes[wish.Control]; held != nil {
		if wish.metBy(held.Own) {
			held.Own = wish.Value
		}
		return b.writeNote()
	}
	present, err := wish.Control.read()
	if err != nil || !wish.metBy(present) {
		return err
	}
	return wish.Control.write(wish.Value)
}

func (b *Board) renew(claim Claim) {
	if b.expiry == nil {
		b.expiry, b.changes = map[Claim]*time.Timer{}, map[Control]*change{}
	}
	if timer := b.expiry[claim]; timer != nil {
		timer.Reset(b.Limit)
		return
	}
	// What fails here stays on the board, for the next Release to try and report.
	b.expiry[claim] = time.AfterFunc(b.Limit, func() { _ = b.Release(claim) })
}

// Release puts back the controls that no other claim holds. It leaves those that someone else has set meanwhile.
func (b *Board) Release(claim Claim) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if timer := b.expiry[claim]; timer != nil {
		timer.Stop()
		delete(b.expiry, claim)
	}
	for _, held := range b.changes {
		held.claims = slices.DeleteFunc(held.claims, func(other Claim) bool { return other == claim })
	}
	return b.putBackUnclaimed()
}

// Recover puts back what an earlier Board has left. It comes before the first Raise.
func (b *Board) Recover() error {
	data, err := os.ReadFile(b.Note)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var left note
	if err := errors.Join(err, json.Unmarshal(data, &left)); err != nil {
		return fmt.Errorf("read %s: %w", b.Note, err)
	} else if left.Version != noteVersion {
		return fmt.Errorf("%s has version %d, want %d", b.Note, left.Version, noteVersion)
	}
	return (&Board{Note: b.Note, changes: left.Changes}).putBackUnclaimed()
}

func (b *Board) putBackUnclaimed() error {
	before := len(b.changes)
	var errs []error
	for control, held := range b.changes {
		if len(held.claims) > 0 {
			continue
		}
		present, err := control.read()
		if err == nil && present == held.Raised {
			err = control.write(held.Own)
		}
		if err = unlessGone(err); err == nil {
			delete(b.changes, control)
		}
		errs = append(errs, err)
	}
	if len(b.changes) < before {
		errs = append(errs, b.writeNote())
	}
	return errors.Join(errs...)
}

func (b *Board) writeNote() error {
	if len(b.changes) == 0 {
		return unlessGone(os.Remove(b.Note))
	}
	data, err := json.Marshal(note{noteVersion, b.changes})
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(b.Note), 0o700), os.WriteFile(b.Note+".new", data, 0o600)); err != nil {
		return err
	}
	return os.Rename(b.Note+".new", b.Note)
}

func unlessGone(err error) error {
	if freezer.Gone(err) {
		return nil
	}
	return err
}
