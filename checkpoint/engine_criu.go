package checkpoint

import (
	"context"
	"errors"
	"io"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/state"
)

// CRIUEngine captures containers that run on the Drover shim. It copies their
// memory itself, most of it before the pause, and has CRIU dump the rest.
type CRIUEngine struct {
	Memory memory.Options
}

// Open implements Engine.
func (e CRIUEngine) Open(pod Pod, c Container, dir criu.Dir) ContainerCapture {
	return e.open(pod, c, dir)
}

func (e CRIUEngine) open(pod Pod, c Container, dir criu.Dir) *criuCapture {
	capture := &criuCapture{pod: pod, container: c, dir: dir, memory: memory.NewSender(e.Memory), segments: segments.NewSender()}
	capture.segments.Verify = e.Memory.Verify
	return capture
}

// Thaw implements Engine.
func (CRIUEngine) Thaw(ctx context.Context, _ Pod, c Container, dir criu.Dir) error {
	if err := criu.AwaitDump(dir); err != nil {
		return err
	}
	cgroup, err := c.Cgroup()
	if proc.Gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(carry.Undo(ctx, cgroup, dir), cgroup.Thaw())
}

type criuCapture struct {
	pod       Pod
	container Container
	dir       criu.Dir
	memory    *memory.Sender
	segments  *segments.Sender

	cgroup freezer.Cgroup
	dump   *criu.Dump
}

func (c *criuCapture) Precopy(ctx context.Context, sink state.Sink) error {
	pids, err := c.container.Pids()
	if err != nil {
		return err
	}
	if c.dump != nil {
		byInnerPid, _ := reach.In(c.cgroup) // If a process has just ended, the pause does this work.
		c.dump.Foresee(byInnerPid)
	}
	if _, err := c.surveySegments(); err != nil {
		return err
	}
	if err := c.sendSegments(ctx, sink, c.segments.Precopy); err != nil {
		return err
	}
	c.segments.LetGo()
	return sink(ctx, state.Memory(c.container.Name), func(w io.Writer) error { return c.memory.Precopy(ctx, w, pids) })
}

func (c *criuCapture) Prepare(context.Context) error {
	runtime, err := c.container.Bundle.Runtime()
	if err != nil {
		return err
	}
	if c.cgroup, err = c.container.Cgroup(); err != nil {
		return err
	}
	// A restore that is launched can inherit only those that have arrived.
	c.segments.TakeNoMore()
	if err := c.placeImages(); err != nil {
		return err
	}
	c.dump, err = criu.PrepareDump(c.container.Bundle, runtime, c.dir)
	return err
}

// placeImages keeps them in memory if there will be enough for that to pay.
func (c *criuCapture) placeImages() error {
	const manyImages, ofAProcess = 200, 6
	census, images := Pod{Containers: []Container{c.container}}.Census(), c.dir.Images()
	if ofAProcess*census.Processes+census.Threads+census.Sockets < manyImages {
		return nil
	}
	if err := c.dir.Create(); err != nil {
		return err
	}
	if err := images.KeepInMemory(); err != nil {
		return err
	}
	return images.ExpectDump(census.Processes)
}

func (c *criuCapture) Freeze(ctx context.Context) error { return c.cgroup.Freeze(ctx) }

func (c *criuCapture) Dump(ctx context.Context, tables proc.Tables) error {
	if len(c.pod.Containers) > 1 {
		sockets, err := c.pod.UnixSockets()
		if err != nil {
			return err
		}
		// The target refuses a socket whose peer no container has. So CRIU must, or a checkpoint would be kept that none restores.
		for _, pid := range execsOf(c.pod.Containers) {
			for _, name := range proc.Descriptors(pid) {
				delete(sockets, sockets[proc.SocketOf(name)].Peer)
			}
		}
		if err := c.dump.AllowOutsidePeers(sockets.Connected()); err != nil {
			return err
		}
	}
	// CRIU leaves out an exec, which a standby's checkpoint does not end.
	pids, err := reach.In(c.cgroup)
	if err != nil {
		return err
	}
	sizes, err := c.surveySegments()
	if err != nil {
		return err
	}
	c.dump.Omit(sizes)
	if err := c.dump.Abridge(pids, tables); err != nil {
		return err
	}
	c.segments.Keep(c.dump.Omitted())
	c.dump.GiveUpWith(ctx)
	return c.dump.Start()
}

func (c *criuCapture) Deliver(ctx context.Context, sink state.Sink) error {
	// On the stock runtime a probe may have entered the cgroup, and CRIU has left it out.
	pids, err := c.container.Pids()
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return sink(ctx, state.Images(c.container.Name), func(w io.Writer) error { return state.WriteImages(w, c.dir.Images()) })
	})
	group.Go(func() error {
		return sink(ctx, state.Memory(c.container.Name), func(w io.Writer) error { return c.memory.Final(ctx, w, pids) })
	})
	group.Go(func() error { return c.sendSegments(ctx, sink, c.segments.Final) })
	return group.Wait()
}

func (c *criuCapture) Settle() error { return c.dump.Wait() }

func (c *criuCapture) Close() {
	go c.memory.Close() // The commit need not wait for it.
	c.segments.Close()
	if c.dump != nil {
		c.dump.Close()
	}
}

// rewind keeps what has been sent, for another dump.
func (c *criuCapture) rewind() {
	c.segments.Reopen()
	c.segments.LetGo()
	if c.dump != nil {
		c.dump.Close()
		c.dump = nil
	}
}

// surveySegments returns the sizes of the segments that the next pass sends.
func (c *criuCapture) surveySegments() (map[segments.ID]int64, error) {
	var processes segments.Processes
	for _, container := range c.pod.Containers {
		pids, err := container.Pids()
		if err != nil {
			return nil, err
		}
		if container == c.container {
			processes.Own = pids
		} else {
			processes.Others = append(processes.Others, pids...)
		}
	}
	return c.segments.Survey(processes), nil
}

func (c *criuCapture) sendSegments(ctx context.Context, sink state.Sink, pass func(context.Context, io.Writer) error) error {
	if !c.segments.Used() {
		return nil
	}
	return sink(ctx, state.Segments(c.container.Name), func(w io.Writer) error { return pass(ctx, w) })
}
