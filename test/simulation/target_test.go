package simulation

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/orders"
)

// target is the agent's. Several processes act on it.
type target struct {
	*agent
	record                             record
	decided, shielded, kept, recovered bool
	// busy is target.mu, and restoring is target.receiving.
	busy, restoring bool
	// staged is nil unless the replacement can take state.
	staged *snapshot
}

func (a *agent) target(attempt int32) *target {
	for _, t := range a.targets {
		if t.record.attempt == attempt {
			return t
		}
	}
	return nil
}

func (a *agent) serveTarget(p *process, attempt int32) {
	m := a.current(attempt)
	if m == nil || m.Status.CurrentTarget().State != "" {
		return
	}
	t := &target{agent: a, record: record{attempt: attempt, pod: a.podNamed(m.Status.TargetPod), target: commit.TargetWaiting}}
	a.moving++
	a.own(a.spawn("the target", t.followOrders))
	if t.record.stored = m.Status.Checkpoint != nil; t.record.stored && a.checkpoint == nil {
		t.step(p, commit.TargetGivesUp, problem(v1alpha1.ReasonNodeError))
	} else if failure := t.park(p); failure != nil {
		t.step(p, commit.TargetGivesUp, failure)
	} else {
		parked := setTarget(v1alpha1.TargetReport{Attempt: attempt, State: v1alpha1.TargetParked})
		p.forever(func() bool {
			return t.decided || p.publishOnce("report Parked", attempt, parked) || p.confirmOver(attempt)
		})
		if t.record.stored {
			t.restoreStored(p)
		}
	}
	t.finish(p)
	a.moving--
}

func (t *target) restoreStored(p *process) {
	p.await("see the phase Restoring", 0, func() bool {
		m := t.current(t.record.attempt)
		return t.decided || m != nil && m.Status.Phase == v1alpha1.PhaseRestoring
	})
	if t.decided {
		return
	}
	if t.staged = t.checkpoint; t.restore(p).failure == nil {
		t.commit(p)
	}
}

func (a *agent) recoverTarget(p *process, r record) {
	t := &target{agent: a, record: r, decided: r.cleanedUp, recovered: true, kept: r.target == commit.TargetHeld}
	if !r.cleanedUp {
		t.step(p, commit.TargetRestarted, a.restarted())
	}
	a.targets = append(a.targets, t)
	if !t.ask(p).decided && t.kept {
		a.own(a.spawn("the target", t.followOrders))
		a.own(a.spawn("the target", t.keep))
	}
	t.finish(p)
}

// followOrders also notices that the agent stops.
func (t *target) followOrders(p *process) {
	for last, stopped := commit.TargetRestarted, t.recovered; !t.decided; {
		var event commit.TargetEvent
		var cause *v1alpha1.Problem
		p.await("notice an order", 0, func() (ordered bool) {
			event, cause, ordered = orders.ForTarget(t.latest(), t.record.attempt)
			return t.decided || t.stopping && !stopped || t.synced && ordered && event != last
		})
		switch {
		case t.decided:
		case t.stopping && !stopped:
			stopped = true
			t.step(p, commit.CalledOff, t.restarted())
		case event == commit.HeardGo:
			last = event
			t.commit(p)
		default:
			last = event
			t.step(p, event, cause)
		}
	}
}

const goPatience = 2 * time.Second

func (t *target) keep(p *process) {
	attempt := t.record.attempt
	if !t.recovered && p.await("notice that go is late", goPatience, func() bool { return t.decided }) {
		return
	}
	if !t.record.stored {
		t.lock(p)
		if !t.record.target.Final() {
			t.kept = true
			p.put("record Held", t.record)
		}
		t.busy = false
		held := setTarget(v1alpha1.TargetReport{Attempt: attempt, State: v1alpha1.TargetHeld})
		p.forever(func() bool { return t.decided || p.publishOnce("report Held", attempt, held) || p.confirmOver(attempt) })
	}
	p.forever(func() bool {
		p.await("see that the attempt is over", 0, func() bool { return t.decided || t.synced && t.current(attempt) == nil })
		return t.decided || p.confirmOver(attempt)
	})
	t.step(p, commit.TargetGivesUp, problem(v1alpha1.ReasonCancelled))
}

func (t *target) park(p *process) *v1alpha1.Problem {
	pod := t.record.pod
	if !p.request("read the source's key", fails, func() bool { return true }) || !t.update(p, "record Waiting", 0) {
		return problem(v1alpha1.ReasonNodeError)
	}
	t.targets = append(t.targets, t)
	if t.fullDisks > 0 {
		p.publishOnce("report that it awaits space", t.record.attempt, setTarget(v1alpha1.TargetReport{Attempt: t.record.attempt, State: v1alpha1.TargetAwaitingSpace}))
		p.await("get space", 0, func() bool { return t.decided || t.fullDisks == 0 })
	}
	p.await("be asked for a plan", 0, func() bool { return t.decided || pod.id != 0 && t.online() && t.cachedPod(pod) != nil })
	if !t.update(p, "record the sandbox", pod.id) {
		return problem(v1alpha1.ReasonNodeError)
	}
	t.lock(p)
	t.record.shim().locked, t.record.shim().diverted, t.shielded, t.busy = true, true, true, false

	p.await("see the replacement parked", 0, func() bool {
		object := t.cachedPod(pod)
		return t.decided || object != nil && len(object.Status.ContainerStatuses) > 0 && object.Status.ContainerStatuses[0].State.Running != nil
	})
	if t.decided || t.record.shim().container != parked {
		return problem(v1alpha1.ReasonReplacementLost)
	}
	t.stage(t.record.attempt)
	t.staged = &snapshot{}
	return nil
}

