package leadership

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// callPatience covers a call, and the probes that follow it.
	callPatience = 20 * time.Second
	// roundInterval is the wait after all members have declined.
	roundInterval = 3 * time.Second
	// maxPeers bounds the members that a call names.
	maxPeers = 64
)

// elect looks for a leader. While one member is being asked, no other can become it.
func (d *decider) elect() {
	if d.status.Call != nil && d.awaitCandidate() {
		return
	}
	if len(d.Members) == 0 {
		d.Expired = d.waited(emptyLifetime)
		return
	}
	eligible := d.eligible()
	for _, pod := range eligible {
		// One that cannot be asked would else have no way back into a role that nobody has had since.
		returns := pod.Name == d.status.Former && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationPromote)
		if d.claims(pod) && (returns || !slices.Contains(d.status.Deposed, pod.Name)) {
			d.status.Epoch++
			d.appoint(pod)
			return
		}
	}
	candidates := slices.DeleteFunc(eligible, func(pod *corev1.Pod) bool { return !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationPromote) })
	if len(candidates) == 0 {
		return
	}
	// A new group is given time for its first leader to say so itself.
	if patience, _ := failoverAfter(candidates[0]); d.status.Epoch == 0 && !d.waited(patience) {
		return
	}
	next := slices.IndexFunc(candidates, func(pod *corev1.Pod) bool { return !slices.Contains(d.status.Passed, pod.Name) })
	if next < 0 {
		if d.status.Since == nil {
			d.eventf(nil, corev1.EventTypeWarning, "NoLeader", "None of %s took the role", strings.Join(d.status.Passed, ", "))
		}
		if !d.waited(roundInterval) {
			return
		}
		next, d.status.Passed = 0, nil
	}
	d.ask(candidates[next])
}

// eligible returns the members that could lead now, the fittest first.
func (d *decider) eligible() (pods []*corev1.Pod) {
	for i := range d.Members {
		if pod := &d.Members[i]; pod.DeletionTimestamp == nil && d.role(pod) != corev1.ConditionUnknown && !d.inTransit(pod) && !d.beingReplaced(pod) {
			pods = append(pods, pod)
		}
	}
	unfitness := func(pod *corev1.Pod) int {
		switch {
		case pod.Name == d.status.Former:
			return 2
		case d.Cluster.Leaving(pod.Spec.NodeName) != "":
			return 1
		}
		return 0
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return cmp.Or(unfitness(a)-unfitness(b), strings.Compare(a.Name, b.Name)) })
	return pods
}

// ask begins a call: to step down if the pod leads, and otherwise to lead.
func (d *decider) ask(pod *corev1.Pod) {
	call := &v1alpha1.PendingCall{Pod: *memberOf(pod), Deadline: metav1.NewTime(d.Now.Add(callPatience)).Rfc3339Copy()}
	for i := range d.Members {
		if other := &d.Members[i]; other != pod && other.Status.PodIP != "" && other.Status.Phase == corev1.PodRunning && !d.inTransit(other) && len(call.Members) < maxPeers {
			call.Members = append(call.Members, v1alpha1.RolePeer{Name: other.Name, IP: other.Status.PodIP})
		}
	}
	d.status.Epoch++
	d.status.Call, d.status.Since = call, nil
	d.passed(call.Deadline.Time)
}

func (d *decider) pendingCall() v1alpha1.RoleCall {
	pending, hook := d.status.Call, v1alpha1.AnnotationPromote
	if d.status.Leader != nil {
		hook = v1alpha1.AnnotationDemote
	}
	return v1alpha1.RoleCall{PodUID: pending.Pod.UID, Hook: hook, Request: v1alpha1.RoleRequest{
		Group: d.status.Group, Epoch: d.status.Epoch, Members: pending.Members, Deadline: &pending.Deadline,
	}}
}

// answer returns the pod's answer to the pending call in words, and its status, which is empty if there is none yet.
func (d *decider) answer(pod *corev1.Pod) (string, corev1.ConditionStatus) {
	answer := d.pendingCall().Answer(pod)
	if answer == nil {
		return "its node did not report an answer", ""
	}
	_, text, _ := strings.Cut(answer.Message, ": ")
	return text, answer.Status
}

// awaitCandidate reports whether the member that was asked leads, or still may.
func (d *decider) awaitCandidate() bool {
	call := d.status.Call
	if pod := d.member(&call.Pod); pod != nil {
		switch text, status := d.answer(pod); {
		// A deposed member's claim is old, and counts only with its 200.
		case d.claims(pod) && (status == corev1.ConditionTrue || !slices.Contains(d.status.Deposed, pod.Name)):
			d.appoint(pod)
			return true
		case status == corev1.ConditionFalse:
			d.eventf(pod, corev1.EventTypeNormal, "PromotionDeclined", "%s declined to lead: %s", pod.Name, text)
		case !d.passed(call.Deadline.Time):
			return true
		default:
			d.eventf(pod, corev1.EventTypeWarning, "PromotionFailed", "%s did not come to lead within %s: %s", pod.Name, callPatience, text)
			d.depose(pod.Name)
		}
	}
	d.status.Call, d.status.Passed = nil, append(d.status.Passed, call.Pod.Name)
	return false
}

func (d *decider) appoint(pod *corev1.Pod) {
	d.eventf(pod, corev1.EventTypeNormal, "LeaderChanged", "%s leads group %s in epoch %d", pod.Name, d.status.Group, d.status.Epoch)
	if _, err := failoverAfter(pod); err != nil {
		d.eventf(pod, corev1.EventTypeWarning, "InvalidAnnotation", "%s applies, as the annotation %s is malformed: %v", defaultFailoverAfter, v1alpha1.AnnotationFailoverAfter, err)
	}
	d.status.Leader, d.status.Former, d.status.Since, d.status.Call, d.status.Passed = memberOf(pod), "", nil, nil, nil
	d.status.Deposed = slices.DeleteFunc(d.status.Deposed, func(name string) bool { return name == pod.Name })
	if switchover := d.status.Switchover; d.switching() && switchover.From.UID == pod.UID {
		switchover.Phase, switchover.Message = v1alpha1.PhaseFailed, "No other member took the role, so "+pod.Name+" leads again"
	} else if d.switching() {
		switchover.Phase = v1alpha1.PhaseSucceeded
	}
}
