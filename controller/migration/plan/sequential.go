package plan

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

const (
	// maxRestores are made on each of the two nodes.
	maxRestores = 3
	// firstTryPatience holds until both nodes have had a try, if both can. Later ones outlast
	// the six minutes after which Kubernetes detaches a dead node's volumes.
	firstTryPatience, laterTryPatience = 2 * time.Minute, 8 * time.Minute
	// schedulerLag is how long the scheduler may go on counting the pods that were deleted.
	schedulerLag = 10 * time.Second
	// slowestDownloadRate is in bytes a second.
	slowestDownloadRate = 5 << 20
)

// sequential moves a pod that cannot exist beside its replacement. Its first attempt has a placeholder,
// and ends when the old pod may be deleted. Each later one is a try at creating the real replacement.
type sequential struct {
	*steps.Move
	attempts  steps.Attempts
	placer    steps.Placer
	outcome   steps.Outcome
	finishing finishing
	resuming  resuming
}

// takeCheckpoint is the last moment at which the old pod can simply be thawed.
func (s sequential) takeCheckpoint() {
	if !observed.Deleted(s.Source) && s.Disruption() != nil {
		s.attempts.GiveUp(s.Disruption())
	} else if s.reserved() {
		s.Status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: s.Status.Attempt, Node: s.Status.TargetNode}
		s.nextTry(nil)
	}
}

// takeSalvage reports whether the source has stored a pod that it had deleted for a commit
// which then failed. The move goes on as a sequential one that only the source can restore.
func (s sequential) takeSalvage() bool {
	report := s.Status.CurrentSource()
	if report.State != v1alpha1.SourceStored || !s.DeletedForCommit() {
		return false
	}
	s.Status.Sequential, s.Status.Reason, s.Ledger.Sequence.Why = true, "", "its commit failed after the old pod's deletion"
	s.Status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: s.Status.Attempt, Node: s.Status.SourceNode}
	s.ReservePlace()
	causes := slices.Concat(observed.SourceProblems(report), s.AgentProblems())
	if s.Ledger.Cause != nil {
		causes = append(causes, *s.Ledger.Cause)
	}
	s.nextTry(observed.MostTelling(causes))
	return true
}

// reserved reports whether the old pod may be deleted. Otherwise it sees to what is missing, or gives up.
func (s sequential) reserved() bool {
	if copied := &s.Ledger.Standby.Copied; *copied != nil && s.Ledger.Step != v1alpha1.StepReserving && !observed.Deleted(s.Source) && !s.Stores() && !s.Ledger.Standby.FailingOver {
		if now := replacement.Sum(s.Source); !equality.Semantic.DeepEqual(*copied, now) {
			*copied, s.Ledger.Sequence.Template = now, "" // The pod has changed during the copy.
		}
	}
	switch {
	case s.attempts.CancelledOrLate("the pod's place to be reserved"):
	case s.Ledger.Sequence.Template == "" && !s.Stores():
		s.placer.RecordTemplate()
	case s.Ledger.Step != v1alpha1.StepReserving && s.attempts.StoppedBy(s.lastLookAtVolumes()):
	default:
		return s.attempts.PlaceReserved()
	}
	return false
}

// lastLookAtVolumes finds what has changed during the copy, or since the placeholder was placed.
func (s sequential) lastLookAtVolumes() *v1alpha1.Problem {
	problem := s.Placement.Unattachable[s.Status.TargetNode]
	if problem != nil && s.Migration.Spec.TargetNode == "" {
		// The next attempt avoids that node.
		problem = v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", problem.Message)
	}
	return cmp.Or(s.Survey.Sharer, problem)
}

