package drain

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/eviction"
	"drover.dev/drover/controller/preflight"
)

const (
	// retryDelay is the wait before a pod that may not be evicted is tried again.
	retryDelay = 30 * time.Second
	// restartLead is how long before its cutoff such a pod is handed off, for want of a live move.
	restartLead = 2 * time.Minute
	// stopMargin is what the kubelet needs to remove a pod whose grace period is over.
	stopMargin = 3 * time.Second
	// maxMessage keeps the status of a full node within what the API server stores.
	maxMessage = 512
)

type entry = v1alpha1.DrainedPod

func settled(outcome v1alpha1.Outcome) bool {
	return outcome != v1alpha1.OutcomeWaiting && outcome != v1alpha1.OutcomeMoving && outcome != v1alpha1.OutcomeBlocked
}

func set(e *entry, outcome v1alpha1.Outcome, reason v1alpha1.Reason, message string) {
	e.Outcome, e.Reason, e.Message = outcome, reason, strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")
}

func (d *decider) migrationOf(e *entry) *v1alpha1.PodMigration {
	return d.migration(func(m *v1alpha1.PodMigration) bool { return m.Namespace == e.Namespace && m.Name == e.Migration })
}

// follow brings the entries up to date with their migrations, whoever made those.
func (d *decider) follow() {
	for i := range d.Status.Pods {
		e := &d.Status.Pods[i]
		if settled(e.Outcome) {
			continue
		}
		if m := d.migration(func(m *v1alpha1.PodMigration) bool {
			return m.Moving() && !m.Spec.AfterDeletion && !m.Auxiliary() && m.Status.SourcePodUID == e.UID
		}); m != nil && !d.spec.DryRun {
			e.Migration, e.Outcome = m.Name, v1alpha1.OutcomeMoving
		}
		m := d.migrationOf(e)
		switch {
		case e.Outcome != v1alpha1.OutcomeMoving:
		case m == nil:
			d.moving++ // The cache has yet to show it, or it was deleted. advance makes sure of it.
		case m.Status.InStore():
			set(e, v1alpha1.OutcomeSuspended, v1alpha1.ReasonTargetFull, "It is in PodSnapshot "+m.Status.Snapshot+".")
		case !m.Status.Over() && !m.Status.LacksName():
			set(e, v1alpha1.OutcomeMoving, m.Status.Reason, m.Status.Message)
			e.TargetNode = m.Status.TargetNode
			if m.TakesDrainPlace() {
				d.moving++
			}
		default:
			d.record(e, &m.Status)
		}
	}
}

// record enters how a migration ended.
func (d *decider) record(e *entry, status *v1alpha1.PodMigrationStatus) {
	replaced := status.Phase == v1alpha1.PhaseSucceeded || status.Ledger.Sequence.Tries > 0 && status.TargetPodUID != "" ||
		status.LacksName() || status.Reason == v1alpha1.ReasonNameNotKept || status.Reason == v1alpha1.ReasonUnconfirmed
	outcome := v1alpha1.OutcomeWaiting
	if e.TargetNode, e.OnEviction = "", status.OnEviction; d.spec.DryRun {
		e.PredictedMilliseconds, e.Bytes = status.Forecast()
	}
	switch {
	case !replaced || status.Ledger.Storing.Mode == v1alpha1.StoreSnapshot:
	case status.TargetNode == d.spec.NodeName:
		e.Name, e.UID = status.TargetPod, status.TargetPodUID // It was restored where it had been.
	case d.spec.DryRun && d.spec.Deadline != nil && status.OnEviction == v1alpha1.OutcomeSuspended:
		outcome = v1alpha1.OutcomeSuspended // The store comes before a handoff.
	default:
		outcome = v1alpha1.OutcomeHandedOff
		if status.Strategy == v1alpha1.StrategyLive {
			outcome = v1alpha1.OutcomeMoved
		}
		e.TargetNode, e.TargetPod, e.FrozenMilliseconds = status.TargetNode, status.TargetPod, status.FrozenMilliseconds
	}
	set(e, outcome, status.Reason, status.Message)
}

