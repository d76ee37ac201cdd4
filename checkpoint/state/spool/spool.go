// Package spool is the sink for a pod that has nowhere to run yet.
package spool

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/state"
)

const (
	version      = 1
	manifestFile = "index.json"
	// maxSpooledPasses bounds the files that a sender can have made.
	maxSpooledPasses = 1 << 14
)

// Spool keeps a Capture on disk, for a pod that does not exist yet. Once it is
// sealed it outlasts a power cut, and can be restored any number of times.
//
// Memory is applied as it arrives. The passes over all other parts are kept as
// they came, since only a pod has the places for them.
type Spool struct {
	dir string
	// durable makes a file or a folder outlast a power cut.
	durable func(path string) error
	changes changes

	mu       sync.Mutex
	begun    int
	manifest manifest
	// applying has a lock for each container's memory.
	applying map[string]*sync.Mutex
}

type manifest struct {
	Version int          `json:"version"`
	Passes  []storedPass `json:"passes"`
	// Memory names the containers that have some.
	Memory []string `json:"memory"`
}

type storedPass struct {
	Kind   state.Kind `json:"kind"`
	Name   string     `json:"name"`
	Number int        `json:"number"`

	bytes int64
}

func (p storedPass) part() state.Part { return state.Part{Kind: p.Kind, Name: p.Name} }

// New makes an empty one in dir.
func New(dir string) (*Spool, error) {
	return &Spool{dir: dir, durable: syncPath, manifest: manifest{Version: version}, applying: map[string]*sync.Mutex{}}, os.MkdirAll(dir, 0o700)
}

// NewFleeting is New for a spool that is only on its way to the snapshot store, and need not outlast a power cut.
func NewFleeting(dir string) (*Spool, error) {
	s, err := New(dir)
	s.durable = func(string) error { return nil }
	return s, err
}

// Open opens a sealed one.
func Open(dir string) (*Spool, error) {
	s := &Spool{dir: dir}
	data, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err == nil {
		err = json.Unmarshal(data, &s.manifest)
	}
	if err != nil {
		return nil, fmt.Errorf("open the stored checkpoint: %w", err)
	}
	if s.manifest.Version != version {
		return nil, fmt.Errorf("the stored checkpoint has version %d, and this release reads only %d", s.manifest.Version, version)
	}
	return s, nil
}

// memoryDir hashes the name, which is the sender's.
func (s *Spool) memoryDir(container string) string {
	return filepath.Join(s.dir, fmt.Sprintf("memory-%x", sha256.Sum256([]byte(container))))
}

func (s *Spool) passFile(pass storedPass) string {
	return filepath.Join(s.dir, fmt.Sprint("pass-", pass.Number))
}

// Receive returns once a pass is on disk, so that the last one is all that the pause waits for.
func (s *Spool) Receive(part state.Part, r io.Reader) error {
	s.mu.Lock()
	s.begun++
	pass, kept := storedPass{Kind: part.Kind, Name: part.Name, Number: s.begun}, len(s.manifest.Passes)+len(s.manifest.Memory)
	s.mu.Unlock()
	if part == state.Restart() {
		return s.drop(func(storedPass) bool { return true })
	}
	if kept >= maxSpooledPasses {
		return fmt.Errorf("a stored checkpoint has at most %d passes", maxSpooledPasses)
	}
	if part.Kind == state.KindMemory {
		return s.receiveMemory(part.Name, r)
	}
	file, err := os.OpenFile(s.passFile(pass), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	pass.bytes, err = io.Copy(file, r)
	if err := errors.Join(err, file.Close(), s.durable(file.Name())); err != nil {
		return err
	}
	if err := s.drop(func(earlier storedPass) bool { return part.Whole() && earlier.part() == part }); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.manifest.Passes = append(s.manifest.Passes, pass)
	return nil
}

func (s *Spool) drop(needless func(storedPass) bool) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.manifest.Passes = slices.DeleteFunc(s.manifest.Passes, func(pass storedPass) bool {
		if needless(pass) {
			err = errors.Join(err, os.Remove(s.passFile(pass)))
		}
		return needless(pass)
	})
	return err
}

