// Package ipc restores what the containers of a pod have in common: System V
// IPC objects, memfds, FIFOs and Unix sockets. CRIU dumps and restores each container
// on its own, so it would make such a thing twice, or only one end of it.
package ipc

import (
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/image"
)

// Container is a dumped container, with its bundle on this node.
type Container struct {
	Bundle bundle.Bundle
	Images image.Dir
}

// plan is how to restore a pod's containers so that they share what they shared.
type plan struct {
	// waves holds the containers. Those of one wave are restored in parallel, and
	// after the wave before.
	waves [][]Container

	ipc         *ipcObjects
	loans       map[Container][]loan
	calls       []call
	inheritance inheritance
	restored    restoredContainers
}

// Restore rewrites the images of all of a pod's containers, and calls restore for
// each, with further CRIU options. restore must leave the container frozen, and none
// may run unless Restore succeeds.
func Restore(containers []Container, restore func(c Container, options []string) error) error {
	p := &plan{waves: [][]Container{containers}, inheritance: inheritance{options: map[Container][]string{}}, restored: restoredContainers{}}
	defer p.inheritance.close()
	if err := p.prepare(containers); err != nil {
		return err
	}
	for _, wave := range p.waves {
		for _, c := range wave {
			if err := p.offerMemfds(c); err != nil {
				return fmt.Errorf("share a memfd between containers: %w", err)
			}
		}
		var group errgroup.Group
		for _, c := range wave {
			group.Go(func() error { return restore(c, p.inheritance.options[c]) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
	for _, c := range p.calls {
		if err := c.connect(p.restored); err != nil {
			return fmt.Errorf("connect a Unix socket to %q in another container: %w", c.server.entry.GetName(), err)
		}
	}
	for _, c := range containers {
		if err := refillStdin(c, p.restored); err != nil {
			return fmt.Errorf("restore unread input: %w", err)
		}
	}
	return p.ipc.complete()
}

func (p *plan) prepare(containers []Container) (err error) {
	if p.ipc, err = keepOneIPCCopy(containers); err != nil {
		return fmt.Errorf("prepare System V IPC: %w", err)
	}
	if len(containers) < 2 {
		return nil
	}
	if guests := p.ipc.guests; len(guests) > 0 {
		p.waves = [][]Container{slices.DeleteFunc(slices.Clone(containers), func(c Container) bool { return slices.Contains(guests, c) }), guests}
	}
	inOrder := slices.Concat(p.waves...)
	if p.loans, err = lendMemfds(inOrder); err != nil {
		return fmt.Errorf("prepare memfds: %w", err)
	} else if len(p.loans) > 0 {
		p.waves = slices.Collect(slices.Chunk(inOrder, 1))
	}
	if err := keepOneFIFOCopy(containers); err != nil {
		return fmt.Errorf("prepare FIFOs: %w", err)
	}
	if err := p.prepareSockets(containers); err != nil {
		return fmt.Errorf("prepare Unix sockets between containers: %w", err)
	}
	return nil
}

func (p *plan) offerMemfds(guest Container) error {
	for _, l := range p.loans[guest] {
		fd, err := l.open(p.restored)
		if err != nil {
			return err
		}
		err = p.inheritance.add(guest, "/memfd:"+l.name(), fd)
		if _ = unix.Close(fd); err != nil {
			return err
		}
	}
	return nil
}
