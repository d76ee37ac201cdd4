package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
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
)

// standby is a move that stops before its pause, with its replacement parked and fed. It goes on when another
// migration calls for it, or from its checkpoint when the pod's node is lost.
type standby struct {
	*move
	attempts   attempts
	placer     placer
	parking    parking
	sequential sequential
	deadline   deadline
}

// unasked returns why the pod is to have no such standby, if that is so.
func (f *facts) unasked() *v1alpha1.Problem {
	mode, err := v1alpha1.StandbyOf(f.Policy.Govern(f.Source))
	if err != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationStandby, err)
	} else if mode != f.Migration.Spec.Standby || f.Migration.Name != v1alpha1.StandbyName(f.Source) || !equality.Semantic.DeepEqual(f.Policy, f.status.Policy) {
		return dismissalf("Pod %s or its policy no longer asks for this standby", f.Source.Name)
	}
	return nil
}

func dismissalf(format string, args ...any) *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonStandbyDismissed, format, args...)
}

// keepUp comes before any phase's decision. It returns true if it has made that: a shelter must end, or a standby is unwanted before it is ready.
func (s standby) keepUp() bool {
	if failover := s.status.CurrentTarget().Failover; failover != nil {
		s.status.Failover = failover
	}
	if s.ledger.Standby.Call != nil && !s.cancelled() && !s.ledger.Standby.FailingOver {
		s.status.Deadline = s.Caller.Status.Deadline
	}
	if s.ledger.Standby.InDoubtSince != nil && s.doubtOver() {
		s.action = Unshelter
		return true
	}
	early := slices.Contains([]v1alpha1.Phase{v1alpha1.PhasePreflight, v1alpha1.PhaseScheduling, v1alpha1.PhaseParking}, s.status.Phase)
	return early && s.Migration.StandsBy() && !deleted(s.Source) && s.attempts.stoppedBy(s.unwanted())
}

// doubtOver reports whether the pod's node is back, or no failover can follow any more.
func (s standby) doubtOver() bool {
	switch node := s.status.SourceNode; s.status.Phase {
	case v1alpha1.PhaseStandby, v1alpha1.PhaseCopying:
		return !s.ledger.Standby.FailingOver && s.Cluster.Ready(node) && !s.Cluster.OutOfService(node)
	case v1alpha1.PhaseUndoing:
		return s.ledger.Step == v1alpha1.StepCleaning && s.ledger.Sequence.Tries == 0
	}
	return false
}

func (s standby) unwanted() *v1alpha1.Problem {
	switch copied := s.ledger.Standby.Copied; {
	case s.Caller != nil && !s.Caller.Status.Delegates():
		return dismissalf("The standby made way for PodMigration %s", s.Caller.Name)
	case copied != nil && copied.Essence != replacement.Sum(s.Source).Essence:
		return dismissalf("Pod %s has changed in a way that its standby cannot follow", s.Source.Name)
	case s.Cluster.Leaving(s.status.TargetNode) != "":
		return dismissalf("The standby's node %s %s", s.status.TargetNode, s.Cluster.Leaving(s.status.TargetNode))
	}
	return s.unasked()
}

func (s standby) watch() {
	record := &s.ledger.Standby
	if record.Call != nil && s.ledger.Step == "" && !record.FailingOver && s.cancelled() {
		record.Call, s.status.Deadline = nil, nil // Nothing has been done for it yet.
	}
	if s.rescues() || s.attempts.sourceStopped() || s.attempts.sourceRestarted() || !s.stands() {
		return
	}
	if s.ledger.Step != "" {
		if !s.attempts.cancelledOrLate("the standby to be readied") {
			s.enlist()
		}
		return
	}
	s.ledger.SourceUnready, s.status.Reservation = false, nil
	s.noteSource()
	switch unwanted := cmp.Or(record.Dismissal, s.unwanted()); {
	case s.Migration.Cancelled():
		s.attempts.giveUp(cancellation())
	case unwanted != nil && s.holdsCheckpoint():
		record.Dismissal = unwanted
		s.sayf("%s. Waiting for the agent on %s to give the standby up.", unwanted.Message, s.status.SourceNode)
	case s.attempts.stoppedBy(unwanted):
	case !equality.Semantic.DeepEqual(record.Copied, replacement.Sum(s.Source)):
		s.action = CatchUp
	case s.status.Sequential && s.ledger.Sequence.Template == "":
		s.placer.recordTemplate()
	case record.Call != nil:
		s.enlist()
	case calls(s.Caller, s.Migration):
		// The caller is read once more before anything is done for it, so that it can withdraw in between.
		record.Call = &v1alpha1.StandbyCall{Name: s.Caller.Name, UID: s.Caller.UID, Terms: s.Caller.Terms()}
		s.status.Deadline, s.ledger.Sequence.Template = s.Caller.Status.Deadline, "" // This time it comes with its endpoints.
		s.sayf("Readying the standby %s on %s.", s.status.TargetPod, s.status.TargetNode)
	default:
		s.sayFreshness()
	}
}

