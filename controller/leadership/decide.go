// Package leadership keeps the leader's label on one pod of each group, and has another
// promoted when that fails or steps down. Decide does no I/O; Reconciler does the rest.
package leadership

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

const (
	defaultFailoverAfter = 10 * time.Second
	// emptyLifetime is how long a group without pods keeps its epoch.
	emptyLifetime = 24 * time.Hour
)

// World is what was observed of one group, in this order.
type World struct {
	Now     time.Time
	Status  v1alpha1.LeaderGroupStatus
	Members []corev1.Pod
	// Migrations holds the namespace's unfinished ones, and all that name the leader.
	Migrations []v1alpha1.PodMigration
	Cluster    preflight.Cluster
}

// Decision is the next status, which must be stored first, and what the members are to carry.
type Decision struct {
	Status v1alpha1.LeaderGroupStatus
	// Labelled is the pod that has the leader's label, if any. All others lose it first.
	Labelled types.UID
	Calls    map[types.UID]v1alpha1.RoleCall
	Events   []Event
	// Wake is when to decide again though nothing changes, or zero.
	Wake time.Time
	// Expired means that the record is to be deleted.
	Expired bool
}

// Event is emitted when the status is stored, on the group and on the pod if there is one.
type Event struct {
	Pod                   *corev1.Pod
	Type, Reason, Message string
}

type decider struct {
	World
	Decision
	status *v1alpha1.LeaderGroupStatus
}

// Decide returns the next move.
func Decide(world World) Decision {
	d := &decider{World: world, Decision: Decision{Status: *world.Status.DeepCopy(), Calls: map[types.UID]v1alpha1.RoleCall{}}}
	d.status = &d.Decision.Status
	d.status.Rivals = nil
	d.forgive()
	if d.status.Leader != nil {
		d.followMove()
		d.review()
	}
	if d.status.Leader == nil {
		d.elect()
	}
	if leader := d.member(d.status.Leader); leader != nil {
		d.uphold(leader)
	}
	if pending := d.status.Call; pending != nil {
		d.Calls[pending.Pod.UID] = d.pendingCall()
	}
	return d.Decision
}

func (d *decider) member(member *v1alpha1.Member) *corev1.Pod {
	if i := slices.IndexFunc(d.Members, func(pod corev1.Pod) bool { return member != nil && pod.UID == member.UID }); i >= 0 {
		return &d.Members[i]
	}
	return nil
}

func memberOf(pod *corev1.Pod) *v1alpha1.Member {
	return &v1alpha1.Member{Name: pod.Name, UID: pod.UID}
}

// role is what the pod last said of itself. Nobody can say so for a pod on a silent node.
func (d *decider) role(pod *corev1.Pod) corev1.ConditionStatus {
	if said := v1alpha1.PodCondition(pod, v1alpha1.ConditionLeader); said != nil && d.Cluster.Ready(pod.Spec.NodeName) {
		return said.Status
	}
	return corev1.ConditionUnknown
}

func (d *decider) claims(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && d.role(pod) == corev1.ConditionTrue
}

func (d *decider) eventf(pod *corev1.Pod, kind, reason, format string, args ...any) {
	d.Events = append(d.Events, Event{pod, kind, reason, fmt.Sprintf(format, args...)})
}

// waited reports whether status.Since, which it sets if need be, is that long ago.
func (d *decider) waited(duration time.Duration) bool {
	if d.status.Since == nil {
		d.status.Since = new(metav1.NewMicroTime(d.Now))
	}
	return d.passed(d.status.Since.Add(duration))
}

func (d *decider) passed(moment time.Time) bool {
	if d.Now.Before(moment) && (d.Wake.IsZero() || moment.Before(d.Wake)) {
		d.Wake = moment
	}
	return !d.Now.Before(moment)
}

func failoverAfter(pod *corev1.Pod) (time.Duration, error) {
	return v1alpha1.DurationOr(pod, v1alpha1.AnnotationFailoverAfter, defaultFailoverAfter, 0, time.Hour)
}

