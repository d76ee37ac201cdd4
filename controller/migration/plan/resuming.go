package plan

import (
	"cmp"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

const (
	// maxResumes may fail in a row, for a cause that may well last, before the pod waits to be asked again.
	maxResumes = 3
	// maxTriedNodes bounds the ledger.
	maxTriedNodes = 32
	// restingTick is how often a suspended pod is looked at that only a change to its object can wake.
	restingTick = 5 * time.Minute
)

// resuming brings a pod back from the snapshot store, by the later attempts of a sequential move. While the
// replacement has no node it is lent to the pod's owners, who then miss nothing. It is taken back before it is given
// one, so that neither a kubelet's rejection nor a restore that fails is a failure of theirs.
type resuming struct {
	*steps.Move
	attempts steps.Attempts
	outcome  steps.Outcome
}

// resumeDelay is the wait after a restore that failed, if another is to follow unasked.
func resumeDelay(record v1alpha1.Storing) (delay time.Duration, again bool) {
	if record.Setback == nil {
		return 0, false
	}
	reason := record.Setback.Reason
	return backOff(record.Failures), reason != v1alpha1.ReasonSnapshotInvalid && (isOfThePlace(reason) || record.Faults < maxResumes)
}

// isOfThePlace reports whether a restore has failed for what its node or the store was like at the time.
func isOfThePlace(reason v1alpha1.Reason) bool {
	return slices.Contains([]v1alpha1.Reason{v1alpha1.ReasonStoreFailed, v1alpha1.ReasonInsufficientSpace, v1alpha1.ReasonIncompatibleNode, v1alpha1.ReasonNodeNotCapable}, reason)
}

// begin is the Pending phase of spec.fromSnapshot. It reports whether the pod's place may be taken.
func (r resuming) begin() bool {
	switch {
	case r.Status.Snapshot == "":
		// Nothing frees a snapshot that a status names, so it is judged only after that.
		r.Status.Snapshot = r.Migration.Spec.FromSnapshot
	case r.attempts.CancelledOrLate("the controller's checks") || r.attempts.StoppedBy(r.objection()):
	case !r.Ledger.Storing.Verified:
		r.Action = action.VerifySnapshot
	default:
		r.Status.Sequential, r.Ledger.Sequence = true, v1alpha1.Sequence{Why: "it comes from a snapshot", KeepName: true}
		if r.NoteSource(); !r.attempts.PlaceReserved() {
			return false
		}
		r.Status.SourceNode, r.Status.SourcePodUID = r.Snapshot.Spec.Node, r.Snapshot.Spec.PodUID
		if r.Source != nil {
			r.Status.SourceNode, r.Status.SourcePodUID = r.Source.Spec.NodeName, r.Source.UID
		}
		r.Status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: r.Status.Attempt}
		return true
	}
	return false
}

func (r resuming) objection() *v1alpha1.Problem {
	snapshot, name := r.Snapshot, r.Migration.Spec.PodName
	switch {
	case snapshot == nil || snapshot.DeletionTimestamp != nil || !snapshot.Status.Ready || r.Template == nil:
		return v1alpha1.Problemf(v1alpha1.ReasonSnapshotInvalid, "Namespace %s has no PodSnapshot %s that is ready", r.Migration.Namespace, r.Status.Snapshot)
	case r.Survey.Rival != "":
		return v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "PodMigration %s has pod %s or the snapshot in hand", r.Survey.Rival, name)
	case snapshot.Spec.PodName != name && !r.succeedsStoredPod():
		return v1alpha1.Problemf(v1alpha1.ReasonSnapshotInvalid, "PodSnapshot %s is of pod %s, and %s has not taken that one's place", snapshot.Name, snapshot.Spec.PodName, name)
	case r.Twin != "":
		return v1alpha1.Problemf(v1alpha1.ReasonSnapshotInvalid, "PodSnapshot %s is of the program that pod %s runs, so %s would be a second copy", snapshot.Name, r.Twin, name)
	case snapshot.Spec.ControllerUID != "" && (r.Source == nil || preflight.Finished(r.Source)):
		return v1alpha1.Problemf(v1alpha1.ReasonPodNotFound, "Pod %s has gone or ended, so name the one that its controller has made in its place", name)
	case r.Survey.Rollout != "":
		return v1alpha1.Problemf(v1alpha1.ReasonRolloutPending, "The pod in PodSnapshot %s would be deleted at once for %s, unless that is rolled back or its updateStrategy is OnDelete", snapshot.Name, r.Survey.Rollout)
	case r.Source != nil && r.Disruption() != nil:
		return r.Disruption()
	}
	// The pod that is there now is not given up for one that could go nowhere.
	return cmp.Or(steps.VolumeAhead(r.Status.Policy.Govern(r.Template), r.Migration.Annotations), r.Cluster.Census(r.storedNeeds()).Shortage())
}

