package simulation

import (
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
)

// accepting takes target.receiving, which the caller gives back by not waiting again.
func (t *target) accepting(p *process) *v1alpha1.Problem {
	p.await("get the lock", 0, func() bool { return !t.restoring && !t.busy })
	if t.record.problem == nil && (t.record.target != commit.TargetWaiting || t.staged == nil) {
		return unreachable.failure
	}
	return t.record.problem
}

func (t *target) receive(p *process, write func(*snapshot)) answer {
	failure := t.accepting(p)
	if failure == nil {
		write(t.staged)
	}
	return answer{failure: failure}
}

func (t *target) restore(p *process) answer {
	if failure := t.accepting(p); failure != nil {
		return answer{failure: failure}
	}
	t.restoring = true
	t.step(p, commit.Arrived, nil)
	// The shim goes on if the agent dies.
	done, r, staged := false, t.record, *t.staged
	shim := t.spawn("the shim", func(p *process) {
		failed := p.try("restore the container", fails) != 0
		if shim := r.shim(); !failed && shim.container == parked && !shim.discarded {
			shim.container, shim.state, done = restored, staged, true
		}
	})
	shim.node = t.node
	if p.await("hear from the shim", 0, func() bool { return shim.ended }); done {
		t.step(p, commit.Restored, nil)
		t.own(t.spawn("the target", t.keep))
	} else {
		t.step(p, commit.TargetGivesUp, problem(v1alpha1.ReasonRestoreFailed))
	}
	t.restoring = false
	return answer{failure: t.record.problem}
}

func (t *target) ask(p *process) answer {
	r := t.snapshot(p)
	object := t.cachedPod(r.pod)
	if r.target == commit.TargetHeld && (object == nil && !t.recovered || object != nil && object.DeletionTimestamp != nil || r.shim().container != restored) {
		t.step(p, commit.TargetGivesUp, problem(v1alpha1.ReasonReplacementLost))
	}
	verdict := t.verdict(p)
	verdict.failure = nil
	return verdict
}

func (t *target) commit(p *process) answer {
	if verdict := t.ask(p); verdict.decided {
		return verdict
	}
	t.step(p, commit.HeardGo, problem(v1alpha1.ReasonTransferFailed))
	return t.verdict(p)
}
