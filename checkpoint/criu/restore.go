package criu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/fixups/cow"
	"drover.dev/drover/checkpoint/criu/fixups/ipc"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/memory/pager"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const restoreLog = "restore.log"

// Restored is a container that has been restored and is held frozen.
type Restored struct {
	// pager is nil if the images held all memory.
	pager *pager.Pager

	mu      sync.Mutex
	cgroup  freezer.Cgroup
	failure error
}

// Restore is one of a container from a work folder. Close it in the end.
type Restore struct {
	bundle  bundle.Bundle
	dir     Dir
	run     func() error
	spec    *specs.Spec
	options []string
	hold    *hold
	// withdraw ends the offer of pre-copied shared memory to each CRIU that starts.
	withdraw      func()
	stopHastening func()
	// pager is nil once Finish has taken it.
	pager atomic.Pointer[pager.Pager]
	// launch is nil unless runc was started ahead.
	launch *launch
}

// PrepareRestore needs no images yet. run must execute `runc restore --detach` on the bundle, with dir's
// images and the bundle's init.pid.
func PrepareRestore(b bundle.Bundle, dir Dir, run func() error) (*Restore, error) {
	spec, err := b.Spec()
	if err != nil {
		return nil, err
	}
	options, err := cgroupViews(spec)
	if err != nil {
		return nil, err
	}
	hold, err := installHold(dir, bundle.SharesPids(spec))
	if err != nil {
		return nil, err
	}
	pager, err := pager.Start(bundle.CgroupPath(spec))
	if err != nil {
		hold.close()
		return nil, err
	}
	segments, withdraw, err := ipc.OfferSegments(string(dir))
	if err != nil {
		hold.close()
		pager.Close()
		return nil, err
	}
	// A kubelet that mounts a claim for a pod with an fsGroup gives that group all its files.
	options = slices.Concat(options, segments, labelOptions(spec), []string{"action-script " + quote(hold.script), "skip-file-rwx-check"})
	s := &Restore{bundle: b, dir: dir, run: run, spec: spec, options: options, hold: hold, withdraw: sync.OnceFunc(withdraw), stopHastening: hastenBreakpoints()}
	s.pager.Store(pager)
	return s, nil
}

// Close makes a CRIU that still waits fail, and waits for runc to clean up. It may be repeated, and called on nil.
func (s *Restore) Close() {
	if s == nil {
		return
	}
	if s.launch != nil {
		s.launch.abandon()
	}
	s.hold.close()
	s.withdraw()
	s.stopHastening()
	if unused := s.pager.Swap(nil); unused != nil {
		unused.Close()
	}
}

