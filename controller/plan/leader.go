package plan

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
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

// leads counts a pod that is being asked to, as well.
func (d *decider) leads() bool {
	leader, call := d.Leadership.Leader, d.Leadership.Call
	return leader != nil && leader.UID == d.Source.UID || call != nil && call.Pod.UID == d.Source.UID
}

// followersFirst keeps a drain from handing the role to a member that has to leave too.
func (d *decider) followersFirst() *v1alpha1.Problem {
	follower := d.Leadership.FollowerLeaving
	if follower == "" && d.Now.Sub(d.status.StartTime.Time) < followerLag {
		follower = d.Leadership.FollowerHere
	}
	if follower == "" || !d.Migration.Spec.StepDown || !d.leads() || d.Cluster.Leaving(d.status.SourceNode) == "" {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonFollowersFirst, "The pod leads, and its follower %s leaves the node before it", follower)
}

// stepsDown reports whether the attempt waits for the pod's role to pass to another member, or has given up.
func (d *decider) stepsDown() bool {
	if d.live() && !d.Migration.Spec.StepDown || d.Leadership.Alone || !metav1.HasAnnotation(d.Source.ObjectMeta, v1alpha1.AnnotationDemote) {
		return false
	}
	var phase v1alpha1.Phase
	if switchover := d.Leadership.Switchover; switchover != nil && switchover.Migration == d.Migration.UID {
		phase = switchover.Phase
	}
	switch {
	case phase == v1alpha1.PhaseFailed && d.live():
		return false // It takes the role along.
	case phase == v1alpha1.PhaseFailed:
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonStepDownFailed, "%s", d.Leadership.Switchover.Message))
	case phase != v1alpha1.PhasePending && !d.leads():
		return false
	default:
		d.enterQueue(v1alpha1.ReasonSteppingDown)
		d.sayf("Waiting for another member of group %s to take the pod's role.", d.ledger.LeaderGroup)
	}
	return true
}
