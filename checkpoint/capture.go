package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups/ipc"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/logs"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/sleepers"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/internal/errclass"
)

// freezeTimeout bounds the wait for a task that is stuck in the kernel.
const freezeTimeout = 5 * time.Second

// Capture captures a whole pod, its containers in parallel. Its methods are
// called in the order of ContainerCapture's.
type Capture struct {
	pod        Pod
	engine     Engine
	dir        string
	sink       state.Sink
	containers map[string]ContainerCapture
	trees      map[string]*files.Sender
	logs       map[string]*logs.Sender
	openFiles  *OpenFiles
	carried    map[string]*carry.Source
	sleepers   sleepers.Sleepers
	dumps      []ipc.Container
	// listens is whether the pod has a Unix listener.
	listens bool
	// turn is how long runIf last let a container run.
	turn time.Duration
}

// NewCapture begins a capture, with dir as its work folder.
func NewCapture(engine Engine, pod Pod, trees Trees, dir string, sink state.Sink) *Capture {
	c := &Capture{pod: pod, engine: engine, dir: dir, sink: sink, containers: map[string]ContainerCapture{}, trees: map[string]*files.Sender{}}
	c.carried, c.logs, c.sleepers = map[string]*carry.Source{}, map[string]*logs.Sender{}, sleepers.Find(nil)
	for _, container := range pod.Containers {
		c.carried[container.Name] = carry.NewSource(containerDir(dir, container.Name), pod.KnownCPUs)
		c.containers[container.Name] = engine.Open(pod, container, containerDir(dir, container.Name))
		if pod.KeepLogs {
			c.logs[container.Name] = &logs.Sender{Path: container.Log}
		}
		c.dumps = append(c.dumps, ipc.Container{Bundle: container.Bundle, Images: containerDir(dir, container.Name).Images()})
	}
	c.openFiles = NewOpenFiles(pod, trees, dir)
	for name, tree := range trees {
		c.trees[name] = files.NewSender(tree)
	}
	return c
}

func containerDir(dir, container string) criu.Dir { return criu.Dir(filepath.Join(dir, container)) }

// Precopy sends what has changed since the last call, while the pod runs.
func (c *Capture) Precopy(ctx context.Context) error {
	if err := c.openFiles.Survey(); err != nil {
		return err
	}
	err := c.withFiles(ctx, false, func(ctx context.Context, cc ContainerCapture) error { return cc.Precopy(ctx, c.sink) })
	// This is the last moment outside the pause.
	c.sleepers = sleepers.Find(pidsOf(c.pod.Containers))
	return err
}

// Prepare does what need not be inside the pause.
func (c *Capture) Prepare(ctx context.Context) error {
	sockets, err := c.pod.UnixSockets()
	if err != nil {
		return err
	}
	c.listens = sockets.AnyListens()
	for _, container := range c.pod.Containers {
		if cgroup, err := container.Cgroup(); err == nil { // Its capture reports one that has ended.
			c.carried[container.Name].Foresee(cgroup)
		}
	}
	return c.each(func(cc ContainerCapture) error { return cc.Prepare(ctx) })
}

// Freeze begins the pause.
func (c *Capture) Freeze(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	err := c.halt(ctx, c.pod.Containers, func() error {
		return c.each(func(cc ContainerCapture) error { return cc.Freeze(ctx) })
	})
	if err == nil && c.listens {
		err = c.clearBacklogs(ctx)
	}
	if err != nil {
		return err
	}
	return each(c.pod.Containers, func(container Container) error { return c.finishVforks(ctx, container) })
}

