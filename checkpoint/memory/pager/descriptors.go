package pager

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// descriptors keeps the loader from getting a new descriptor, unless it asks.
//
// Reading the event of a fork lets that fork go on, and no call shows an event without reading it. But
// this one comes with a descriptor: if there is no room for that, the read fails and the fork goes on waiting.
var descriptors descriptorRation

type descriptorRation struct {
	// mu is held shared by a read that must fail for a fork.
	mu           sync.RWMutex
	plenty, none unix.Rlimit
}

func (r *descriptorRation) ration() error {
	// The standard streams take these, and poll needs a limit of at least its number of descriptors.
	const taken = 3
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &r.plenty); err != nil {
		return err
	}
	r.plenty.Cur, r.none = r.plenty.Max, unix.Rlimit{Cur: taken, Max: r.plenty.Max}
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &r.none)
}

// with lets do open files. Meanwhile no fault is read.
func (r *descriptorRation) with(do func() error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.plenty.Cur == 0 {
		return do()
	}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &r.plenty); err != nil {
		return err
	}
	return errors.Join(do(), unix.Setrlimit(unix.RLIMIT_NOFILE, &r.none))
}

var errForkWaits = errors.New("the process is forking")

// readUnlessFork is like read, but fails with errForkWaits.
func (u userfaultfd) readUnlessFork() (message, bool, error) {
	descriptors.mu.RLock()
	defer descriptors.mu.RUnlock()
	m, ok, err := u.read()
	if errors.Is(err, unix.EMFILE) {
		err = errForkWaits
	}
	return m, ok, err
}
