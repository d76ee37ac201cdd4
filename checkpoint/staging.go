package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/files/held"
	"drover.dev/drover/checkpoint/logs"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/memory/charge"
	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/state"
)

// Staging receives a Capture for a parked pod. Files go straight to their
// places; memory and images go to each container's folder, to be restored from.
type Staging struct {
	parts     map[state.Part]*stagedPart
	receivers []*files.Receiver
	segments  []*segments.Receiver
	account   *charge.Account
	arrival   *held.Arrival

	containers []Container
	dir        string
	// sharedPids is the path of the PID namespace that the containers share, if they do.
	sharedPids string
}

type stagedPart struct {
	mu      sync.Mutex
	receive func(context.Context, io.Reader) error
}

// NewStaging accepts the parts that the given containers and trees have, and no others.
func NewStaging(containers []Container, trees Trees, dir string) (*Staging, error) {
	s := &Staging{parts: map[state.Part]*stagedPart{}, arrival: held.NewArrival(trees), containers: containers, dir: dir}
	for _, c := range containers {
		own := containerDir(dir, c.Name)
		if err := own.Create(); err != nil {
			return nil, err
		}
		if spec, err := c.Bundle.Spec(); err == nil { // Without one, its restore says what is wrong.
			s.sharedPids = bundle.Joined(spec, specs.PIDNamespace)
		}
		s.arrival.Expect(c.Name, c.Bundle, own)
		s.accept(state.Held(c.Name), func(_ context.Context, r io.Reader) error { return s.arrival.ReadNotes(c.Name, r) })
		s.accept(state.Memory(c.Name), func(_ context.Context, r io.Reader) error { return memory.Receive(r, string(own)) })
		s.accept(state.Images(c.Name), imagesInto(own))
		s.accept(state.Log(c.Name), func(_ context.Context, r io.Reader) error { return logs.Append(c.Log, r) })
		shared := segments.NewReceiver(string(own))
		s.segments = append(s.segments, shared)
		s.accept(state.Segments(c.Name), func(_ context.Context, r io.Reader) error { return shared.Receive(r) })
	}
	for name, tree := range trees {
		receiver, err := files.NewReceiver(tree.Root)
		if err != nil {
			return nil, errors.Join(err, s.Close())
		}
		s.receivers = append(s.receivers, receiver)
		s.accept(state.Tree(name), receiver.Receive)
	}
	return s, nil
}

// Preload has the memory that is staged in dir read from the disk ahead of a restore, until ctx ends.
func Preload(ctx context.Context, containers []Container, dir string) error {
	return each(containers, func(c Container) error { return memory.Preload(ctx, string(containerDir(dir, c.Name))) })
}

// imagesInto lets each dump take the place of the last.
func imagesInto(dir criu.Dir) func(context.Context, io.Reader) error {
	filled := false
	return func(_ context.Context, r io.Reader) error {
		if filled {
			if err := dir.Images().Empty(); err != nil {
				return err
			}
		}
		filled = true
		return state.ReadImages(r, dir.Images())
	}
}

// KeepImagesInMemory comes before the first Receive. Only RemoveWorkDir removes the folder then.
func (s *Staging) KeepImagesInMemory() error {
	return each(s.containers, func(c Container) error { return containerDir(s.dir, c.Name).Images().KeepInMemory() })
}

// ChargeTo makes shared memory, and the files that arrive in memory, count against the pod of a sandbox.
func (s *Staging) ChargeTo(sandbox bundle.Bundle) error {
	pid, err := sandbox.Pid()
	if err != nil {
		return err
	}
	s.account = charge.To(pid)
	for _, receiver := range s.segments {
		receiver.Allocate = s.account.Allocate
	}
	for _, receiver := range s.receivers {
		err = errors.Join(err, receiver.AllocateWith(s.account.Allocate))
	}
	return err
}

func (s *Staging) accept(part state.Part, receive func(context.Context, io.Reader) error) {
	s.parts[part] = &stagedPart{receive: receive}
}

// Receive applies one pass over a part.
func (s *Staging) Receive(ctx context.Context, part state.Part, r io.Reader) error {
	staged, ok := s.parts[part]
	if !ok {
		return fmt.Errorf("the replacement has no %q", part.Name)
	}
	staged.mu.Lock()
	defer staged.mu.Unlock()
	return staged.receive(ctx, r)
}

// Close lets go of the pod's trees, which cannot be unmounted before. No Receive
// may be running.
func (s *Staging) Close() error {
	errs := []error{s.arrival.Close()}
	if s.account != nil {
		errs = append(errs, s.account.Close())
	}
	for _, receiver := range s.receivers {
		errs = append(errs, receiver.Close())
	}
	for _, receiver := range s.segments {
		errs = append(errs, receiver.Close())
	}
	s.parts, s.receivers, s.segments = nil, nil, nil
	return errors.Join(errs...)
}

// MemoryDir returns the folder that takes a container's memory.
func (s *Staging) MemoryDir(container string) (string, error) {
	if s.parts[state.Memory(container)] == nil {
		return "", fmt.Errorf("the replacement has no %q", container)
	}
	return string(containerDir(s.dir, container)), nil
}
