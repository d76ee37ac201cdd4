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

// Patience bounds a node's whole self-test: Prove twice, and ProveFixups with its two containers.
func Patience() time.Duration { return time.Duration(2*len(memory.Trackings())+2) * timeout }

// Result is what a node has shown.
type Result struct {
	// Tracking is the best way that worked.
	Tracking memory.Tracking
	// Pause is how long the small program ran nowhere.
	Pause time.Duration
}

// Prove tries each of some ways of tracking until one works. It uses dir, and removes it. The running
// program must be linked statically, and must run Subject when given SubjectCommand.
func Prove(ctx context.Context, dir string, ways []memory.Tracking) (result Result, err error) {
	for _, result.Tracking = range ways {
		if result.Pause, err = move(ctx, dir, result.Tracking, []string{"plain"}, nil); err == nil {
			break
		}
	}
	if err != nil && kernelIsOld() {
		err = fmt.Errorf("Drover needs Linux %d.%d or newer: %w", lowestMajor, lowestMinor, err) //nolint:staticcheck // It is a name.
	}
	return result, err
}

// ProveFixups moves a pod on which the tricks of package fixups are played.
func ProveFixups(ctx context.Context, dir string) error {
	_, err := move(ctx, dir, memory.Hashing, []string{"host", "guest"}, []command{beHost, beGuest, welcome})
	if err != nil {
		return fmt.Errorf("this CRIU does not behave as Drover's fixups expect: %w", err)
	}
	return nil
}

// kernelIsOld only explains a failure. A vendor's kernel may have more than its number says.
func kernelIsOld() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system)
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return err == nil && (major < lowestMajor || major == lowestMajor && minor < lowestMinor)
}

// move moves a pod with those containers, which are given the commands in turn, and returns its pause.
func move(ctx context.Context, dir string, tracking memory.Tracking, names []string, commands []command) (pause time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout*time.Duration(len(names)))
	defer cancel()
	source, sourceErr := newPod(ctx, filepath.Join(dir, "source"), names)
	target, targetErr := newPod(ctx, filepath.Join(dir, "target"), names)
	defer func() { err = errors.Join(err, source.remove(ctx), target.remove(ctx), checkpoint.RemoveWorkDir(dir)) }()
	staged, work := filepath.Join(dir, "staged"), filepath.Join(dir, "work")
	err = errors.Join(sourceErr, targetErr, checkpoint.RemoveWorkDir(staged), checkpoint.RemoveWorkDir(work))
	for _, c := range source.containers {
		if err == nil {
			err = c.start(ctx, "run")
		}
	}
	for i, line := range append(commands, report) {
		if err == nil {
			_, err = source.containers[i%len(names)].ask(ctx, line)
		}
	}
	if err != nil {
		return 0, err
	}
	staging, err := checkpoint.NewStaging(target.checkpoint().Containers, target.trees, staged)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, staging.Close()) }()
	if err := staging.KeepImagesInMemory(); err != nil {
		return 0, err
	}
	want, frozenAt, err := capture(ctx, source, work, state.Into(staging.Receive), tracking)
	if err != nil {
		return 0, fmt.Errorf("dump: %w", err)
	}

	var restored []*criu.Restored
	err = staging.WithOpenFiles(ctx, func() (err error) { restored, err = target.restore(ctx, staged); return err })
	for _, r := range restored {
		defer func() { err = errors.Join(err, r.Discard()) }()
		if err == nil {
			err = r.Resume()
		}
	}
	if pause = time.Since(frozenAt); err != nil {
		return 0, fmt.Errorf("restore: %w", err)
	}
	got, err := target.askAll(ctx, verify)
	if err == nil && got != want {
		err = fmt.Errorf("the restored program's checksum is %q, not %q", got, want)
	}
	return pause, err
}

// capture has the programs change their memory between the pre-copy and the pause, and returns their checksums.
func capture(ctx context.Context, source *pod, work string, sink state.Sink, tracking memory.Tracking) (sums string, frozenAt time.Time, err error) {
	c := checkpoint.NewCapture(checkpoint.CRIUEngine{Memory: memory.Options{Tracking: tracking, Verify: true}}, source.checkpoint(), source.trees, work, sink)
	defer c.Close()
	changeMemory := func(ctx context.Context) (err error) {
		sums, err = source.askAll(ctx, change)
		frozenAt = time.Now()
		return err
	}
	for _, step := range []func(context.Context) error{c.Precopy, c.Prepare, changeMemory, c.Freeze, c.Dump, c.Deliver} {
		if err := step(ctx); err != nil {
			return "", frozenAt, err
		}
	}
	if tracking != memory.Hashing && c.Tally().Unwritten == 0 {
		err = fmt.Errorf("%s tracking vouched for no page", tracking)
	}
	return sums, frozenAt, errors.Join(err, c.Settle())
}
