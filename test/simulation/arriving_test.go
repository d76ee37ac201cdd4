package simulation

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/target"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

func (m machine) Arrive(id attempt.ID) target.Arriving {
	s := &staging{disk: disk{m.agent, id.Number}}
	return target.Arriving{Containers: replacement{m.agent, id.Number}, Network: &arrival{agent: m.agent}, Staging: s}
}

// replacement implements target.Containers.
type replacement struct {
	*agent
	attempt int32
}

func (r replacement) Find(_ context.Context, object *corev1.Pod) (journal.Pod, error) {
	p := r.locate(journal.Pod{UID: object.UID})
	if p.id == 0 {
		return journal.Pod{}, errors.New("the pod has no sandbox")
	}
	return p.describe(), nil
}

func (replacement) Images(_ context.Context, _ *corev1.Pod, pod journal.Pod) (map[string]string, error) {
	return imagesOf(pod), nil
}

func (replacement) Yield(context.Context, journal.Pod) {}

func (replacement) Suit(*corev1.Pod, journal.Pod, v1alpha1.SourceReport) error { return nil }

func (replacement) Launch(context.Context, journal.Pod, map[string][]byte) error { return nil }

// Restore goes on in the shim if the agent dies.
func (r replacement) Restore(ctx context.Context, pod journal.Pod) error {
	done := make(chan error, 1)
	err := r.change("have the shim restore", func() {
		state := r.node.folder(r.attempt).staged.snapshot()
		if state[volumePart] = r.flushed; r.node.failsOver() {
			state[volumePart] = state[filesPart] // Such a pod allows its volumes to be ahead.
		}
		shim := once(point{"the shim", "restore the containers"}, func(fate mishap) {
			p, err := r.locate(pod), errMishap
			if fate == 0 && p.missing() == nil && !p.discarded && p.turn(parked, restored) {
				p.state, p.restorer, err = state, r.agent, nil
			}
			r.soon(func() { done <- err })
		})
		shim.node, shim.risks = r.node, fails
		r.processes = append(r.processes, shim)
	})
	if err != nil {
		return err
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r replacement) Frozen(pod journal.Pod) bool {
	p := r.locate(pod)
	return p.missing() == nil && p.shim().first() == restored
}

func (r replacement) Resume(_ context.Context, pod journal.Pod) error {
	return r.do("resume the pod", fails, func() error {
		p := r.locate(pod)
		shim := p.shim()
		if shim.mode != parking {
			return nil
		}
		if shim.mode, shim.lost = ordinary, p.missing() != nil; shim.first() == restored {
			shim.original = true
			r.resumed(p.pod)
		}
		shim.turn(restored, running)
		shim.lost = shim.turn(parked, exited) || shim.lost
		return nil
	})
}

func (r replacement) Discard(_ context.Context, pod journal.Pod) error {
	return r.change("discard the copy", func() {
		if shim := r.locate(pod).shim(); shim.mode == parking {
			shim.discarded = true
			shim.turn(restored, exited)
		}
	})
}

func (r replacement) AwaitLoaded(_ context.Context, pod journal.Pod) (lost *v1alpha1.Problem, err error) {
	err = r.change("see the memory loaded", func() {
		if shim := r.locate(pod).shim(); shim.id == 0 || shim.lost {
			lost = v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "a container was lost")
		}
	})
	return lost, err
}

func (replacement) Failures(context.Context, journal.Pod) []string { return nil }

// arrival implements target.Network, for a pod without connections.
type arrival struct {
	*agent
	expected bool
}

func (a *arrival) Shield(pod journal.Pod) error {
	return a.do("shield the replacement", fails, func() error {
		shim := a.locate(pod).shim()
		shim.locked, shim.diverted = true, true
		return nil
	})
}

func (a *arrival) Expect(*v1alpha1.PodMigration, journal.Record) error {
	a.expected = true
	return nil
}

func (*arrival) Adopt(*corev1.Pod, journal.Pod, *agentv1.BeginRequest) error { return nil }

func (*arrival) Inherit(context.Context, attempt.Connections) error { return nil }

func (a *arrival) Open(_ context.Context, pod journal.Pod) error { return a.RemoveLock(pod) }

func (a *arrival) Report() (*v1alpha1.ConnectionReport, bool) { return nil, a.expected }

func (a *arrival) Undivert(pod journal.Pod) error {
	return a.change("let the probes through", func() { a.locate(pod).shim().diverted = false })
}

func (*arrival) ForgetLock() error { return nil }

func (a *arrival) RemoveLock(pod journal.Pod) error {
	return a.change("unlock the network", func() { a.locate(pod).shim().locked = false })
}

func (a *arrival) Close(_ context.Context, before func()) {
	if a.expected {
		before()
	}
}

// staging implements target.Staging.
type staging struct {
	disk
	spooling bool
	stored   passes
	// backlog is nil unless it is open.
	backlog passes
}

func (s *staging) Reserve(ctx context.Context, _ *v1alpha1.PodMigration, waiting func()) error {
	if s.fullDisks > 0 {
		waiting()
	}
	for s.fullDisks > 0 && ctx.Err() == nil {
		sleep(ctx, time.Second)
	}
	return ctx.Err()
}

func (s *staging) Open(journal.Pod) error {
	return s.do("make its folder", fails, func() error { s.node.folder(s.attempt); return nil })
}

func (s *staging) OpenSpool() error {
	s.spooling = true
	return s.RemoveSpool()
}

func (s *staging) Receive(_ context.Context, part state.Part, r io.Reader) error {
	pass := must(io.ReadAll(r))
	return s.do("stage a part", fails, func() error {
		if s.backlog != nil {
			s.backlog[part] = pass
		} else {
			s.applied()[part] = pass
		}
		return nil
	})
}

func (s *staging) applied() passes {
	if s.spooling {
		return s.node.folder(s.attempt).spooled
	}
	return s.node.folder(s.attempt).staged
}

func (s *staging) OpenBacklog() error {
	if s.backlog == nil {
		s.backlog = passes{}
	}
	return nil
}

func (s *staging) ApplyBacklog(context.Context) (summary attempt.Summary, err error) {
	return summary, s.do("apply the backlog", fails, func() error {
		maps.Copy(s.applied(), s.backlog)
		clear(s.backlog)
		return nil
	})
}

func (s *staging) OpenStored(number int32) (attempt.Summary, error) {
	if !(disk{s.agent, number}).Sealed() {
		return attempt.Summary{}, errors.New("there is no checkpoint")
	}
	s.stored = s.node.folders[number].spooled
	return attempt.ReadSummary(bytes.NewReader(s.stored[state.Summary()]))
}

func (s *staging) Replay(context.Context) error {
	return s.do("replay the checkpoint", fails, func() error { s.node.folder(s.attempt).staged = maps.Clone(s.stored); return nil })
}

func (*staging) Preload(context.Context, journal.Pod) error { return nil }

func (*staging) ReadyMounts() error { return nil }

func (*staging) WithOpenFiles(_ context.Context, restore func() error) error { return restore() }

func (*staging) KeepSpare() error { return nil }

func (*staging) DropSpare() error { return nil }

func (*staging) Dir() string { return "" }