// Dump dumps the frozen pod.
func (c *Capture) Dump(ctx context.Context) error {
	tables, err := c.pod.Descriptors()
	if err != nil {
		return err
	}
	var priming errgroup.Group
	priming.Go(func() error { return c.openFiles.prime(tables) })
	beginCarrying := func(container Container) error { return c.beginCarrying(container, tables[container.Name]) }
	if err := errors.Join(each(c.pod.Containers, beginCarrying), priming.Wait()); err != nil {
		return err
	}
	dump := func(container Container) error { return c.containers[container.Name].Dump(ctx, tables[container.Name]) }
	if err := c.pod.noteFacades(c.dir, tables, func() error { return together(c.pod.Containers, dump) }); err != nil {
		return err
	}
	finishCarrying := func(container Container) error { return c.carried[container.Name].Finish() }
	return errors.Join(each(c.pod.Containers, finishCarrying), ipc.DropCopies(c.dumps))
}

// Deliver returns once the whole pod is on the other side. The last copy of the
// files comes only now, because a dump makes temporary ones among them.
func (c *Capture) Deliver(ctx context.Context) error {
	return c.withFiles(ctx, true, func(ctx context.Context, cc ContainerCapture) error { return cc.Deliver(ctx, c.sink) })
}

// Settle returns once the pod is certain to stay frozen.
func (c *Capture) Settle() error { return c.each(ContainerCapture.Settle) }

// Close waits for what is still at work. The pod stays as it is; see Thaw.
func (c *Capture) Close() {
	for name, cc := range c.containers {
		c.carried[name].Close()
		cc.Close()
	}
	for _, log := range c.logs {
		log.Close()
	}
}

func (c *Capture) each(do func(ContainerCapture) error) error {
	return together(c.pod.Containers, func(container Container) error { return do(c.containers[container.Name]) })
}

// withFiles makes a pass over every tree beside do.
func (c *Capture) withFiles(ctx context.Context, final bool, do func(context.Context, ContainerCapture) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.each(func(cc ContainerCapture) error { return do(ctx, cc) }) })
	group.Go(func() error { return c.openFiles.send(ctx, c.sink) })
	for name, log := range c.logs {
		group.Go(func() error { return c.sink(ctx, state.Log(name), log.Send) })
	}
	options := files.PassOptions{Final: final, MappedAt: files.Now(), Tally: &files.Tally{}}
	if !final {
		options.Writing = files.DirectWrites(writersOf(c.pod.Containers))
	}
	options.Mapped = c.sharedMappings()
	for name, sender := range c.trees {
		group.Go(func() error {
			err := c.sink(ctx, state.Tree(name), func(w io.Writer) error {
				return sender.Send(ctx, w, c.openFiles.passOptions(name, options))
			})
			if errors.Is(err, files.ErrTooManyNames) {
				return errclass.TooLarge.Errorf("%v", files.ErrTooManyNames)
			} else if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// sharedMappings lists the files that the pod can change without a system call.
// What vanishes while it looks is mapped no longer.
func (c *Capture) sharedMappings() []files.FileID {
	var mapped []files.FileID
	for _, pid := range writersOf(c.pod.Containers) {
		maps, _ := proc.Mappings(pid)
		for _, m := range maps {
			var stat unix.Stat_t
			if m.Perms.Shared && unix.Stat(fmt.Sprintf("/proc/%d/map_files/%x-%x", pid, m.StartAddr, m.EndAddr), &stat) == nil {
				mapped = append(mapped, files.FileID{Device: stat.Dev, Inode: stat.Ino})
			}
		}
	}
	return mapped
}

// Thaw undoes a capture that used dir, also one that an earlier process began.
func Thaw(ctx context.Context, engine Engine, pod Pod, dir string) error {
	errs := []error{liftSlowdown(pod, dir)}
	for _, c := range pod.Containers {
		errs = append(errs, engine.Thaw(ctx, pod, c, containerDir(dir, c.Name)))
	}
	return errors.Join(errs...)
}

// Kill ends a frozen pod's processes without letting them run.
func Kill(pod Pod) error {
	var errs []error
	for _, c := range pod.Containers {
		cgroup, err := c.Cgroup()
		if err == nil {
			err = cgroup.Kill()
		}
		if !proc.Gone(err) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