// succeedsStoredPod reports whether the named pod is one that its controller does not tell from the stored one.
func (r resuming) succeedsStoredPod() bool {
	if r.Source == nil {
		return false
	}
	owner, kind := preflight.Controller(r.Source.OwnerReferences)
	return owner.UID == r.Snapshot.Spec.ControllerUID && (kind == preflight.KindReplicaSet || kind == preflight.KindJob) &&
		r.Source.Annotations[batchv1.JobCompletionIndexAnnotation] == r.Template.Annotations[batchv1.JobCompletionIndexAnnotation]
}

func (r resuming) storedNeeds() preflight.Needs {
	return preflight.NeedsOfStored(r.Snapshot.Spec.Needs, replacement.StoredOrigin(r.Template))
}

// noteTry follows the first attempt, or a restore that can no longer resume the pod.
func (r resuming) noteTry(setback *v1alpha1.Problem) {
	record := &r.Ledger.Storing
	if record.Setback = setback; setback == nil {
		return
	}
	if record.Failures++; !isOfThePlace(setback.Reason) {
		record.Faults++
	}
	r.Ledger.ByDigest = r.Ledger.ByDigest || setback.Reason == v1alpha1.ReasonImageMismatch || setback.Reason == v1alpha1.ReasonImageUnavailable
}

// noteNode may be repeated.
func (r resuming) noteNode(node string) {
	tried := slices.DeleteFunc(r.Ledger.Storing.TriedNodes, func(other string) bool { return other == node })
	r.Ledger.Storing.TriedNodes = append(tried[max(0, len(tried)+1-maxTriedNodes):], node)
}

// shunned returns the nodes that have failed lately, but if all that are fit have, not the one that did so first.
func (r resuming) shunned(census preflight.Census) []string {
	tried := slices.DeleteFunc(slices.Clone(r.Ledger.Storing.TriedNodes), func(node string) bool { return !slices.Contains(census.Fit, node) })
	if len(tried) > 0 && len(tried) == len(census.Fit) {
		tried = tried[1:]
	}
	return slices.Concat(census.Unfit, tried)
}

// create needs the template, and so the snapshot.
func (r resuming) create() {
	if !r.Snapshot.Status.Ready {
		r.Action = action.KeepSnapshot
		return
	}
	// A node that is merely full or down now may be fit by the time that the pod resumes.
	census := r.Cluster.Census(r.storedNeeds())
	var unfit []string
	for i, node := range census.Unfit {
		if census.Problems[i].Reason == v1alpha1.ReasonIncompatibleNode && r.Cluster.Agents[node].Status.Protocol == v1alpha1.OwnProtocol() {
			unfit = append(unfit, node)
		}
	}
	gated := r.Ledger.Storing.Failures > 0 || r.Migration.Spec.Store == v1alpha1.StoreSuspend
	r.Action, r.Pod = action.CreateReplacement, replacement.FromStored(r.Template, r.Migration, gated, unfit)
	replacement.PreferOthers(r.Pod, r.shunned(census))
	r.Sayf("Creating the replacement %s.", r.Status.TargetPod)
}