// stands reports whether the standby can still take over, and otherwise gives up.
func (s standby) stands() bool {
	return s.placer.stands() && !s.attempts.agentGaveUp() && (s.Cluster.Ready(s.status.TargetNode) ||
		!s.attempts.stoppedBy(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The standby's node %s is not ready", s.status.TargetNode)))
}

func (s standby) sayFreshness() {
	name := fmt.Sprintf("The standby %s on %s", s.status.TargetPod, s.status.TargetNode)
	switch report := s.status.CurrentSource().Standby; {
	case report.Setback != nil:
		s.sayf("%s has missed a checkpoint. %s", name, report.Setback.Explain())
	case report.CheckpointAt != nil:
		s.sayf("%s holds a checkpoint, which is renewed every %s.", name, s.Migration.Spec.Standby)
	case report.FedAt != nil:
		s.sayf("%s is warm.", name)
	}
}

// enlist takes a standby that is needed to where any move begins its copy.
func (s standby) enlist() {
	switch {
	case s.status.Sequential:
		s.parking.beginCopy()
	case s.ledger.Step == "":
		s.action = Enlist
	case s.ledger.Step != v1alpha1.StepEnlisted || s.waited(policyLag):
		s.parking.beginCopy()
	}
}

func (s standby) holdsCheckpoint() bool {
	source := s.status.CurrentSource()
	return source.State == v1alpha1.SourceCopying && source.Standby.CheckpointAt != nil
}

// rescues makes the decision, and returns true, while there is a checkpoint and the pod's node is in doubt. Only
// the word that the node is out of service lets that resume, and no deadline gives it up meanwhile.
func (s standby) rescues() bool {
	node, record := s.status.SourceNode, &s.ledger.Standby
	if !s.holdsCheckpoint() || !record.FailingOver && s.Cluster.Ready(node) && !s.Cluster.OutOfService(node) {
		return false
	}
	switch {
	case !s.placer.stands() || s.attempts.agentGaveUp():
	case s.Migration.Cancelled() && s.status.HeldCopy == "":
		s.attempts.giveUp(cancellation())
	case !record.FailingOver && s.Source != nil && preflight.Bare(s.Source) && s.deletedByOwner() && s.attempts.sourceStopped():
	case !s.sheltered():
	case record.FailingOver || s.sourceGone():
		s.failOver()
	// Its owner has waited as long as the pod tolerates a lost node, and may start afresh.
	case !s.Cluster.OutOfService(node) && (s.Source == nil || !s.ledger.Sequence.KeepName) && s.attempts.sourceStopped():
	default:
		s.keepPlace()
		s.sayf("The pod's node is in doubt, and the standby %s on %s keeps its checkpoint until PodMigration %s is cancelled. %s",
			s.status.TargetPod, s.status.TargetNode, s.Migration.Name, ifOffForGood(node))
	}
	return true
}

// sheltered reports whether Kubernetes may remove the pod without harm, and otherwise sees to that.
func (s standby) sheltered() bool {
	record := &s.ledger.Standby
	if record.Sheltered || s.Source == nil {
		return true
	}
	s.keepPlace()
	record.InDoubtSince = cmp.Or(record.InDoubtSince, new(metav1.NewMicroTime(s.Now)))
	if s.sayf("Node %s is not ready. Keeping the pod's place.", s.status.SourceNode); s.Now.Sub(record.InDoubtSince.Time) >= reservationLag {
		s.action = Shelter
	}
	return false
}

// keepPlace lets no pod start afresh when Kubernetes removes the one on the lost node.
func (s standby) keepPlace() {
	if s.ledger.Sequence.KeepName {
		s.reservePlace()
	} else if r := s.status.Reservation; r == nil || r.Until != nil && r.Until.Sub(s.Now) < patience {
		s.reserveOwner(s.Now.Add(2 * patience))
	}
}

func (s standby) failOver() {
	if record := &s.ledger.Standby; !record.FailingOver {
		record.FailingOver, record.Dismissal = true, nil
		s.deadline.restart()
	}
	s.keepPlace()
	s.sayf("Node %s is out of service. Waiting for the standby %s on %s to go on from its checkpoint.", s.status.SourceNode, s.status.TargetPod, s.status.TargetNode)
	switch {
	case s.status.Phase == v1alpha1.PhaseStandby:
		s.enlist()
	case s.status.CurrentTarget().State != v1alpha1.TargetStored:
		s.status.HeldCopy = v1alpha1.HeldCopyResume
	case s.Source == nil && s.ledger.Sequence.Template == "":
		s.attempts.giveUp(templateLost)
	default:
		s.sequential.takeCheckpoint()
	}
}