// advance takes one pod a step further.
func (d *decider) advance(e *entry) {
	var pod *corev1.Pod
	if i := slices.IndexFunc(d.Pods, func(pod corev1.Pod) bool { return pod.UID == e.UID }); i >= 0 {
		pod = &d.Pods[i]
	}
	if pod != nil && preflight.OfItsNode(pod) {
		set(e, v1alpha1.OutcomeSkipped, "", "It belongs to its node.")
		if d.spec.DryRun {
			e.OnEviction = e.Outcome
		}
		return
	}
	migration := d.migrationOf(e)
	shelter := d.migration(func(m *v1alpha1.PodMigration) bool { return m.Shelters(e.UID) })
	nameless := d.migration(func(m *v1alpha1.PodMigration) bool { return m.Status.LacksName() && m.Status.TargetPodUID == e.UID })
	moving := e.Outcome == v1alpha1.OutcomeMoving && migration != nil
	if pod != nil || moving {
		d.Status.Remaining++
	}
	switch {
	case moving:
		d.active++
	case settled(e.Outcome) || pod == nil || pod.DeletionTimestamp != nil:
		if !settled(e.Outcome) {
			e.Outcome = v1alpha1.OutcomeDeleted
		}
		if pod != nil && !d.spec.DryRun {
			d.active++
		}
	case shelter != nil:
		if set(e, v1alpha1.OutcomeBlocked, "", shelter.Status.Message); !d.spec.DryRun {
			d.active++
		}
	case nameless != nil:
		// Its first tries follow each other quickly, and only a StatefulSet's pod has more.
		_, owner := preflight.Controller(nameless.Status.Ledger.Owners)
		stuck := owner == preflight.KindStatefulSet && nameless.Status.Ledger.Rename.Failures >= v1alpha1.MaxRenames
		if set(e, v1alpha1.OutcomeBlocked, "", nameless.Status.Message); !d.spec.DryRun && !stuck {
			d.active++
		}
	case e.Outcome == v1alpha1.OutcomeMoving && e.Tries > 0:
		d.move(e, pod)
	case e.Reason == v1alpha1.ReasonCancelled && !d.outOfTime(pod):
		e.Outcome = v1alpha1.OutcomeBlocked
	case d.windowClosed():
	case d.shouldMove(e, pod, migration):
		if d.active++; d.moving < d.spec.Concurrency || d.leavesOrderToQueue() {
			d.moving++
			e.Tries++
			d.move(e, pod)
		}
	default:
		d.evict(e, pod)
	}
}

// leavesOrderToQueue is for a deadline. What fits in it is known only when every pod has been measured.
func (d *decider) leavesOrderToQueue() bool {
	return d.spec.Deadline != nil && !d.spec.DryRun && d.spec.WindowSeconds == 0
}

// mayRestart reports whether even a pod that nothing suggests to be safe to restart may be.
func (d *decider) mayRestart(pod *corev1.Pod) bool {
	nears := d.spec.Deadline != nil && (d.spec.DryRun || d.cutoff(pod).Sub(d.Now) <= restartLead)
	return d.spec.Fallback != v1alpha1.FallbackAuto || d.spec.Force || nears
}

// cutoff is zero without a deadline.
func (d *decider) cutoff(pod *corev1.Pod) time.Time {
	switch {
	case d.spec.Deadline == nil || d.spec.DryRun:
		return time.Time{}
	case d.neverEvicted(pod) != "":
		return d.spec.Deadline.Time
	}
	return eviction.Cutoff(pod, d.Status.StartTime.Time, d.spec.Deadline.Time)
}

func (d *decider) outOfTime(pod *corev1.Pod) bool {
	cutoff := d.cutoff(pod)
	return !cutoff.IsZero() && !d.Now.Before(cutoff)
}

func (d *decider) shouldMove(e *entry, pod *corev1.Pod, last *v1alpha1.PodMigration) bool {
	switch {
	case pod.Status.Phase != corev1.PodRunning || v1alpha1.EvictionPolicyOf(pod) == v1alpha1.OnEvictionEvict || d.outOfTime(pod):
		return false
	case e.Tries == 0:
		return true
	case d.spec.DryRun || last == nil || last.Status.CompletionTime == nil:
		return false
	case last.Status.Reason == v1alpha1.ReasonDisruptionBudget || last.Status.Reason == v1alpha1.ReasonAlreadyMigrating:
		return true
	case last.Status.LostItsRoom() && e.Tries < v1alpha1.MaxMovesForRoom:
		return true
	case last.Status.Ledger.RestartWithheld && last.Terms().Strategy == v1alpha1.StrategyAuto && d.mayRestart(pod):
		return true
	}
	return d.spec.Deadline != nil && d.keeps(pod) != "" && d.Now.Sub(last.Status.CompletionTime.Time) >= retryDelay
}

