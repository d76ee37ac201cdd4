package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	agentv1 "drover.dev/drover/proto/agent/v1"
)

// An attempt has a stream for each container and each tree in each of about a dozen passes. A standby's count from its last mark.
const (
	maxOpenStreams = 1 << 10
	maxStreams     = 1 << 16
)

type attemptKey struct {
	migration string
	number    int32
}

// session is what the target remembers of an attempt from one call to the next.
type session struct {
	Receiver
	// unfinished counts the streams that have begun and have not been applied. One
	// that failed counts for good.
	unfinished atomic.Int32
	restoring  sync.Once
	restoreErr error
	marking    sync.Mutex
	markErr    error

	mu      sync.Mutex
	streams map[uint32]*inbound
	// marked counts those that have been forgotten. It changes under both locks.
	marked uint32
}

// session also authorizes the caller.
func (s *service) session(ctx context.Context, attempt *agentv1.Attempt) (*session, error) {
	receiver, err := s.authorize(ctx, attempt)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key := attemptKey{attempt.GetMigrationUid(), attempt.GetNumber()}
	if s.sessions[key] == nil {
		maps.DeleteFunc(s.sessions, func(old attemptKey, _ *session) bool {
			_, found := s.receivers.Find(&agentv1.Attempt{MigrationUid: old.migration, Number: old.number})
			return !found
		})
		s.sessions[key] = newSession(receiver)
	}
	return s.sessions[key], nil
}

func newSession(receiver Receiver) *session {
	return &session{Receiver: receiver, streams: map[uint32]*inbound{}}
}

// open returns the stream that a call's first frame names, and begins it if it is new.
func (s *session) open(first *agentv1.Frame) (*inbound, error) {
	opening := first.GetOpening()
	seed := openingChecksum(opening)
	if first.GetChecksum() != seed {
		return nil, status.Error(codes.DataLoss, "the opening of a stream is corrupt")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if in := s.streams[opening.GetNumber()]; in != nil {
		return in, nil
	}
	if s.marked > 0 && opening.GetNumber() <= s.marked {
		return nil, status.Error(codes.FailedPrecondition, "the stream has ended")
	}
	if len(s.streams) >= maxStreams || s.unfinished.Load() >= maxOpenStreams {
		return nil, status.Errorf(codes.ResourceExhausted, "an attempt may have %d streams, and %d at once", maxStreams, maxOpenStreams)
	}
	in := &inbound{seed: seed, chunks: make(chan *agentv1.Frame), done: make(chan struct{})}
	s.streams[opening.GetNumber()] = in
	s.unfinished.Add(1)
	go func() {
		defer close(in.done)
		reader := &inboundReader{ctx: s.Taking(), chunks: in.chunks}
		if opening.GetKnown() {
			// The receiver may know a better reason, such as a restart.
			reader.err = errors.New("the target has lost the start of the stream")
		}
		if in.err = s.Receive(s.Taking(), opening.GetPart(), reader); in.err == nil {
			in.err = reader.requireEnd()
		}
		if in.err == nil {
			s.unfinished.Add(-1)
		}
	}()
	return in, nil
}

// whole fails unless that many streams have come, and all were applied.
func (s *session) whole(sent uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if opened, unfinished := s.marked+uint32(len(s.streams)), s.unfinished.Load(); opened != sent || unfinished > 0 {
		return fmt.Errorf("the pod's state is incomplete: %d streams were sent, %d arrived, and %d were not applied whole", sent, opened, unfinished)
	}
	return nil
}

// restore gives every caller the outcome of the first.
func (s *session) restore(sent uint32) error {
	s.restoring.Do(func() {
		if s.restoreErr = s.whole(sent); s.restoreErr == nil {
			s.restoreErr = s.Restore(s.Taking())
		}
	})
	return s.restoreErr
}

// mark forgets the streams so far, so that a standby can have any number. A repetition gets the same outcome.
func (s *session) mark(sent uint32, checkpoint bool) error {
	s.marking.Lock()
	defer s.marking.Unlock()
	if s.markErr != nil || sent <= s.marked {
		return s.markErr
	}
	if s.markErr = s.whole(sent); s.markErr == nil {
		s.markErr = s.Mark(s.Taking(), checkpoint)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.marked = sent
	clear(s.streams)
	return s.markErr
}