// nextTry follows the first attempt, or a try that can no longer resume the pod.
func (s sequential) nextTry(setback *v1alpha1.Problem) {
	status, sequence := s.Status, &s.Ledger.Sequence
	if setback != nil && (sequence.Setback == nil || setback.Reason == v1alpha1.ReasonTargetLost) {
		sequence.Setback = setback
	}
	sequence.PreviousPod, sequence.PreviousPodUID = status.TargetPod, status.TargetPodUID
	if sequence.KeepName {
		status.TargetPod = s.Migration.Spec.PodName
	}
	status.Attempt++
	status.TargetNode, status.TargetPodUID, status.TargetIPs, status.TargetOutOfService = s.nextNode(setback), "", nil, false
	status.HeldCopy, status.StoreAccess = "", nil
	s.Ledger.Cause, s.Ledger.UndoneFrom = nil, ""
	if status.TargetNode == "" && s.Live() && !status.FromStore() {
		status.Strategy, status.Reason, s.Ledger.Order = v1alpha1.StrategyHandoff, v1alpha1.ReasonCheckpointLost, v1alpha1.OrderRecreate
	}
	s.Enter(v1alpha1.PhaseReplacing)
	s.Step(v1alpha1.StepVacating)
	s.Sayf("Deleting the earlier pods.")
}

// nextNode counts a try, and returns its node. Without one the pod starts afresh wherever it can, unless the store has it.
func (s sequential) nextNode(setback *v1alpha1.Problem) string {
	sequence, source, last := &s.Ledger.Sequence, s.Status.SourceNode, s.Status.TargetNode
	targetTries := sequence.Tries - sequence.SourceTries
	if sequence.Tries++; s.Status.FromStore() {
		s.resuming.noteTry(setback)
		return ""
	} else if setback == nil {
		return last
	} else if !s.Live() {
		return ""
	}
	target := s.Status.Checkpoint.Node
	targetOpen := target != source && targetTries < maxRestores && !s.Cluster.OutOfService(target)
	sourceOpen := sequence.SourceTries < maxRestores && !s.Cluster.OutOfService(source)
	// A pod that goes back has not moved, so a fault that may have passed is no reason to.
	passing := setback.Reason.Info().Recourse == v1alpha1.RecourseRetry && s.Cluster.Target(target, source) == nil
	switch {
	case targetOpen && (passing || last == source || !sourceOpen):
		return target
	case sourceOpen:
		sequence.SourceTries++
		return source
	}
	return ""
}

// setback is why the try that is being undone failed.
func (s sequential) setback() *v1alpha1.Problem {
	if s.Status.TargetOutOfService {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s was declared out of service, and what the pod may have done there is lost", s.Status.TargetNode)
	}
	return observed.MostTelling(append([]v1alpha1.Problem{*s.Ledger.Cause}, s.AgentProblems()...))
}

// replacing cannot be cancelled: the pod exists nowhere else.
func (s sequential) replacing() {
	switch {
	case s.Ledger.Step == v1alpha1.StepVacating:
		s.vacating()
	case s.Status.TargetPodUID != "":
		s.placing()
	case s.Replacement == nil:
		s.createFromTemplate()
	default:
		s.Status.TargetPodUID = s.Replacement.UID
		s.placing()
	}
}

func (s sequential) vacating() {
	// A pod that gives way to a snapshot is not frozen.
	frozen := s.Live() && s.Migration.Spec.FromSnapshot == ""
	switch stuck := cmp.Or(s.Source, s.Previous); {
	case !observed.Deleted(s.Source) || !observed.Deleted(s.Previous):
		// Neither a stored pod nor its placeholder can run again, so the pause need not wait for their ends.
		if s.Action = action.Vacate; frozen && s.Ledger.Sequence.Tries == 1 && !s.Ledger.AwaitsOldPodsEnd() {
			s.Action = action.ForceVacate
		}
	case stuck == nil:
		s.Step("")
		s.createFromTemplate()
	case len(stuck.Finalizers) > 0 && s.Waited(steps.Patience):
		s.Sayf("Waiting for the finalizers %s to let go of pod %s.", strings.Join(stuck.Finalizers, ", "), stuck.Name)
	case s.Waited(steps.Patience) && (frozen || s.Source == nil):
		// Neither pod can ever run again, whatever its node does.
		s.Action = action.ForceVacate
	case s.Now.After(stuck.DeletionTimestamp.Add(steps.Patience)):
		s.Sayf("Waiting for the old pod %s to stop. %s", stuck.Name, ifOffForGood(stuck.Spec.NodeName))
	default:
		s.Sayf("Waiting for pod %s to end on %s.", stuck.Name, stuck.Spec.NodeName)
	}
}

