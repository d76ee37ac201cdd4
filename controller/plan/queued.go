package plan

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replica"
)

// queued judges the pod and the nodes anew each time, since the wait may be long.
func (d *decider) queued() {
	if target := d.Migration.Spec.TargetNode; target != "" {
		if problem := d.Cluster.Target(target, d.status.SourceNode); problem != nil {
			d.giveUp(problem)
			return
		}
	}
	switch {
	case d.live():
		d.preflight()
	case d.sourceStopped() || !d.mayBegin():
	default:
		d.status.TargetPod = replica.Name(d.Migration, d.Source)
		d.enter(v1alpha1.PhaseHandingOff)
		d.sayf("Creating the replacement %s.", d.status.TargetPod)
	}
}

// mayBegin reports whether the attempt may create its replacement. Otherwise it waits or gives up.
func (d *decider) mayBegin() bool {
	d.Wait = cmp.Or(d.coolingDown(), d.followersFirst(), d.Wait)
	awaited := "its turn"
	if d.Wait != nil {
		awaited += " (" + d.Wait.Message + ")"
	}
	if d.status.Reason == v1alpha1.ReasonSteppingDown {
		awaited = "another member to take the pod's role"
	}
	exhausted := d.disruption()
	switch {
	case exhausted != nil && d.late():
		d.giveUp(exhausted)
	case d.cancelledOrLate(awaited) || d.awaitsTurn():
	case exhausted != nil:
		// No other migration will end this wait, so the clock runs.
		d.enterQueue(exhausted.Reason)
		d.sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
	case d.stepsDown():
	default:
		d.ledger.Budgets = nil
		for _, budget := range d.Budgets {
			d.ledger.Budgets = append(d.ledger.Budgets, budget.Name)
		}
		return true
	}
	return false
}

// disruption returns why the pod may not be interrupted now, if the attempt would interrupt it.
func (d *decider) disruption() *v1alpha1.Problem {
	if d.live() && !d.status.Sequential {
		return nil
	}
	return preflight.Disruption(d.Source, d.Budgets)
}

func (d *decider) coolingDown() *v1alpha1.Problem {
	coolDown := time.Duration(d.Migration.Spec.CoolDownSeconds) * time.Second
	// No pod returns to a node that is being drained, so that can be no loop.
	if !replica.IsReplacement(d.Source) || d.Now.Sub(d.Source.CreationTimestamp.Time) >= coolDown || coolDown == 0 || d.Cluster.Leaving(d.status.SourceNode) != "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonCoolingDown, "The pod arrived less than %s ago", coolDown)
}

func (d *decider) enterQueue(reason v1alpha1.Reason) {
	if d.status.Phase == v1alpha1.PhasePreflight {
		d.enter(v1alpha1.PhaseQueued)
	}
	d.status.Reason = reason
}

// awaitsTurn reports whether the migration has to wait, and then stops its clock.
func (d *decider) awaitsTurn() bool {
	if d.Wait == nil {
		d.leaveQueue()
		return false
	}
	d.enterQueue(d.Wait.Reason)
	if d.ledger.QueuedSince == nil {
		d.ledger.QueuedSince = new(metav1.NewMicroTime(d.Now))
	}
	d.sayf("Waiting for its turn (%s). %s.", d.Wait.Reason, d.Wait.Message)
	return true
}

// awaitsSpace is like awaitsTurn, for the queue that the target's agent keeps.
func (d *decider) awaitsSpace() bool {
	if d.status.CurrentTarget().State != v1alpha1.TargetAwaitingSpace {
		return false
	}
	d.Wait = v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Other migrations hold the staging space of node %s (its free room, or --staging-limit)", d.status.TargetNode)
	return d.awaitsTurn()
}

// leaveQueue gives back the time that was spent waiting, if any was.
func (d *decider) leaveQueue() {
	if since := d.ledger.QueuedSince; since != nil {
		d.ledger.ProgressAt = new(metav1.NewMicroTime(d.Now))
		d.allowUntil(d.status.Deadline.Add(d.Now.Sub(since.Time)))
	} else if d.status.Phase != v1alpha1.PhaseQueued {
		return
	}
	d.ledger.QueuedSince, d.status.Reason = nil, ""
	if len(d.status.Problems) > 0 {
		d.status.Reason = d.status.Problems[0].Reason
	}
}
