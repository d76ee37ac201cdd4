package criu

import (
	"cmp"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
)

// Stdio returns runc's note of the container's standard streams. It exists once the dump is prepared.
func (d Dir) Stdio() ([]byte, error) { return os.ReadFile(d.stdio()) }

func (d Dir) stdio() string { return d.Images().Stdio() }

// launch is a runc that was started before its images exist. It has made the mount points and the cgroup.
type launch struct {
	gate fixups.Gate
	// ended is closed when runc has ended, with err.
	ended chan struct{}
	err   error
}

// Launch starts runc ahead, and returns once CRIU waits at a gate. That can inherit no further descriptor.
// stdio is what the dump's Dir.Stdio returns.
func (s *Restore) Launch(ctx context.Context, stdio []byte) error {
	if s.launch != nil {
		return nil
	}
	image.Warm()
	config := s.bundle.File(configFile)
	defer s.withdraw()
	// Both names are free again for the real files, once runc and CRIU have opened these.
	defer func() { _, _ = os.Remove(s.dir.stdio()), os.Remove(config) }()
	if err := os.WriteFile(s.dir.stdio(), stdio, 0o600); err != nil {
		return err
	}
	gate, err := fixups.NewNamedGate(config)
	if err != nil {
		return err
	}
	l, run := &launch{gate: gate, ended: make(chan struct{})}, s.run
	s.launch, s.run = l, func() error { return l.finish(config) }
	go func() {
		defer close(l.ended)
		l.err = fixups.WithoutHugePages(run)
	}()
	for !gate.Reached() {
		select {
		case <-l.ended:
			return cmp.Or(l.err, errors.New("runc restore ended without images"))
		case <-ctx.Done():
			// Without its images CRIU can restore nothing, whether it finds the gate or not.
			_ = os.Remove(config)
			interrupt(s.spec)
			return context.Cause(ctx)
		default:
			_, _ = unix.Poll(nil, 1)
		}
	}
	return nil
}

// finish lets CRIU go on with the options in a file, and waits for runc.
func (l *launch) finish(config string) error {
	options, err := os.ReadFile(config)
	if err == nil {
		err = l.gate.Open(options)
	}
	l.abandon()
	return cmp.Or(l.err, err)
}

func (l *launch) abandon() {
	l.gate.Abandon()
	<-l.ended
}
