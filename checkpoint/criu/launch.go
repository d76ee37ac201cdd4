package criu

import (
	"cmp"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
)

// Stdio returns runc's note of the container's standard streams. It exists once the dump is prepared.
func (d Dir) Stdio() ([]byte, error) { return os.ReadFile(d.stdio()) }

func (d Dir) stdio() string { return d.Images().Stdio() }

// Launch is a restore that was started before its images exist. runc has made the mount points and
// the cgroup, and CRIU waits at a gate. It can inherit no further descriptor.
type Launch struct {
	setup *restoreSetup
	gate  fixups.Gate
	// ended is closed when runc has ended, with err.
	ended chan struct{}
	err   error
}

// LaunchRestore calls run, which is as for Restore, and returns once CRIU waits. stdio is what the
// dump's Dir.Stdio returns. Abandon the result in the end.
func LaunchRestore(ctx context.Context, b bundle.Bundle, dir Dir, stdio []byte, run func() error) (*Launch, error) {
	image.Warm()
	// Both names are free again for the real files, once runc and CRIU have opened these.
	defer func() { _, _ = os.Remove(dir.stdio()), os.Remove(b.File(configFile)) }()
	if err := os.WriteFile(dir.stdio(), stdio, 0o600); err != nil {
		return nil, err
	}
	setup, err := prepareRestore(b, dir)
	if err != nil {
		return nil, err
	}
	l := &Launch{setup: setup, ended: make(chan struct{})}
	if l.gate, err = fixups.NewNamedGate(b.File(configFile)); err != nil {
		setup.close()
		return nil, err
	}
	go func() {
		defer close(l.ended)
		l.err = fixups.WithoutHugePages(run)
	}()
	for !l.gate.Reached() {
		select {
		case <-l.ended:
			l.Abandon()
			return nil, cmp.Or(l.err, errors.New("runc restore ended without images"))
		case <-ctx.Done():
			// Without its images CRIU can restore nothing, whether it finds the gate or not.
			_ = os.Remove(b.File(configFile))
			interrupt(setup.spec)
			l.Abandon()
			return nil, context.Cause(ctx)
		default:
			_, _ = unix.Poll(nil, 1)
		}
	}
	return l, nil
}

// Restore does the rest of what the function Restore does.
func (l *Launch) Restore(ctx context.Context, onKill func(error), extra ...string) (*Restored, error) {
	return l.setup.restore(ctx, l.finish, onKill, extra)
}

// finish lets CRIU go on with the options that have been set, and waits for runc.
func (l *Launch) finish() error {
	options, err := os.ReadFile(l.setup.bundle.File(configFile))
	if err == nil {
		err = l.gate.Open(options)
	}
	l.Abandon()
	return cmp.Or(l.err, err)
}

// Abandon makes a CRIU that still waits fail, and waits for runc to clean up. It may be repeated.
func (l *Launch) Abandon() {
	l.gate.Abandon()
	<-l.ended
	l.setup.close()
}