func (d *decider) move(e *entry, pod *corev1.Pod) {
	d.active++
	e.Migration = v1alpha1.MigrationName("drain", pod.Name, fmt.Sprint(d.Drain.UID, pod.UID, e.Tries))
	set(e, v1alpha1.OutcomeMoving, "", "")
	m := &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: e.Migration, OwnerReferences: []metav1.OwnerReference{{
			APIVersion: v1alpha1.GroupVersion.String(), Kind: "NodeDrain", Name: d.Drain.Name, UID: d.Drain.UID, Controller: new(true),
		}}},
		Spec: eviction.Spec(pod),
	}
	if m.Spec.Strategy == "" && (d.spec.Fallback == v1alpha1.FallbackEvict || d.spec.Fallback == v1alpha1.FallbackNone) {
		m.Spec.Strategy = v1alpha1.StrategyLive
	}
	if d.spec.Deadline == nil || d.neverEvicted(pod) != "" {
		m.Spec.Store = "" // Nothing is about to end the pod.
	}
	m.Spec.AllowRestart, m.Spec.DryRun = d.mayRestart(pod) && m.Spec.Strategy == "", d.spec.DryRun
	eviction.Limit(m, d.Now, eviction.Deadline{At: d.cutoff(pod), Setting: eviction.DrainSetting(d.Drain.Name)}, d.Stall)
	m.Annotations[v1alpha1.AnnotationRequestedBy] = d.Drain.Annotations[v1alpha1.AnnotationRequestedBy]
	if d.leavesOrderToQueue() {
		m.Annotations[v1alpha1.AnnotationDrainConcurrency] = fmt.Sprint(d.spec.Concurrency)
	}
	d.Moves = append(d.Moves, m)
}

// neverEvicted says why not even a deadline has the pod evicted, if that is so.
func (d *decider) neverEvicted(pod *corev1.Pod) string {
	switch policy := v1alpha1.EvictionPolicyOf(pod); {
	case pod.Status.Phase != corev1.PodRunning || policy == v1alpha1.OnEvictionEvict:
	case policy == v1alpha1.OnEvictionBlock:
		return "Its label " + v1alpha1.LabelOnEviction + " or its MigrationPolicy blocks an eviction."
	case d.spec.Fallback == v1alpha1.FallbackNone:
		return "spec.fallback is None."
	}
	return ""
}

// keeps says why the pod is not evicted now, if that is so.
func (d *decider) keeps(pod *corev1.Pod) string {
	if why := d.neverEvicted(pod); why != "" {
		return why
	}
	forced := d.spec.Force || d.outOfTime(pod) || d.spec.DryRun && d.spec.Deadline != nil
	switch why := preflight.Irreplaceable(pod); {
	case preflight.Finished(pod) || forced:
	case why != "" && pod.Status.Phase == corev1.PodRunning && d.spec.Fallback == v1alpha1.FallbackAuto && v1alpha1.EvictionPolicyOf(pod) != v1alpha1.OnEvictionEvict:
		return "It " + why + ", so only spec.fallback: Handoff or spec.force has it restarted."
	case preflight.Bare(pod):
		return "No controller would recreate it, so only spec.force has it evicted."
	}
	return ""
}

func (d *decider) evict(e *entry, pod *corev1.Pod) {
	if d.spec.DryRun && e.Tries == 0 {
		e.OnEviction = preflight.EvictedOutcome(pod)
	}
	if why := d.keeps(pod); why != "" {
		if !strings.HasPrefix(e.Message, why) {
			set(e, v1alpha1.OutcomeBlocked, e.Reason, strings.TrimSpace(why+" "+e.Message))
		}
		return
	}
	switch {
	case d.spec.DryRun && e.Reason == v1alpha1.ReasonDisruptionBudget:
		e.Outcome = v1alpha1.OutcomeBlocked
		return
	case d.spec.DryRun && d.spec.Deadline != nil && e.OnEviction == v1alpha1.OutcomeSuspended:
		e.Outcome = v1alpha1.OutcomeSuspended
		return
	case d.spec.DryRun:
		e.Outcome = preflight.EvictedOutcome(pod)
		return
	case e.Tries == 0 && d.outOfTime(pod):
		set(e, e.Outcome, v1alpha1.ReasonDeadlineExceeded, "No time was left to move it.")
	}
	d.active++
	request := Eviction{Pod: pod}
	if deadline := d.spec.Deadline; deadline != nil {
		if left := max(int64((deadline.Sub(d.Now) - stopMargin).Seconds()), 1); left < ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0) {
			request.GraceSeconds = &left
		}
	}
	d.Evictions = append(d.Evictions, request)
}

// Evicted enters the API server's answer to an eviction.
func (d *Decision) Evicted(pod *corev1.Pod, err error) {
	const refused = "Its eviction was refused: "
	e := &d.Status.Pods[slices.IndexFunc(d.Status.Pods, func(e entry) bool { return e.UID == pod.UID })]
	switch {
	case err == nil:
		if e.Outcome = preflight.EvictedOutcome(pod); strings.HasPrefix(e.Message, refused) {
			e.Message = ""
		}
	case apierrors.IsNotFound(err) || apierrors.IsConflict(err):
	default:
		message := refused + err.Error()
		if cause, has := apierrors.StatusCause(err, "DisruptionBudget"); has {
			message += " " + cause.Message
		}
		set(e, v1alpha1.OutcomeBlocked, e.Reason, message)
	}
}