// place is the part of Replacing in which no node has been given the snapshot.
func (r resuming) place() {
	if r.attempts.StoppedBy(r.ReplacementProblem()) {
		return
	}
	switch node := r.Replacement.Spec.NodeName; {
	case !r.Holds(r.Replacement):
		// Another scheduler may not tell of a binding that was refused.
		r.Ledger.Storing.HoldsBinding = !preflight.Bare(r.Replacement) && r.Replacement.Spec.SchedulerName == corev1.DefaultSchedulerName
		r.Enter(v1alpha1.PhaseSuspended)
		r.ReleaseReservation()
		r.sayWhy()
	case node == "" && (replacement.Gated(r.Replacement) || observed.Unschedulable(r.Replacement) != nil || r.Waited(steps.Patience)):
		r.Action = action.Lend
	case node == "":
		r.Sayf("Waiting for the scheduler to place the pod.")
	case r.Template == nil:
		r.attempts.GiveUp(templateLost)
	default:
		problem := r.Cluster.Compatible(node, r.storedNeeds())
		if problem != nil && problem.Reason == v1alpha1.ReasonNodeNotCapable && !r.Waited(agentStartup) {
			r.Sayf("Waiting for the agent on the new node %s to pass its self-test.", node)
		} else if r.noteNode(node); !r.attempts.StoppedBy(problem) {
			r.Action = action.GrantSnapshot
		}
	}
}

func (r resuming) suspended() {
	pod := r.Replacement
	delay, again := resumeDelay(r.Ledger.Storing)
	switch {
	case pod == nil || observed.Deleted(pod) && pod.Spec.NodeName == "":
		r.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s was deleted while it was suspended. PodSnapshot %s keeps its state", r.Status.TargetPod, r.Status.Snapshot))
	case pod.Spec.NodeName != "" || observed.BindingHeld(pod) || r.Ledger.Step == v1alpha1.StepReserving:
		r.reclaim()
	// To cancel a suspension is to let the pod run on.
	case replacement.Gated(pod) && (again && r.Waited(delay) || r.Cancelled() && r.Ledger.Storing.Setback == nil):
		r.Action = action.Ungate
	default:
		r.sayWhy()
	}
}

// reclaim does without the reservation if it must: a spare that the owner starts is the lesser evil.
func (r resuming) reclaim() {
	switch r.Sayf("The scheduler has found a node. Resuming the pod."); {
	case r.Holds(r.Replacement):
		r.Enter(v1alpha1.PhaseReplacing)
	case r.Ledger.Step != v1alpha1.StepReserving:
		r.Step(v1alpha1.StepReserving)
		r.ReservePlace()
	case !r.Unreserved || r.Waited(steps.ReservationPatience):
		r.Action = action.Reclaim
	}
}

func (r resuming) sayWhy() {
	parts := []string{"The pod's state is in PodSnapshot " + r.Status.Snapshot}
	setback, gated := r.Ledger.Storing.Setback, replacement.Gated(r.Replacement)
	if r.Status.Reason = ""; setback != nil && gated {
		r.Status.Reason, parts = setback.Reason, append(parts, "It could not be resumed: "+setback.Explain())
	}
	switch _, again := resumeDelay(r.Ledger.Storing); {
	case gated && again:
		parts = append(parts, "It will be tried again")
	case gated:
		parts = append(parts, "To resume it, run: kubectl drover resume -n "+r.Migration.Namespace+" "+r.Status.TargetPod)
	case observed.Unschedulable(r.Replacement) != nil:
		parts = append(parts, "It resumes when a node can take it: "+observed.Unschedulable(r.Replacement).Message)
	default:
		parts = append(parts, "It resumes when the scheduler has placed it")
	}
	for i := range parts {
		parts[i] = strings.TrimRight(parts[i], ". ")
	}
	r.Sayf("%s.", strings.Join(parts, ". "))
}