// Bloated reports whether its passes have come to take so much room, or time to replay, that state.Restart would pay.
func (s *Spool) Bloated() bool {
	const leastGain = 64 << 20
	s.mu.Lock()
	defer s.mu.Unlock()
	var first, later int64
	seen := map[state.Part]bool{}
	for _, pass := range s.manifest.Passes {
		if seen[pass.part()] {
			later += pass.bytes
		} else {
			first, seen[pass.part()] = first+pass.bytes, true
		}
	}
	return later > first+leastGain || len(s.manifest.Passes) > maxSpooledPasses/4
}

func (s *Spool) receiveMemory(container string, r io.Reader) error {
	s.mu.Lock()
	if s.applying[container] == nil {
		s.applying[container], s.manifest.Memory = &sync.Mutex{}, append(s.manifest.Memory, container)
	}
	applying := s.applying[container]
	s.mu.Unlock()
	applying.Lock()
	defer applying.Unlock()

	dir := s.memoryDir(container)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := memory.ReceiveNoting(r, dir, s.changes.note); err != nil {
		return err
	}
	return errors.Join(eachEntry(dir, func(name string) error { return s.durable(filepath.Join(dir, name)) }), s.durable(dir))
}

// Tee returns a sink that also keeps here what it delivers.
func (s *Spool) Tee(sink state.Sink) state.Sink {
	return func(ctx context.Context, part state.Part, write func(io.Writer) error) error {
		r, w := io.Pipe()
		kept := make(chan error)
		go func() {
			err := s.Receive(part, r)
			if err == nil {
				_, err = io.Copy(io.Discard, r) // Even an empty write needs a reader.
			}
			r.CloseWithError(err)
			kept <- err
		}()
		err := sink(ctx, part, func(out io.Writer) error {
			err := write(io.MultiWriter(out, w))
			w.CloseWithError(err)
			return err
		})
		w.CloseWithError(err)
		if keepErr := <-kept; err == nil {
			return keepErr
		}
		return err
	}
}

// Seal ends the spool. No Receive may be running.
func (s *Spool) Seal() error {
	data, err := json.Marshal(s.manifest)
	if err != nil {
		return err
	}
	if err := renameio.WriteFile(filepath.Join(s.dir, manifestFile), data, 0o600); err != nil {
		return err
	}
	attempt := filepath.Dir(s.dir)
	return errors.Join(s.durable(s.dir), s.durable(attempt), s.durable(filepath.Dir(attempt)))
}

// Open returns the last pass over a part.
func (s *Spool) Open(part state.Part) (io.ReadCloser, error) {
	for _, pass := range slices.Backward(s.manifest.Passes) {
		if part == pass.part() {
			return os.Open(s.passFile(pass))
		}
	}
	return nil, fmt.Errorf("the stored checkpoint has no %q", part.Name)
}

// Staging is what a spool is restored into.
type Staging interface {
	Receive(context.Context, state.Part, io.Reader) error
	// MemoryDir must be on the spool's file system.
	MemoryDir(container string) (string, error)
}

// Replay gives a staging all but the excepted part.
func (s *Spool) Replay(ctx context.Context, staging Staging, except state.Part) error {
	for _, container := range s.manifest.Memory {
		to, err := staging.MemoryDir(container)
		if err != nil {
			return err
		}
		from := s.memoryDir(container)
		if err := eachEntry(from, func(name string) error { return os.Link(filepath.Join(from, name), filepath.Join(to, name)) }); err != nil {
			return err
		}
	}
	for _, pass := range s.manifest.Passes {
		if part := pass.part(); part != except {
			file, err := os.Open(s.passFile(pass))
			if err != nil {
				return err
			}
			if err := errors.Join(staging.Receive(ctx, part, file), file.Close()); err != nil {
				return fmt.Errorf("%s: %w", part.Name, err)
			}
		}
	}
	return nil
}

func eachEntry(dir string, do func(name string) error) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		err = errors.Join(err, do(entry.Name()))
	}
	return err
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