// forgive lets a deposed member claim again once it has said that it does not lead. One
// that is gone is forgotten only under a leader, since it may come back under its name.
func (d *decider) forgive() {
	d.status.Deposed = slices.DeleteFunc(d.status.Deposed, func(name string) bool {
		i := slices.IndexFunc(d.Members, func(pod corev1.Pod) bool { return pod.Name == name })
		return i < 0 && d.status.Leader != nil || i >= 0 && d.role(&d.Members[i]) == corev1.ConditionFalse
	})
}

func (d *decider) depose(name string) {
	if !slices.Contains(d.status.Deposed, name) {
		d.status.Deposed = append(d.status.Deposed, name)
	}
}

// review keeps the leader, or leaves the group without one.
func (d *decider) review() {
	leader := d.member(d.status.Leader)
	switch {
	case leader != nil && d.status.Call != nil:
		d.steppingDown(leader)
	case leader != nil && d.role(leader) == corev1.ConditionFalse:
		d.vacate(leader, "says that it does not lead")
	case leader != nil && d.claims(leader):
		d.status.Since = nil
		d.beginSwitchover(leader)
	case d.moving(d.status.Leader.UID):
		d.status.Since = nil
	case leader == nil:
		d.vacate(nil, "is gone")
	default:
		if patience, _ := failoverAfter(leader); d.waited(patience) {
			d.vacate(leader, fmt.Sprintf("has failed its probe, or been terminating, for %s", patience))
		}
	}
}

func (d *decider) vacate(leader *corev1.Pod, why string) {
	name, kind := d.status.Leader.Name, corev1.EventTypeWarning
	if d.switching() {
		kind = corev1.EventTypeNormal
	}
	d.eventf(leader, kind, "LeaderLost", "The leader %s %s", name, why)
	if leader == nil || d.role(leader) != corev1.ConditionFalse {
		d.depose(name)
	}
	d.status.Leader, d.status.Former, d.status.Since, d.status.Call, d.status.Passed = nil, name, nil, nil, nil
}

// uphold labels the leader, and tells all others to follow it.
func (d *decider) uphold(leader *corev1.Pod) {
	if d.role(leader) != corev1.ConditionFalse {
		d.Labelled = leader.UID
	}
	for i := range d.Members {
		pod := &d.Members[i]
		said := v1alpha1.PodCondition(pod, v1alpha1.ConditionLeader)
		if pod == leader || said == nil || pod.DeletionTimestamp != nil || d.inTransit(pod) {
			continue
		}
		// A member that restarted, or claims anew, has forgotten what it was told.
		occasion := fmt.Sprint(replacement.Restarts(pod))
		if d.claims(pod) {
			occasion += fmt.Sprint(" ", said.LastTransitionTime.Unix())
			d.noteRival(pod, leader)
		}
		if metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationDemote) && d.status.Call == nil && leader.Status.PodIP != "" {
			d.Calls[pod.UID] = v1alpha1.RoleCall{PodUID: pod.UID, Hook: v1alpha1.AnnotationDemote, Occasion: occasion, Request: v1alpha1.RoleRequest{
				Group: d.status.Group, Epoch: d.status.Epoch, Leader: &v1alpha1.RolePeer{Name: leader.Name, IP: leader.Status.PodIP},
			}}
		}
	}
}

func (d *decider) noteRival(pod, leader *corev1.Pod) {
	if d.status.Rivals = append(d.status.Rivals, pod.Name); !slices.Contains(d.World.Status.Rivals, pod.Name) {
		d.eventf(pod, corev1.EventTypeWarning, "LeaderConflict", "%s claims to lead too, and the incumbent %s keeps the label", pod.Name, leader.Name)
	}
	// In a group that elects by itself, the next leader may well be heard before the last has withdrawn.
	if metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationPromote) {
		d.depose(pod.Name)
	}
}
