package plan

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

const (
	// maxRestores are made on each of the two nodes.
	maxRestores = 3
	// firstTryPatience holds until both nodes have had a try. Later ones outlast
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
	*move
	attempts  attempts
	placer    placer
	outcome   outcome
	finishing finishing
	resuming  resuming
}

// takeCheckpoint is the last moment at which the old pod can simply be thawed.
func (s sequential) takeCheckpoint() {
	if !deleted(s.Source) && s.disruption() != nil {
		s.attempts.giveUp(s.disruption())
	} else if s.reserved() {
		s.status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: s.status.Attempt, Node: s.status.TargetNode}
		s.nextTry(nil)
	}
}

// takeSalvage reports whether the source has stored a pod that it had deleted for a commit
// which then failed. The move goes on as a sequential one that only the source can restore.
func (s sequential) takeSalvage() bool {
	report := s.status.CurrentSource()
	if report.State != v1alpha1.SourceStored || !s.deletedForCommit() {
		return false
	}
	s.status.Sequential, s.status.Reason, s.ledger.Sequence.Why = true, "", "its commit failed after the old pod's deletion"
	s.status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: s.status.Attempt, Node: s.status.SourceNode}
	s.reservePlace()
	causes := slices.Concat(sourceProblems(report), s.agentProblems())
	if s.ledger.Cause != nil {
		causes = append(causes, *s.ledger.Cause)
	}
	s.nextTry(mostTelling(causes))
	return true
}

// reserved reports whether the old pod may be deleted. Otherwise it sees to what is missing, or gives up.
func (s sequential) reserved() bool {
	switch {
	case s.attempts.cancelledOrLate("the pod's place to be reserved"):
	case s.ledger.Sequence.Template == "" && !s.stores():
		s.placer.recordTemplate()
	case s.ledger.Step != v1alpha1.StepReserving && s.attempts.stoppedBy(s.lastLookAtVolumes()):
	default:
		return s.attempts.placeReserved()
	}
	return false
}

// lastLookAtVolumes finds what has changed during the copy, or since the placeholder was placed.
func (s sequential) lastLookAtVolumes() *v1alpha1.Problem {
	problem := s.Placement.Unattachable[s.status.TargetNode]
	if problem != nil && s.Migration.Spec.TargetNode == "" {
		// The next attempt avoids that node.
		problem = v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", problem.Message)
	}
	return cmp.Or(s.Survey.Sharer, problem)
}

// nextTry follows the first attempt, or a try that can no longer resume the pod.
func (s sequential) nextTry(setback *v1alpha1.Problem) {
	status, sequence := s.status, &s.ledger.Sequence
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
	s.ledger.Cause, s.ledger.UndoneFrom = nil, ""
	if status.TargetNode == "" && s.live() && !status.FromStore() {
		status.Strategy, status.Reason, s.ledger.Order = v1alpha1.StrategyHandoff, v1alpha1.ReasonCheckpointLost, v1alpha1.OrderRecreate
	}
	s.enter(v1alpha1.PhaseReplacing)
	s.step(v1alpha1.StepVacating)
	s.sayf("Deleting the earlier pods.")
}

// nextNode counts a try, and returns its node. Without one the pod starts afresh wherever it can, unless the store has it.
func (s sequential) nextNode(setback *v1alpha1.Problem) string {
	sequence, source, last := &s.ledger.Sequence, s.status.SourceNode, s.status.TargetNode
	targetTries := sequence.Tries - sequence.SourceTries
	if sequence.Tries++; s.status.FromStore() {
		s.resuming.noteTry(setback)
		return ""
	} else if setback == nil {
		return last
	} else if !s.live() {
		return ""
	}
	target := s.status.Checkpoint.Node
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
	if s.status.TargetOutOfService {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s was declared out of service, and what the pod may have done there is lost", s.status.TargetNode)
	}
	return mostTelling(append([]v1alpha1.Problem{*s.ledger.Cause}, s.agentProblems()...))
}

// replacing cannot be cancelled: the pod exists nowhere else.
func (s sequential) replacing() {
	switch {
	case s.ledger.Step == v1alpha1.StepVacating:
		s.vacating()
	case s.status.TargetPodUID != "":
		s.placing()
	case s.Replacement == nil:
		s.createFromTemplate()
	default:
		s.status.TargetPodUID = s.Replacement.UID
		s.placing()
	}
}