// Finish restores the container, with extra as further CRIU options. If it has to be killed later, because its
// memory could not be loaded, onKill is told why. Ending ctx interrupts the restore.
func (s *Restore) Finish(ctx context.Context, onKill func(error), extra ...string) (_ *Restored, err error) {
	if s.launch != nil && len(extra) > 0 {
		return nil, errors.New("it began to share a Unix socket or a memfd with another just before the pause")
	}
	b, dir, spec, images := s.bundle, s.dir, s.spec, s.dir.Images()
	hooked, err := bindHookMounts(images)
	options := slices.Concat(s.options, hooked, extra)
	continued, continuedErr := fixups.PostponeContinue(images)
	if err := errors.Join(err, continuedErr, fixups.RelabelSockets(images, spec), fixups.RepeatWaits(images), fixups.PrepareTerminals(images), fixups.PrepareTimers(images)); err != nil {
		return nil, err
	}
	r := &Restored{}
	defer func() {
		if err != nil {
			err = errors.Join(err, r.Discard())
		}
	}()
	var sharing *cow.Sharing
	if staged, err := memory.Open(string(dir)); err == nil {
		defer func() { _ = staged.Pages.Close() }()
		if sharing, err = cow.Prepare(dir.Images(), staged); err != nil {
			return nil, fmt.Errorf("prepare shared pages: %w", err)
		}
		if r.pager = s.pager.Swap(nil); r.pager == nil {
			return nil, errors.New("the restore was abandoned")
		}
		if err := r.pager.Listen(string(dir), func(err error) { r.fail(err); onKill(err) }); err != nil {
			return nil, err
		}
		options = append(options, "lazy-pages")
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := configure(b, spec, dir, restoreLog, options...); err != nil {
		return nil, err
	}
	if own, err := freezer.Of(os.Getpid()); err == nil {
		defer hastenCgroupMoves(ctx, own)()
	}
	gathered := gatherRestore(freezer.At(bundle.CgroupPath(spec)), images)
	stop := context.AfterFunc(ctx, func() { interrupt(spec) })
	defer stop()
	if err := fixups.WithoutHugePages(s.run); err != nil {
		interrupt(spec) // A CRIU that was killed leaves its processes behind.
		return nil, WithLog(err, dir.file(restoreLog))
	}
	if err := r.confirmHeld(ctx, b); err != nil {
		return nil, err
	}
	if gathered {
		if err := disperse(r.cgroup); err != nil {
			return nil, err
		}
	}
	if continued {
		if first, err := b.Pid(); err != nil {
			return nil, err
		} else if err := unix.Kill(first, unix.SIGCONT); err != nil {
			return nil, fmt.Errorf("send a pending SIGCONT again: %w", err)
		}
	}
	if sharing != nil {
		if err := sharing.Settle(r.cgroup); err != nil {
			return nil, err
		}
	}
	if r.pager != nil {
		if err := r.pager.Settle(); err != nil {
			return nil, err
		}
	}
	// The hold is for this restore, not for a later checkpoint of the container.
	if err := os.Remove(b.File(configFile)); err != nil {
		return nil, err
	}
	return r, nil
}

// interrupt ends a restore that hangs. CRIU works inside the container's cgroup,
// and freezing that first keeps its death from releasing the processes.
func interrupt(spec *specs.Spec) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	cgroup := freezer.At(bundle.CgroupPath(spec))
	_ = cgroup.Freeze(ctx) // A task that does not freeze is stuck in the kernel.
	pids, _ := cgroup.Pids()
	var tracers []int
	for _, pid := range pids {
		status, _ := proc.StatusOf(pid)
		if tracer, _ := strconv.Atoi(status.Field("TracerPid")); tracer != 0 {
			tracers = append(tracers, tracer)
		}
	}
	_ = cgroup.Kill()
	// A CRIU that has left for the hold would wait for ever for threads that it has not reaped.
	for _, tracer := range tracers {
		_ = syscall.Kill(tracer, syscall.SIGKILL)
	}
}

func (r *Restored) confirmHeld(ctx context.Context, b bundle.Bundle) error {
	cgroup, err := b.Cgroup()
	if err != nil {
		return fmt.Errorf("the restored container could not be held: %w", err)
	}
	r.mu.Lock()
	r.cgroup = cgroup
	failure := r.failure
	r.mu.Unlock()
	if failure != nil {
		return failure
	}
	return cgroup.Freeze(ctx)
}

// fail keeps the container from running on with memory missing.
func (r *Restored) fail(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = cause
	if r.cgroup == "" {
		return // Still restoring; confirmHeld will see the failure.
	}
	_ = r.cgroup.Kill()
}

// Cgroup is the container's.
func (r *Restored) Cgroup() freezer.Cgroup { return r.cgroup }

// Resume lets the container run, and loads the rest of its memory.
func (r *Restored) Resume() error {
	if err := r.cgroup.Thaw(); err != nil {
		return err
	}
	if r.pager != nil {
		r.pager.Load()
	}
	return nil
}

// AwaitLoaded returns once a resumed container has all its memory, or has ended.
func (r *Restored) AwaitLoaded(ctx context.Context) error {
	if r.pager == nil {
		return nil
	}
	select {
	case <-r.pager.Done():
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Discard kills the container without letting it run.
func (r *Restored) Discard() error {
	if r.cgroup != "" {
		if err := r.cgroup.Kill(); err != nil {
			return err
		}
	}
	r.Close()
	return nil
}

// Close releases the staged memory of a container that has ended.
func (r *Restored) Close() {
	if r.pager != nil {
		r.pager.Close()
	}
}
