package steps

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

const (
	// followerLag is how long a drain is given to begin with a follower beside the leader.
	followerLag = 5 * time.Second
	// heirPatience is how long a live move waits for some member to be fit to lead.
	heirPatience = 15 * time.Second
)

// Turn keeps an attempt waiting for the queue, a disruption budget or its leader group.
type Turn struct {
	*Move
	attempts Attempts
	deadline Deadline
}

// MayBegin reports whether the attempt may create its replacement. Otherwise it waits or gives up.
func (t Turn) MayBegin() bool {
	if t.Migration.Renames() || t.Migration.StandsBy() {
		return true // The move that is asked for has the turn.
	}
	t.Wait = cmp.Or(t.coolingDown(), t.followersFirst(), t.Wait)
	awaited := "its turn"
	if t.Wait != nil {
		awaited += " (" + t.Wait.Message + ")"
	}
	askedToStepDown := t.Status.Reason == v1alpha1.ReasonSteppingDown
	if askedToStepDown {
		awaited = "another member to take the pod's role"
	}
	exhausted := t.Disruption()
	switch {
	case exhausted != nil && t.Late():
		t.attempts.GiveUp(exhausted)
	case t.attempts.CancelledOrLate(awaited) || t.Awaited():
	case exhausted != nil:
		// No other migration will end this wait, so the clock runs.
		t.enterQueue(exhausted.Reason)
		t.Sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
	case t.stepsDown(askedToStepDown):
	default:
		t.Ledger.Budgets = nil
		for _, budget := range t.Budgets {
			t.Ledger.Budgets = append(t.Ledger.Budgets, budget.Name)
		}
		return true
	}
	return false
}

func (t Turn) coolingDown() *v1alpha1.Problem {
	coolDown := time.Duration(t.Migration.Spec.CoolDownSeconds) * time.Second
	// No pod returns to a node that is being drained, so that can be no loop.
	if !replacement.IsReplacement(t.Source) || t.Now.Sub(t.Source.CreationTimestamp.Time) >= coolDown || coolDown == 0 || t.Cluster.Leaving(t.Status.SourceNode) != "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonCoolingDown, "The pod arrived less than %s ago", coolDown)
}

func (t Turn) enterQueue(reason v1alpha1.Reason) {
	if t.Status.Phase == v1alpha1.PhasePreflight {
		t.Enter(v1alpha1.PhaseQueued)
	}
	t.Status.Reason = reason
}

// Awaited reports whether the migration has to wait, and then stops its clock.
func (t Turn) Awaited() bool {
	if t.Wait == nil {
		t.deadline.LeaveQueue()
		return false
	}
	t.enterQueue(t.Wait.Reason)
	if t.Ledger.QueuedSince == nil {
		t.Ledger.QueuedSince = new(metav1.NewMicroTime(t.Now))
	}
	t.Sayf("Waiting for its turn (%s). %s.", t.Wait.Reason, t.Wait.Message)
	return true
}

// AwaitsSpace is like awaited, for the queue that the target's agent keeps.
func (t Turn) AwaitsSpace() bool {
	if t.Status.CurrentTarget().State != v1alpha1.TargetAwaitingSpace {
		return false
	}
	t.Wait = v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Other migrations hold the staging space of node %s (its free room, or --staging-limit)", t.Status.TargetNode)
	return t.Awaited()
}

// leads counts a pod that is being asked to, as well.
func (t Turn) leads() bool {
	leader, call := t.Leadership.Leader, t.Leadership.Call
	return leader != nil && leader.UID == t.Source.UID || call != nil && call.Pod.UID == t.Source.UID
}

// followersFirst keeps a drain from handing the role to a member that has to leave too.
func (t Turn) followersFirst() *v1alpha1.Problem {
	follower := t.Leadership.FollowerLeaving
	if follower == "" && t.Now.Sub(t.Status.StartTime.Time) < followerLag {
		follower = t.Leadership.FollowerHere
	}
	if follower == "" || !t.Migration.Spec.StepDown || !t.leads() || t.Cluster.Leaving(t.Status.SourceNode) == "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonFollowersFirst, "The pod leads, and its follower %s leaves the node before it", follower)
}

// stepsDown reports whether the attempt waits for the pod's role to pass to another member, or has given up.
func (t Turn) stepsDown(asked bool) bool {
	if t.Live() && !t.Migration.Spec.StepDown || t.Leadership.Alone || !metav1.HasAnnotation(t.Source.ObjectMeta, v1alpha1.AnnotationDemote) {
		return false
	}
	var phase v1alpha1.Phase
	if switchover := t.Leadership.Switchover; switchover != nil && switchover.Migration == t.Migration.UID {
		phase = switchover.Phase
	}
	switch {
	case t.Live() && (phase == v1alpha1.PhaseFailed || phase == "" && asked && t.Waited(heirPatience)):
		return false // It takes the role along.
	case phase == v1alpha1.PhaseFailed:
		t.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonStepDownFailed, "%s", t.Leadership.Switchover.Message))
	case phase != v1alpha1.PhasePending && !t.leads():
		return false
	default:
		if !asked {
			t.Step("")
		}
		t.enterQueue(v1alpha1.ReasonSteppingDown)
		t.Sayf("Waiting for another member of group %s to take the pod's role.", t.Ledger.LeaderGroup)
	}
	return true
}