func (t *target) lock(p *process) {
	t.snapshot(p)
	t.busy = true
}

func (t *target) snapshot(p *process) record {
	if t.busy {
		p.await("get the lock", 0, func() bool { return !t.busy })
	}
	return t.record
}

func (t *target) update(p *process, action string, sandbox int) bool {
	t.lock(p)
	updated := !t.record.target.Final()
	if updated {
		t.record.sandbox = sandbox
		updated = p.put(action, t.record)
	}
	t.busy = false
	return updated
}

func (t *target) step(p *process, event commit.TargetEvent, cause *v1alpha1.Problem) {
	t.lock(p)
	next, actions := t.variant.targetStep(t.record.target, event)
	if next != t.record.target {
		r := t.record
		switch r.target = next; next {
		case commit.TargetResumed:
			if t.variant.resumeBeforeRecording {
				t.resume(p)
			}
			p.forever(func() bool { return p.put("record Resumed", r) })
		case commit.TargetAborted:
			r.problem = cause
			p.forever(func() bool { return p.put("record Aborted", r) || !t.kept })
		}
		t.record = r
	}
	for _, action := range actions {
		switch action {
		case commit.Resume:
			t.resume(p)
		case commit.Discard:
			p.step("discard the copy")
			if shim := t.record.shim(); shim.mode == parking {
				if shim.discarded = true; shim.container == restored {
					shim.container = exited
				}
			}
		}
	}
	t.decided, t.busy = t.decided || next.Final(), false
}

// resume includes the shim's Resume.
func (t *target) resume(p *process) {
	p.step("resume the pod")
	shim := t.record.shim()
	if shim.locked = false; shim.mode != parking {
		return
	}
	switch shim.mode = ordinary; shim.container {
	case restored:
		shim.container, shim.original = running, true
		t.resumed(t.record.pod)
	default:
		shim.container, shim.lost = exited, true
	}
}

func (t *target) verdict(p *process) answer {
	switch r := t.snapshot(p); r.target {
	case commit.TargetResumed:
		return answer{decided: true}
	case commit.TargetAborted:
		return answer{decided: true, aborted: r.problem}
	}
	return unreachable
}

func (t *target) finish(p *process) {
	p.await("notice its verdict", 0, func() bool { return t.decided })
	r := t.snapshot(p)
	report := v1alpha1.TargetReport{Attempt: r.attempt, State: v1alpha1.TargetResumed, Problem: r.problem}
	if r.target == commit.TargetAborted {
		report.State = v1alpha1.TargetAborted
	}
	verdict := setTarget(report)
	publishing := t.own(t.spawn("the target", func(p *process) { p.publish("report its verdict", r.attempt, verdict) }))
	p.forever(func() bool {
		if !r.cleanedUp {
			t.removeTraces(p, &r)
		}
		r.cleanedUp = true
		return p.put("record that it has cleaned up", r)
	})
	p.await("see its verdict reported", 0, func() bool { return publishing.ended })
	report.Problem, report.CleanedUp = r.problem, true
	p.publish("report that it has cleaned up", r.attempt, setTarget(report))
}

func (t *target) removeTraces(p *process, r *record) {
	p.step("remove its traces")
	if r.target == commit.TargetResumed && (r.shim().id == 0 || r.shim().lost) {
		r.problem = problem(v1alpha1.ReasonTargetLost)
	}
	p.await("see the restore end", 0, func() bool { return !t.restoring })
	r.shim().diverted, r.shim().locked, t.staged = false, false, nil
	t.unstage(r.attempt)
}

func setTarget(report v1alpha1.TargetReport) func(*v1alpha1.PodMigrationStatus) bool {
	return func(status *v1alpha1.PodMigrationStatus) bool {
		// This is the CRD's rule.
		old := status.CurrentTarget()
		final := old.State == v1alpha1.TargetResumed || old.State == v1alpha1.TargetAborted
		if final && (report.State != old.State || old.CleanedUp && !report.CleanedUp) ||
			old.State == v1alpha1.TargetParked && report.State == v1alpha1.TargetAwaitingSpace ||
			old.State == v1alpha1.TargetHeld && (report.State == v1alpha1.TargetAwaitingSpace || report.State == v1alpha1.TargetParked) {
			return false
		}
		status.Target = &report
		return true
	}
}
