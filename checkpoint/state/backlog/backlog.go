// Package backlog is the sink for a standby that holds a checkpoint. Passes wait there until they make a whole one
// again, so a source that dies in between has damaged nothing.
package backlog

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"drover.dev/drover/checkpoint/state"
)

// maxPasses bounds the files that a sender can have made.
const maxPasses = 1 << 14

// Backlog lasts no longer than its process, so it syncs nothing.
type Backlog struct {
	dir string

	mu     sync.Mutex
	begun  int
	passes []pass
}

type pass struct {
	part state.Part
	path string
}

// New makes an empty one in dir.
func New(dir string) (*Backlog, error) { return &Backlog{dir: dir}, os.MkdirAll(dir, 0o700) }

// Receive keeps one pass. It may be called for different parts at once.
func (b *Backlog) Receive(part state.Part, r io.Reader) error {
	b.mu.Lock()
	b.begun++
	number := b.begun
	b.mu.Unlock()
	if number > maxPasses {
		return fmt.Errorf("a standby takes at most %d passes between two checkpoints", maxPasses)
	}
	file, err := os.Create(filepath.Join(b.dir, fmt.Sprint(number)))
	if err != nil {
		return err
	}
	_, err = io.Copy(file, r)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.passes = append(b.passes, pass{part, file.Name()})
	return nil
}

// Apply hands on the passes that wait, in their order, and drops them. No Receive may be running.
func (b *Backlog) Apply(receive func(state.Part, io.Reader) error) error {
	for ; len(b.passes) > 0; b.passes = b.passes[1:] {
		next := b.passes[0]
		file, err := os.Open(next.path)
		if err != nil {
			return err
		}
		if err := errors.Join(receive(next.part, file), file.Close(), os.Remove(next.path)); err != nil {
			return fmt.Errorf("%s: %w", next.part.Name, err)
		}
	}
	b.begun = 0
	return nil
}
