package facade

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/proc/reach"
)

// MeetingPlace is where the node's shims find their common hook.
const MeetingPlace = "/run/drover-facade"

// Check returns why this node cannot give a pod a facade.
func Check() error {
	h, err := hook.Load()
	if err != nil {
		return err
	}
	h.Close()
	_, err = hook.OwnNetwork()
	return err
}

// Facade is that of one replacement. It lasts until it is closed, or this process ends.
type Facade struct {
	sandbox bundle.Bundle
	// joined waits for the share in the hook.
	joined func() (share, error)

	mu     sync.Mutex
	spaces map[bundle.Bundle]hook.Space
}

type share struct {
	hook *hook.Hook
	pod  *hook.Pod
}

// Prepare begins in the background what can be done before the pause.
func Prepare(sandbox bundle.Bundle) *Facade {
	f := &Facade{sandbox: sandbox}
	f.joined = sync.OnceValues(f.join)
	go func() { _, _ = f.joined() }()
	return f
}

// AwaitPrepared keeps that out of the pause: a node's first pod loads the hook, which takes half a second.
func (f *Facade) AwaitPrepared() { _, _ = f.joined() }

func (f *Facade) join() (s share, err error) {
	var network hook.Network
	if err := f.sandbox.InNamespace(specs.NetworkNamespace, func() (err error) { network, err = hook.OwnNetwork(); return err }); err != nil {
		return s, err
	}
	if s.hook, err = hook.Join(MeetingPlace); err != nil {
		return s, err
	}
	if s.pod, err = s.hook.Serve(network); err != nil {
		s.hook.Close()
	}
	return s, err
}

// Forget is for a container that has ended, since the next may get the number of its PID namespace.
// One that containers share goes with the last of them.
func (f *Facade) Forget(container bundle.Bundle) {
	f.mu.Lock()
	defer f.mu.Unlock()
	space, restored := f.spaces[container]
	delete(f.spaces, container)
	if restored && !slices.Contains(slices.Collect(maps.Values(f.spaces)), space) {
		s, _ := f.joined()
		s.pod.Table.RemoveContainer(space)
	}
}

// Close is for when the pod has ended.
func (f *Facade) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if s, err := f.joined(); err == nil {
		s.pod.Close()
		s.hook.Close()
	}
}

// Container is a dumped container, with its bundle on this node.
type Container struct {
	Bundle bundle.Bundle
	Images image.Dir
}

// Around calls restore, which must leave the containers frozen, and raises the facade for them.
// On a node that cannot, they go without, unless one relies on it.
func (f *Facade) Around(containers []Container, restore func() error) error {
	var r *raising
	var preparing errgroup.Group
	preparing.Go(func() (err error) { r, err = f.prepare(containers); return err })
	err := errors.Join(restore(), preparing.Wait())
	if r == nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.spaces = r.spaces
	if err != nil {
		return err
	}
	for i, c := range containers {
		if err := r.add(c.Bundle, r.notes[i]); err != nil {
			return fmt.Errorf("keep what a container was told: %w", err)
		}
	}
	r.identities.addTo(&r.entries)
	return errors.Join(r.pod.Table.Fill(r.entries), noteAddress(f.sandbox, r.pod))
}

// raising is a facade on its way up.
type raising struct {
	pod        *hook.Pod
	notes      []*notes
	entries    hook.Entries
	identities identities
	listings   listings
	spaces     map[bundle.Bundle]hook.Space
}

// prepare returns nil if the pod goes without.
func (f *Facade) prepare(containers []Container) (*raising, error) {
	r := &raising{listings: listings{}, spaces: map[bundle.Bundle]hook.Space{}}
	s, unavailable := f.joined()
	size := 0
	for _, c := range containers {
		n, err := readNotes(c.Images)
		if err != nil {
			return nil, err
		} else if unavailable != nil && n.Reliance != "" {
			return nil, fmt.Errorf("%s, and this node cannot keep that: %w", n.Reliance, unavailable)
		}
		r.notes, size = append(r.notes, n), size+n.entries()
	}
	if unavailable != nil {
		return nil, nil //nolint:nilerr // Nothing relies on it.
	}
	r.pod = s.pod
	return r, s.pod.Begin(size)
}

func (r *raising) add(b bundle.Bundle, n *notes) error {
	pids, err := b.PidsByInnerPid()
	if err != nil {
		return err
	}
	for _, l := range n.Listings {
		if err := r.listings.resume(l, pids[l.Pid], &r.entries); err != nil {
			return fmt.Errorf("the folder that process %d is listing: %w", l.Pid, err)
		}
	}
	c, err := readClock(reach.Container(pids).First())
	if err != nil {
		return err
	}
	r.spaces[b] = c.space
	n.addTimes(&r.entries, c)
	return r.identities.find(n.Files, pids)
}
