// Package selftest proves a node by moving a small program within it, the way
// that pods are moved. Nothing less will do: a CRIU that passes `criu check` can
// still fail to dump a socket.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/state"
)

const (
	timeout = time.Minute
	// The oldest kernel that passes; see sequences.
	lowestMajor, lowestMinor = 5, 13
)

// Result is what a node has shown.
type Result struct {
	// Tracking is the best way that worked.
	Tracking memory.Tracking
	// Pause is how long the small program ran nowhere.
	Pause time.Duration
}

// Run uses dir, and removes it. The running program must be linked statically,
// and must run Subject when given SubjectCommand.
func Run(ctx context.Context, dir string) error {
	_, err := Prove(ctx, dir, memory.Trackings())
	return err
}

// Prove is like Run, and tries each of some ways of tracking until one works.
func Prove(ctx context.Context, dir string, ways []memory.Tracking) (result Result, err error) {
	for _, result.Tracking = range ways {
		if err = move(ctx, dir, &result); err == nil {
			break
		}
	}
	if err != nil && kernelIsOld() {
		err = fmt.Errorf("Drover needs Linux %d.%d or newer: %w", lowestMajor, lowestMinor, err) //nolint:staticcheck // It is a name.
	}
	return result, err
}

// kernelIsOld only explains a failure. A vendor's kernel may have more than its number says.
func kernelIsOld() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system)
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return err == nil && (major < lowestMajor || major == lowestMajor && minor < lowestMinor)
}

func move(ctx context.Context, dir string, result *Result) (err error) {
	deadline := time.Now().Add(timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	source, err := newContainer(dir, "drover-self-test-source")
	if err != nil {
		return err
	}
	target, err := newContainer(dir, "drover-self-test-target")
	if err != nil {
		return err
	}
	staged, work := filepath.Join(dir, "staged"), filepath.Join(dir, "work")
	if err := errors.Join(source.remove(ctx), target.remove(ctx), checkpoint.RemoveWorkDir(staged), checkpoint.RemoveWorkDir(work)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, source.remove(ctx), target.remove(ctx), checkpoint.RemoveWorkDir(dir)) }()

	if err := source.start(ctx, "run"); err != nil {
		return err
	}
	if _, err := source.checksum(deadline, ""); err != nil {
		return fmt.Errorf("the test program does not answer: %w", err)
	}
	var want string
	var frozenAt time.Time
	err = capture(ctx, source, work, staged, result.Tracking, func(context.Context) (err error) {
		want, err = source.checksum(deadline, changeLine)
		frozenAt = time.Now()
		return err
	})
	if err != nil {
		return fmt.Errorf("dump: %w", err)
	}

	from := criu.Dir(filepath.Join(staged, target.Name))
	restored, err := criu.Restore(ctx, target.Bundle, from,
		func() error { return target.start(ctx, "restore", "--image-path", string(from.Images())) },
		func(error) {}) // A killed program gives no checksum.
	if err != nil {
		return fmt.Errorf("restore: %w", err)
	}
	defer func() { err = errors.Join(err, restored.Discard()) }()
	if err := restored.Resume(); err != nil {
		return err
	}
	result.Pause = time.Since(frozenAt)
	if got, err := target.checksum(deadline, ""); err != nil {
		return fmt.Errorf("the restored program does not answer: %w", err)
	} else if got != want {
		return fmt.Errorf("the restored program's checksum is %q, not %q", got, want)
	}
	return nil
}

// capture calls change between the pre-copy and the pause.
func capture(ctx context.Context, source *container, work, staged string, tracking memory.Tracking, change func(context.Context) error) error {
	pod := checkpoint.Pod{Containers: []checkpoint.Container{source.Container}}
	staging, err := checkpoint.NewStaging(pod.Containers, nil, staged)
	if err != nil {
		return err
	}
	engine := checkpoint.CRIUEngine{Memory: memory.Options{Tracking: tracking, Verify: true}}
	c := checkpoint.NewCapture(engine, pod, nil, work, state.Into(staging.Receive))
	defer c.Close()
	for _, step := range []func(context.Context) error{c.Precopy, c.Prepare, change, c.Freeze, c.Dump, c.Deliver} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	if tracking != memory.Hashing && c.Tally().Unwritten == 0 {
		err = fmt.Errorf("%s tracking vouched for no page", tracking)
	}
	return errors.Join(err, c.Settle(), staging.Close())
}
