package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

const (
	// standbyTick is how often a standby that nothing needs looks at the nodes and the policies.
	standbyTick = 5 * time.Second
	// policyLag is how long the nodes are given to apply network policies to a standby that has got its labels.
	policyLag = 2 * time.Second
	// reservationLag is how long the API server is given to enforce a reservation that nothing confirms.
	reservationLag = time.Second
	// longestHoldUp is how long a node in doubt keeps the pod's owner from adding pods, unless the pod tolerates less.
	longestHoldUp = 5 * time.Minute
)

// standby is a move that stops before its pause, with its replacement parked and fed. It goes on when another
// migration calls for it, or from its checkpoint when the pod's node is lost.
type standby struct {
	*steps.Move
	attempts   steps.Attempts
	placer     steps.Placer
	parking    parking
	sequential sequential
	deadline   steps.Deadline
}

// keepUp comes before any phase's decision. It returns true if it has made that: a shelter must end, or a standby is unwanted before it is ready.
func (s standby) keepUp() bool {
	if failover := s.Status.CurrentTarget().Failover; failover != nil {
		s.Status.Failover = failover
	}
	if s.Ledger.Standby.Call != nil && !s.Cancelled() && !s.Ledger.Standby.FailingOver {
		s.Status.Deadline = s.Caller.Status.Deadline
	}
	if s.Ledger.Standby.InDoubtSince != nil && s.doubtOver() {
		s.Action = action.Unshelter
		return true
	}
	early := slices.Contains([]v1alpha1.Phase{v1alpha1.PhasePreflight, v1alpha1.PhaseScheduling, v1alpha1.PhaseParking}, s.Status.Phase)
	return early && s.Migration.StandsBy() && !observed.Deleted(s.Source) && s.attempts.StoppedBy(s.unwanted())
}

// doubtOver reports whether the pod's node is back before a failover.
func (s standby) doubtOver() bool {
	node, phase := s.Status.SourceNode, s.Status.Phase
	return (phase == v1alpha1.PhaseStandby || phase == v1alpha1.PhaseCopying) && !s.Ledger.Standby.FailingOver && s.Cluster.Ready(node) && !s.Cluster.OutOfService(node)
}

func (s standby) unwanted() *v1alpha1.Problem {
	switch copied := s.Ledger.Standby.Copied; {
	case s.Caller != nil && !s.Caller.Status.Delegates():
		return observed.Dismissalf("The standby made way for PodMigration %s", s.Caller.Name)
	case copied != nil && copied.Essence != replacement.Sum(s.Source).Essence:
		return observed.Dismissalf("Pod %s has changed in a way that its standby cannot follow", s.Source.Name)
	case s.Cluster.Leaving(s.Status.TargetNode) != "":
		return observed.Dismissalf("The standby's node %s %s", s.Status.TargetNode, s.Cluster.Leaving(s.Status.TargetNode))
	}
	return s.Unasked()
}

func (s standby) watch() {
	record := &s.Ledger.Standby
	if record.Call != nil && s.Ledger.Step == "" && !record.FailingOver && s.Cancelled() {
		record.Call, s.Status.Deadline = nil, nil // Nothing has been done for it yet.
	}
	if s.rescues() || s.attempts.SourceStopped() || s.attempts.SourceRestarted() || !s.stands() {
		return
	}
	if s.Ledger.Step != "" {
		if !s.attempts.CancelledOrLate("the standby to be readied") {
			s.enlist()
		}
		return
	}
	s.Ledger.SourceUnready, s.Status.Reservation = false, nil
	s.NoteSource()
	switch unwanted := cmp.Or(record.Dismissal, s.unwanted()); {
	case s.Migration.Cancelled():
		s.attempts.GiveUp(steps.Cancellation())
	case unwanted != nil && s.holdsCheckpoint():
		record.Dismissal = unwanted
		s.Sayf("%s. Waiting for the agent on %s to give the standby up.", unwanted.Message, s.Status.SourceNode)
	case s.attempts.StoppedBy(unwanted):
	case !equality.Semantic.DeepEqual(record.Copied, replacement.Sum(s.Source)):
		s.Action = action.CatchUp
	case s.Status.Sequential && s.Ledger.Sequence.Template == "":
		s.placer.RecordTemplate()
	case record.Call != nil:
		s.enlist()
	case observed.Calls(s.Caller, s.Migration):
		// The caller is read once more before anything is done for it, so that it can withdraw in between.
		record.Call = &v1alpha1.StandbyCall{Name: s.Caller.Name, UID: s.Caller.UID, Terms: s.Caller.Terms()}
		s.Status.Deadline, s.Ledger.Sequence.Template = s.Caller.Status.Deadline, "" // This time it comes with its endpoints.
		s.Sayf("Readying the standby %s on %s.", s.Status.TargetPod, s.Status.TargetNode)
	default:
		s.sayFreshness()
	}
}

