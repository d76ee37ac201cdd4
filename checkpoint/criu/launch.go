package criu

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
)

// stdioFile is where runc notes which pipes were a container's standard streams.
const stdioFile = "descriptors.json"

// Stdio returns runc's note of the container's standard streams. It exists once the dump is prepared.
func (d Dir) Stdio() ([]byte, error) { return os.ReadFile(d.stdio()) }

func (d Dir) stdio() string { return filepath.Join(d.Images(), stdioFile) }

// Launch is a restore that was started before its images exist. runc has made the mount points and
// the cgroup, and CRIU waits at a gate. It can inherit no further descriptor.
type Launch struct {
	bundle bundle.Bundle
	gate   gate
	// ended is closed when runc has ended, with err.
	ended chan struct{}
	err   error
}

// LaunchRestore calls run, which is as for Restore, and returns once CRIU waits. stdio is what the
// dump's Dir.Stdio returns. Give the result's Finish to Restore, or Abandon it.
func LaunchRestore(ctx context.Context, b bundle.Bundle, dir Dir, stdio []byte, run func() error) (*Launch, error) {
	spec, err := b.Spec()
	if err != nil {
		return nil, err
	}
	// Both names are free again for the real files, once runc and CRIU have opened these.
	defer func() { _, _ = os.Remove(dir.stdio()), os.Remove(b.File(configFile)) }()
	if err := os.WriteFile(dir.stdio(), stdio, 0o600); err != nil {
		return nil, err
	}
	l := &Launch{bundle: b, ended: make(chan struct{})}
	if l.gate, err = newNamedGate(b.File(configFile)); err != nil {
		return nil, err
	}
	go func() {
		defer close(l.ended)
		l.err = withoutHugePages(run)
	}()
	for !l.gate.reached() {
		select {
		case <-l.ended:
			l.gate.abandon()
			return nil, cmp.Or(l.err, errors.New("runc restore ended without images"))
		case <-ctx.Done():
			// Without its images CRIU can restore nothing, whether it finds the gate or not.
			_ = os.Remove(b.File(configFile))
			interrupt(spec)
			l.Abandon()
			return nil, context.Cause(ctx)
		default:
			_, _ = unix.Poll(nil, 1)
		}
	}
	return l, nil
}

// Finish lets CRIU go on with the options that Restore has set, and waits for runc.
func (l *Launch) Finish() error {
	options, err := os.ReadFile(l.bundle.File(configFile))
	if err == nil {
		err = l.gate.open(options)
	}
	l.Abandon()
	return cmp.Or(l.err, err)
}

// Abandon makes a CRIU that still waits fail, and waits for runc to clean up. It may be repeated.
func (l *Launch) Abandon() {
	l.gate.abandon()
	<-l.ended
}
