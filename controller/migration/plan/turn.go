package plan

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// followerLag is how long a drain is given to begin with a follower beside the leader.
const followerLag = 5 * time.Second

// Leadership is what was looked up of the old pod's leader group. It is needed until the attempt has its turn.
type Leadership struct {
	v1alpha1.LeaderGroupStatus
	// Alone means that the group has no other member.
	Alone bool
	// FollowerHere names another member on the pod's node, and FollowerLeaving one that a migration is taking from it.
	FollowerHere, FollowerLeaving string
}

// turn keeps an attempt waiting for the queue, a disruption budget or its leader group.
type turn struct {
	*move
	attempts attempts
	deadline deadline
}

// mayBegin reports whether the attempt may create its replacement. Otherwise it waits or gives up.
func (t turn) mayBegin() bool {
	if t.Migration.Renames() || t.Migration.StandsBy() {
		return true // The move that is asked for has the turn.
	}
	t.Wait = cmp.Or(t.coolingDown(), t.followersFirst(), t.Wait)
	awaited := "its turn"
	if t.Wait != nil {
		awaited += " (" + t.Wait.Message + ")"
	}
	if t.status.Reason == v1alpha1.ReasonSteppingDown {
		awaited = "another member to take the pod's role"
	}
	exhausted := t.disruption()
	switch {
	case exhausted != nil && t.late():
		t.attempts.giveUp(exhausted)
	case t.attempts.cancelledOrLate(awaited) || t.awaited():
	case exhausted != nil:
		// No other migration will end this wait, so the clock runs.
		t.enterQueue(exhausted.Reason)
		t.sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
	case t.stepsDown():
	default:
		t.ledger.Budgets = nil
		for _, budget := range t.Budgets {
			t.ledger.Budgets = append(t.ledger.Budgets, budget.Name)
		}
		return true
	}
	return false
}

func (t turn) coolingDown() *v1alpha1.Problem {
	coolDown := time.Duration(t.Migration.Spec.CoolDownSeconds) * time.Second
	// No pod returns to a node that is being drained, so that can be no loop.
	if !replacement.IsReplacement(t.Source) || t.Now.Sub(t.Source.CreationTimestamp.Time) >= coolDown || coolDown == 0 || t.Cluster.Leaving(t.status.SourceNode) != "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonCoolingDown, "The pod arrived less than %s ago", coolDown)
}

func (t turn) enterQueue(reason v1alpha1.Reason) {
	if t.status.Phase == v1alpha1.PhasePreflight {
		t.enter(v1alpha1.PhaseQueued)
	}
	t.status.Reason = reason
}

// awaited reports whether the migration has to wait, and then stops its clock.
func (t turn) awaited() bool {
	if t.Wait == nil {
		t.deadline.leaveQueue()
		return false
	}
	t.enterQueue(t.Wait.Reason)
	if t.ledger.QueuedSince == nil {
		t.ledger.QueuedSince = new(metav1.NewMicroTime(t.Now))
	}
	t.sayf("Waiting for its turn (%s). %s.", t.Wait.Reason, t.Wait.Message)
	return true
}

// awaitsSpace is like awaited, for the queue that the target's agent keeps.
func (t turn) awaitsSpace() bool {
	if t.status.CurrentTarget().State != v1alpha1.TargetAwaitingSpace {
		return false
	}
	t.Wait = v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Other migrations hold the staging space of node %s (its free room, or --staging-limit)", t.status.TargetNode)
	return t.awaited()
}

// leads counts a pod that is being asked to, as well.
func (t turn) leads() bool {
	leader, call := t.Leadership.Leader, t.Leadership.Call
	return leader != nil && leader.UID == t.Source.UID || call != nil && call.Pod.UID == t.Source.UID
}

// followersFirst keeps a drain from handing the role to a member that has to leave too.
func (t turn) followersFirst() *v1alpha1.Problem {
	follower := t.Leadership.FollowerLeaving
	if follower == "" && t.Now.Sub(t.status.StartTime.Time) < followerLag {
		follower = t.Leadership.FollowerHere
	}
	if follower == "" || !t.Migration.Spec.StepDown || !t.leads() || t.Cluster.Leaving(t.status.SourceNode) == "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonFollowersFirst, "The pod leads, and its follower %s leaves the node before it", follower)
}

// stepsDown reports whether the attempt waits for the pod's role to pass to another member, or has given up.
func (t turn) stepsDown() bool {
	if t.live() && !t.Migration.Spec.StepDown || t.Leadership.Alone || !metav1.HasAnnotation(t.Source.ObjectMeta, v1alpha1.AnnotationDemote) {
		return false
	}
	var phase v1alpha1.Phase
	if switchover := t.Leadership.Switchover; switchover != nil && switchover.Migration == t.Migration.UID {
		phase = switchover.Phase
	}
	switch {
	case phase == v1alpha1.PhaseFailed && t.live():
		return false // It takes the role along.
	case phase == v1alpha1.PhaseFailed:
		t.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonStepDownFailed, "%s", t.Leadership.Switchover.Message))
	case phase != v1alpha1.PhasePending && !t.leads():
		return false
	default:
		t.enterQueue(v1alpha1.ReasonSteppingDown)
		t.sayf("Waiting for another member of group %s to take the pod's role.", t.ledger.LeaderGroup)
	}
	return true
}