// stands reports whether the standby can still take over, and otherwise gives up.
func (s standby) stands() bool {
	return s.placer.Stands() && !s.attempts.AgentGaveUp() && (s.Cluster.Ready(s.Status.TargetNode) ||
		!s.attempts.StoppedBy(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The standby's node %s is not ready", s.Status.TargetNode)))
}

func (s standby) sayFreshness() {
	name := fmt.Sprintf("The standby %s on %s", s.Status.TargetPod, s.Status.TargetNode)
	switch report := s.Status.CurrentSource().Standby; {
	case report.Setback != nil:
		s.Sayf("%s has missed a checkpoint. %s", name, report.Setback.Explain())
	case report.CheckpointAt != nil:
		s.Sayf("%s holds a checkpoint, which is renewed every %s.", name, s.Migration.Spec.Standby)
	case report.FedAt != nil:
		s.Sayf("%s is warm.", name)
	}
}

// enlist takes a standby that is needed to where any move begins its copy.
func (s standby) enlist() {
	switch {
	case s.Status.Sequential:
		s.parking.beginCopy()
	case s.Ledger.Step == "":
		s.Action = action.Enlist
	case s.Ledger.Step != v1alpha1.StepEnlisted || s.Waited(policyLag):
		s.parking.beginCopy()
	}
}

func (s standby) holdsCheckpoint() bool {
	source := s.Status.CurrentSource()
	return source.State == v1alpha1.SourceCopying && source.Standby.CheckpointAt != nil
}

// rescues makes the decision, and returns true, while there is a checkpoint and the pod's node is in doubt. Only
// the word that the node is out of service lets that resume, and no deadline gives it up meanwhile.
func (s standby) rescues() bool {
	node, record := s.Status.SourceNode, &s.Ledger.Standby
	if !s.holdsCheckpoint() || !record.FailingOver && s.Cluster.Ready(node) && !s.Cluster.OutOfService(node) {
		return false
	}
	switch {
	case !s.placer.Stands() || s.attempts.AgentGaveUp():
	case s.Migration.Cancelled() && s.Status.HeldCopy == "":
		s.attempts.GiveUp(steps.Cancellation())
	case !record.FailingOver && s.Source != nil && preflight.Bare(s.Source) && s.DeletedByOwner() && s.attempts.SourceStopped():
	case !s.sheltered():
	case record.FailingOver || s.SourceGone():
		s.failOver()
	// Its owner or a user has removed the pod, or it tolerated too little to be kept.
	case !s.Cluster.OutOfService(node) && (s.Source == nil || !s.Ledger.Sequence.KeepName) && s.attempts.SourceStopped():
	default:
		s.bide()
		s.Sayf("The pod's node is in doubt, and the standby %s on %s keeps its checkpoint until PodMigration %s is cancelled. %s",
			s.Status.TargetPod, s.Status.TargetNode, s.Migration.Name, ifOffForGood(node))
	}
	return true
}

// bide keeps the pod's place. If the doubt lasts, the pod itself does that, so that its owner can add others again.
func (s standby) bide() {
	if s.Ledger.Shelter == v1alpha1.ShelterLoose {
		return
	}
	s.keepPlace()
	record, holdUp := &s.Ledger.Standby, longestHoldUp
	for _, taint := range v1alpha1.DoubtTaints {
		if seconds, limited := record.Tolerated[taint]; limited && seconds < int64(holdUp.Seconds()) {
			holdUp = time.Duration(seconds) * time.Second
		}
	}
	if s.Ledger.Shelter == v1alpha1.ShelterDone && !s.Ledger.Sequence.KeepName && s.podStays() && s.Now.Sub(record.InDoubtSince.Time) >= holdUp {
		s.Ledger.Shelter, s.Action = v1alpha1.ShelterBegun, action.Loosen
	}
}

func (s standby) podStays() bool {
	return !observed.Deleted(s.Source) && !s.Cluster.OutOfService(s.Status.SourceNode)
}

// sheltered reports whether the pod may go on as it is, or be removed without harm, and otherwise sees to that.
func (s standby) sheltered() bool {
	record := &s.Ledger.Standby
	if s.Ledger.Shelter == v1alpha1.ShelterLoose && !s.podStays() {
		s.Ledger.Shelter, record.InDoubtSince = v1alpha1.ShelterBegun, new(metav1.NewMicroTime(s.Now))
	}
	if s.Ledger.Shelter != "" && s.Ledger.Shelter != v1alpha1.ShelterBegun || s.Source == nil {
		return true
	} else if record.InDoubtSince == nil {
		record.InDoubtSince, record.Tolerated = new(metav1.NewMicroTime(s.Now)), replacement.TolerationLimits(s.Source)
	}
	s.keepPlace()
	if s.Sayf("Node %s is not ready. Keeping the pod's place.", s.Status.SourceNode); s.Now.Sub(record.InDoubtSince.Time) >= reservationLag {
		s.Ledger.Shelter, s.Action = v1alpha1.ShelterBegun, action.Shelter
	}
	return false
}

// keepPlace lets no pod start afresh when Kubernetes removes the one on the lost node.
func (s standby) keepPlace() {
	if s.Ledger.Sequence.KeepName {
		s.ReservePlace()
	} else if r := s.Status.Reservation; r == nil || r.Until != nil && r.Until.Sub(s.Now) < steps.Patience {
		s.ReserveOwner(s.Now.Add(2 * steps.Patience))
	}
}

func (s standby) failOver() {
	if record := &s.Ledger.Standby; !record.FailingOver {
		record.FailingOver, record.Dismissal = true, nil
		s.deadline.Restart()
	}
	s.keepPlace()
	s.Sayf("Node %s is out of service. Waiting for the standby %s on %s to go on from its checkpoint.", s.Status.SourceNode, s.Status.TargetPod, s.Status.TargetNode)
	switch {
	case s.Status.Phase == v1alpha1.PhaseStandby:
		s.enlist()
	case s.Status.CurrentTarget().State != v1alpha1.TargetStored:
		s.Status.HeldCopy = v1alpha1.HeldCopyResume
	case s.Source == nil && s.Ledger.Sequence.Template == "":
		s.attempts.GiveUp(templateLost)
	default:
		s.sequential.takeCheckpoint()
	}
}