var templateLost = v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The ControllerRevision with the pod's spec was deleted")

func (s sequential) createFromTemplate() {
	if s.Template == nil {
		s.outcome.Fail(*templateLost)
		return
	} else if s.Status.FromStore() {
		s.resuming.create()
		return
	}
	s.Action, s.Pod = action.CreateReplacement, replacement.FromTemplate(s.Template, s.Status.SourceNode, s.Status.TargetNode)
	s.Sayf("Creating the replacement %s.", s.Status.TargetPod)
}

// replacementRejected waits, since another node would be refused too, and to fail would lose the pod.
func (s sequential) replacementRejected(problem *v1alpha1.Problem) {
	// A suspension may have been deleted with its drain, long before.
	abandoned := s.Migration.DeletionTimestamp != nil && (!s.Status.FromStore() || s.Waited(steps.Patience))
	if abandoned || problem.Reason == v1alpha1.ReasonReplacementLost && s.Waited(steps.Patience) {
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The replacement could not be created: %s", problem.Message))
		return
	}
	s.Sayf("The old pod is gone, and its replacement is refused. Lift that, or delete this PodMigration to give the pod up: %s", problem.Message)
}

func (s sequential) placing() {
	pod := s.Replacement
	switch {
	case s.Status.TargetNode == "" && s.Status.FromStore():
		s.resuming.place()
	case s.Status.TargetNode == "" && pod != nil:
		// This is the last resort, so its owners get it wherever it is.
		s.Enter(v1alpha1.PhaseFinishing)
		s.Step(v1alpha1.StepAdopting)
	case s.tryFailed():
	case pod.Spec.NodeName == "":
		if refusal := observed.Unschedulable(pod); refusal != nil && s.Waited(schedulerLag) {
			s.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", s.Status.TargetNode, refusal.Message))
		} else {
			s.Sayf("Waiting for the scheduler to place the replacement %s.", pod.Name)
		}
	case !s.Live():
		s.finishing.begin()
	case s.Status.CurrentTarget().State != v1alpha1.TargetParked || s.AddressUnseen():
		s.Sayf("Waiting for %s.", s.Parked())
	default:
		s.Status.TargetIPs, s.Ledger.ParkedRestarts = observed.PodIPs(pod), replacement.Restarts(pod)
		s.Enter(v1alpha1.PhaseRestoring)
		s.Sayf("Waiting for the agent on %s to restore the pod.", s.Status.TargetNode)
	}
}

func (s sequential) restoring() {
	if s.Resumed() {
		s.finishing.begin()
	} else {
		s.tryFailed()
	}
}

// tryFailed gives up, and returns true, if this try will not bring the pod back.
func (s sequential) tryFailed() bool {
	allowed := laterTryPatience
	if access := s.Status.StoreAccess; access != nil {
		stored := cmp.Or(s.Snapshot, &v1alpha1.PodSnapshot{}).Status.Bytes
		allowed += time.Duration(max(access.MemoryBytes, stored)/slowestDownloadRate) * time.Second
	} else if tries, source := s.Ledger.Sequence.SourceTries, s.Status.SourceNode; !s.Cluster.OutOfService(source) && (tries == 0 || tries == 1 && s.Status.TargetNode == source) {
		allowed = firstTryPatience
	}
	switch {
	case s.attempts.AgentGaveUp() || s.attempts.StoppedBy(s.ReplacementProblem()):
	case s.Waited(allowed):
		s.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The pod had not resumed on %s after %s%s", s.Status.TargetNode, allowed, observed.Holdup(s.Replacement)))
	default:
		return false
	}
	return true
}