func (s sequential) vacating() {
	// A pod that gives way to a snapshot is not frozen.
	frozen := s.live() && s.Migration.Spec.FromSnapshot == ""
	switch stuck := cmp.Or(s.Source, s.Previous); {
	case !deleted(s.Source) || !deleted(s.Previous):
		// Neither a stored pod nor its placeholder can run again, so the pause need not wait for their ends.
		if s.action = Vacate; frozen && s.ledger.Sequence.Tries == 1 && s.ledger.OnlyNameInTheWay() {
			s.action = ForceVacate
		}
	case stuck == nil:
		s.step("")
		s.createFromTemplate()
	case len(stuck.Finalizers) > 0 && s.waited(patience):
		s.sayf("Waiting for the finalizers %s to let go of pod %s.", strings.Join(stuck.Finalizers, ", "), stuck.Name)
	case s.waited(patience) && (frozen || s.Source == nil):
		// Neither pod can ever run again, whatever its node does.
		s.action = ForceVacate
	case s.Now.After(stuck.DeletionTimestamp.Add(patience)):
		s.sayf("Waiting for the old pod %s to stop. %s", stuck.Name, ifOffForGood(stuck.Spec.NodeName))
	default:
		s.sayf("Waiting for pod %s to end on %s.", stuck.Name, stuck.Spec.NodeName)
	}
}

var templateLost = v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The ControllerRevision with the pod's spec was deleted")

func (s sequential) createFromTemplate() {
	if s.Template == nil {
		s.outcome.fail(*templateLost)
		return
	} else if s.status.FromStore() {
		s.resuming.create()
		return
	}
	s.action, s.pod = CreateReplacement, replacement.FromTemplate(s.Template, s.status.SourceNode, s.status.TargetNode)
	s.sayf("Creating the replacement %s.", s.status.TargetPod)
}

// replacementRejected waits, since another node would be refused too, and to fail would lose the pod.
func (s sequential) replacementRejected(problem *v1alpha1.Problem) {
	// A suspension may have been deleted with its drain, long before.
	abandoned := s.Migration.DeletionTimestamp != nil && (!s.status.FromStore() || s.waited(patience))
	if abandoned || problem.Reason == v1alpha1.ReasonReplacementLost && s.waited(patience) {
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The replacement could not be created: %s", problem.Message))
		return
	}
	s.sayf("The old pod is gone, and its replacement is refused. Lift that, or delete this PodMigration to give the pod up: %s", problem.Message)
}

func (s sequential) placing() {
	pod := s.Replacement
	switch {
	case s.status.TargetNode == "" && s.status.FromStore():
		s.resuming.place()
	case s.status.TargetNode == "" && pod != nil:
		// This is the last resort, so its owners get it wherever it is.
		s.enter(v1alpha1.PhaseFinishing)
		s.step(v1alpha1.StepAdopting)
	case s.tryFailed():
	case pod.Spec.NodeName == "":
		if refusal := unschedulable(pod); refusal != nil && s.waited(schedulerLag) {
			s.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", s.status.TargetNode, refusal.Message))
		} else {
			s.sayf("Waiting for the scheduler to place the replacement %s.", pod.Name)
		}
	case !s.live():
		s.finishing.begin()
	case s.status.CurrentTarget().State != v1alpha1.TargetParked || s.addressUnseen():
		s.sayf("Waiting for %s.", s.parked())
	default:
		s.status.TargetIPs, s.ledger.ParkedRestarts = podIPs(pod), replacement.Restarts(pod)
		s.enter(v1alpha1.PhaseRestoring)
		s.sayf("Waiting for the agent on %s to restore the pod.", s.status.TargetNode)
	}
}

func (s sequential) restoring() {
	if s.resumed() {
		s.finishing.begin()
	} else {
		s.tryFailed()
	}
}

// tryFailed gives up, and returns true, if this try will not bring the pod back.
func (s sequential) tryFailed() bool {
	allowed := laterTryPatience
	if access := s.status.StoreAccess; access != nil {
		allowed += time.Duration(access.MemoryBytes/slowestDownloadRate) * time.Second
	} else if tries := s.ledger.Sequence.SourceTries; tries == 0 || tries == 1 && s.status.TargetNode == s.status.SourceNode {
		allowed = firstTryPatience
	}
	switch {
	case s.attempts.agentGaveUp() || s.attempts.stoppedBy(s.replacementProblem()):
	case s.waited(allowed):
		s.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The pod had not resumed on %s after %s%s", s.status.TargetNode, allowed, holdup(s.Replacement)))
	default:
		return false
	}
	return true
}

// LooksAtVolumes reports whether the next decision may be a sequential move's last before
// the old pod's deletion, and so needs World.Placement and the survey of the volumes.
func LooksAtVolumes(status *v1alpha1.PodMigrationStatus) bool {
	return status.Sequential && status.Snapshot == "" && status.Ledger.Step != v1alpha1.StepReserving &&
		(status.Phase == v1alpha1.PhaseHandingOff || status.Phase == v1alpha1.PhaseCopying && status.CurrentSource().State == v1alpha1.SourceStored)
}
