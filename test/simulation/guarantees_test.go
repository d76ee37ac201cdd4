package simulation

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// history is what really happened, whatever the parts of the system believe.
type history struct {
	// status is the last that was stored.
	status *v1alpha1.PodMigrationStatus
	// struck counts the faults, and the rest is what they did.
	struck                               int
	disturbed, cancelled, agentRestarted bool

	// flushed is the moment that the shared volume has.
	flushed int
	// captured means that the old pod was frozen, and the attempt has not been undone.
	captured bool
	// retired means that the controller has deleted the old pod.
	retired bool
	// successor is the pod in which the program resumed.
	successor *pod
	// resumedWhole means that it had all of the old pod's last moment.
	resumedWhole bool
	// deletedForCommit means that its agent has deleted the old pod.
	deletedForCommit bool
	// salvaged means that its checkpoint was then stored.
	salvaged bool
	// thawedAfterCommit and restartedAfterCommit are about the old pod.
	thawedAfterCommit, restartedAfterCommit bool
	// wentBack means that it was whole, but that the old pod had run since.
	wentBack bool
	// givenUp is the last attempt that its source has undone, or has asked the target to abort.
	givenUp int32
	// orphan is a replacement that held a whole copy as the old pod's node went off.
	orphan *pod
	// guarded means that the old pod's node was lost while a standby had reported a checkpoint.
	guarded bool
	// coldStart is the first replacement that started afresh with no handoff in the status.
	coldStart *pod
}

func (h *history) noteRecord(record journal.Record) {
	if record.Source == commit.SourceUndone {
		h.givenUp = record.Attempt.Number
	}
}

func (h *history) sourceUndone() bool { return h.status.CurrentSource().State == v1alpha1.SourceUndone }

// unconfirmed means that the status says that the target's node has fallen silent.
func (h *history) unconfirmed() bool { return h.status.Reason == v1alpha1.ReasonUnconfirmed }

func (h *history) committed() bool { return h.successor != nil }

func (w *world) resumed(p *pod) {
	moment, whole := w.moment(p.state)
	w.successor, w.resumedWhole, w.wentBack = p, whole, moment != w.old().ranUntil
}

func (n *node) notePowerOff() {
	old, last, attempt := n.old(), n.pods[len(n.pods)-1], n.status.Attempt
	if n != old.node || last.node == n || last.first() != restored || n.givenUp == attempt || old.harmed {
		return
	}
	// A target that has just restarted has yet to abort.
	if !last.node.recorded(attempt, commit.TargetHeld) && (last.node.agent == nil || last.node.agent != last.restorer) || last.node.recorded(attempt, commit.TargetAborted) {
		return
	}
	n.orphan = last
}

// noteCrash allows for the two seconds in which a target has not recorded that it holds a copy.
func (n *node) noteCrash() {
	if p := n.orphan; p != nil && p.node == n && !n.recorded(n.status.Attempt, commit.TargetHeld, commit.TargetResumed, commit.TargetAborted) {
		n.orphan = nil
	}
}

func (n *node) recorded(attempt int32, states ...commit.TargetState) bool {
	return slices.ContainsFunc(n.journal, func(r journal.Record) bool { return r.Attempt.Number == attempt && slices.Contains(states, r.Target) })
}

func (w *world) thawed() { w.thawedAfterCommit = w.thawedAfterCommit || w.committed() }

func (w *world) startedAfresh(p *pod) {
	switch {
	case p == w.old():
		// Only its deletion keeps a stock-runtime pod from restarting, and its kubelet has to hear of that.
		w.restartedAfterCommit = w.restartedAfterCommit || w.committed() && !w.successor.node.tainted && (w.engine == v1alpha1.EngineCRIU || !p.deleted())
	case p.live && p.harmed && (p == w.successor || w.status.Phase == v1alpha1.PhaseFinishing || w.status.CurrentTarget().State != v1alpha1.TargetAborted):
		// A fault ended it, and it restarts like any pod. The status is checked at the end.
	case w.coldStart == nil && (p.live || w.status.Strategy != v1alpha1.StrategyHandoff || w.status.Reason == "" && !w.status.Phase.Final()):
		w.coldStart = p
	}
}

// A checker returns how its guarantee is broken, or nothing.
type checker struct {
	name string
	// always is called after every step, and atEnd when nothing more happens.
	always, atEnd func(*world) string
}

var checkers = []checker{
	{"OneCopy", oneCopy, oneCopyOrReported},
	{"UndoUntilCommit", nil, undoUntilCommit},
	{"WholeBeforeResume", wholeBeforeResume, nothingLostAfterCommit},
	{"NoSilentColdStart", noSilentColdStart, statusTellsWhatWasDone},
	{"NothingLeftBehind", nil, nothingLeftBehind},
	{"OutOfTheWay", outOfTheWay, nil},
	{"ExactOrRefused", neverRunsLocked, nil},
	{"StateIsKept", nil, stateIsKept},
	{"StaysKnown", nil, staysKnown},
	{"EndsByItself", nil, endsByItself},
}

type violation struct{ guarantee, how string }

func always(c *checker) func(*world) string { return c.always }
func atEnd(c *checker) func(*world) string  { return c.atEnd }

func (w *world) check(when func(*checker) func(*world) string) {
	if old := w.old(); old.first() == running && old.original {
		old.ranUntil = w.steps + 1
	}
	for i := range checkers {
		if check := when(&checkers[i]); check != nil {
			if how := check(w); how != "" {
				w.violations = append(w.violations, violation{checkers[i].name, how})
			}
		}
	}
}

func oneCopy(w *world) string {
	old := w.old()
	switch {
	case w.restartedAfterCommit:
		return "the kubelet restarted the old pod after the commit"
	case w.thawedAfterCommit && !w.successor.node.tainted:
		return "the old pod was thawed after the program had resumed elsewhere"
	case old.first() != running || !old.original:
	case w.committed() && w.successor.first() == running:
		return "the program runs in both pods"
	case w.owner == "Job" && !old.harmed && slices.ContainsFunc(w.pods[1:], func(p *pod) bool { return p.first() == running }):
		return "a Job's replacement runs beside the old pod"
	}
	return ""
}

// oneCopyOrReported allows the thaw that an operator's taint asks for.
func oneCopyOrReported(w *world) string {
	if w.thawedAfterCommit && w.status.Reason != v1alpha1.ReasonTargetLost && !w.old().harmed {
		return "the program ran on a lost node, the old pod went back in time, and the status does not say so"
	}
	if w.wentBack && w.status.Phase == v1alpha1.PhaseSucceeded && !strings.Contains(w.status.Message, "was lost before the commit") && w.status.Failover == nil {
		return "the program ran on a lost node, the replacement went back in time, and the status does not say so"
	}
	return ""
}

func undoUntilCommit(w *world) string {
	old := w.old()
	switch {
	case old.harmed, w.retired && w.status.Strategy == v1alpha1.StrategyHandoff:
	case w.committed() && !w.thawedAfterCommit:
	case w.deletedForCommit, w.status.FromStore():
		// That is past the commit. stateIsKept judges it.
	case w.retired && (!w.sourceUndone() || w.status.CurrentTarget().State == v1alpha1.TargetResumed) &&
		(w.status.Reason == v1alpha1.ReasonTargetLost || w.unconfirmed()) && w.pods[len(w.pods)-1].harmed:
		// The replacement was lost between the target's record and the thaw, which is after the commit.
	case old.deleted():
		return "the old pod was deleted, and nothing took over"
	case old.first() != running || old.starts[0] > 1 || old.locked:
		return "the old pod does not run on as it was"
	case old.ownedByMigration() || (len(old.object.OwnerReferences) == 0) != (w.owner == "") || len(old.object.Labels) == 0:
		return "the old pod has lost its owner or its Services"
	}
	return ""
}

func wholeBeforeResume(w *world) string {
	if w.committed() && !w.resumedWhole {
		return "the program resumed without some of its last state"
	}
	if w.wentBack && !w.old().node.tainted && (w.standby != period || !w.old().node.rebooted) {
		return "the program resumed as it was before it last ran"
	}
	return ""
}

// nothingLostAfterCommit holds whatever becomes of the source node.
func nothingLostAfterCommit(w *world) string {
	switch p := w.successor; {
	case p == nil || p.harmed:
	case p.first() != running || !p.original || p.deleted() || p.ownedByMigration():
		return "the program resumed, and was then lost although nothing harmed it"
	case w.status.Phase == v1alpha1.PhaseFailed && !w.unconfirmed() && p.node != w.old().node && (!w.status.FromStore() || w.status.Reason != v1alpha1.ReasonTargetLost):
		return "the program runs on in the replacement, and the migration failed"
	}
	return ""
}

func noSilentColdStart(w *world) string {
	if w.coldStart != nil {
		return "a replacement started afresh, and the status shows no handoff and its reason"
	}
	return ""
}

func statusTellsWhatWasDone(w *world) string {
	switch {
	case w.status.Strategy == v1alpha1.StrategyHandoff && w.strategy == v1alpha1.StrategyLive && w.status.Reason != v1alpha1.ReasonCheckpointLost:
		return "a handoff was tried although the strategy is Live"
	case w.status.Phase == v1alpha1.PhaseSucceeded && w.status.Strategy == v1alpha1.StrategyLive && !w.committed():
		return "the status says that the pod moved live, and the program never resumed"
	}
	return ""
}

// neverRunsLocked holds that a program notices nothing but time. Behind the lock its datagrams would be refused.
func neverRunsLocked(w *world) string {
	if slices.ContainsFunc(w.pods, func(p *pod) bool { return p.first() == running && p.locked && !p.harmed }) {
		return "the program runs behind its network lock"
	}
	return ""
}

// stateIsKept holds that state is given up only when something else is about to end the pod, or its owner asked.
func stateIsKept(w *world) string {
	old, last := w.old(), w.pods[len(w.pods)-1]
	if p := w.orphan; p != nil && !w.committed() && !p.harmed && !w.cancelled && !old.unwanted &&
		(w.engine == v1alpha1.EngineCRIU || old.node.tainted && !old.node.rebooted) {
		return "the source died, and the target's whole copy was not resumed"
	}
	if w.guarded && !w.committed() && w.onlyDelayed() {
		return "the source was lost, and the standby's checkpoint was not resumed"
	}
	switch {
	case old.harmed, slices.ContainsFunc(w.pods, func(p *pod) bool { return p.first() == running && p.original && !p.deleted() }):
	case w.status.Reason == v1alpha1.ReasonCheckpointLost && w.status.Ledger.Sequence.SourceTries == 3:
	case w.status.Strategy == v1alpha1.StrategyHandoff && w.status.Checkpoint == nil:
		if !w.evicted && (w.owner == "" || w.owner == "Job") {
			return "a pod that nothing recreates was restarted, and nobody had asked for that"
		}
	case w.committed() && w.successor.harmed && !w.thawedAfterCommit, last.harmed && w.status.CurrentTarget().State == v1alpha1.TargetResumed,
		last.harmed && w.status.CurrentSource().State == v1alpha1.SourceMoved:
		// It was lost after the commit, like any pod.
	case w.awaitsANode():
	case w.restorable() && (last.harmed || last.node != nil && last.node.tainted):
		// The suspended pod was deleted, and its snapshot stays.
	case w.deletedForCommit && old.expired && !w.salvaged:
		// Its agent was away for all of the grace period.
	default:
		return "the program's state was given up, and nothing had ended it"
	}
	return ""
}

func nothingLeftBehind(w *world) string {
	if w.api.migration != nil && len(w.api.migration.Finalizers) > 0 && !w.awaitsANode() {
		return "the PodMigration keeps its finalizer"
	}
	for _, n := range w.nodes {
		if n.on && len(n.journal)+len(n.folders) > 0 {
			return fmt.Sprintf("%s keeps %d records and %d staging folders", n.name, len(n.journal), len(n.folders))
		}
	}
	remaining := 0
	for _, p := range w.pods {
		switch {
		case p.node != nil && !p.node.on:
		case p.fenced || p.locked || p.diverted:
			return "pod " + p.name + " keeps a fence or network rules"
		case p.first() == frozen || p.first() == restored || p.first() == parked:
			return "pod " + p.name + " stays frozen or parked"
		case p.ownedByMigration():
			return "pod " + p.name + " still belongs to the PodMigration"
		case p.object != nil:
			remaining++
		}
	}
	// With more faults, the pod can be gone before anyone has seen who deleted it.
	if w.old().unwantedInTime && w.status.Checkpoint != nil && w.struck <= 2 {
		return "a pod that its owner had deleted was restored"
	}
	if remaining > 1 {
		return "both pods remain"
	}
	return ""
}

// outOfTheWay holds that a pod whose migration has ended needs no agent and no controller.
func outOfTheWay(w *world) string {
	if !w.status.Phase.Final() {
		return ""
	}
	for _, p := range w.pods {
		switch {
		case p.deleted() || p.node == nil || !p.node.on:
		case p.first() == frozen || p.first() == restored || p.locked:
			return "pod " + p.name + " is frozen after its migration has ended"
		case p.fenced || p.mode == holding || p.mode == parking || metav1.HasAnnotation(p.object.ObjectMeta, v1alpha1.AnnotationAwaitRestore):
			return "pod " + p.name + " could not restart without an agent after its migration has ended"
		}
	}
	return ""
}

// endsByItself also holds the reason against what happened.
func endsByItself(w *world) string {
	status := w.status
	switch {
	case w.api.migration == nil && status.Phase == "", w.awaitsANode():
		return ""
	case w.steps > maxSteps:
		return "something spins"
	case !status.Over():
		return "it is still in the phase " + string(status.Phase)
	}
	replacementHarmed := slices.ContainsFunc(w.pods[1:], func(p *pod) bool { return p.harmed || p.node != nil && p.node.tainted })
	var truth bool
	switch status.Reason {
	case "":
		truth = status.Phase == v1alpha1.PhaseSucceeded
	case v1alpha1.ReasonCancelled:
		truth = w.cancelled
	case v1alpha1.ReasonDeadlineExceeded:
		truth = status.CompletionTime.Sub(w.epoch).Seconds() >= timeoutSeconds
	case v1alpha1.ReasonPodStopped, v1alpha1.ReasonPodNotFound, v1alpha1.ReasonPodNotRunning:
		truth = w.old().harmed || w.deletedForCommit || status.FromStore() && replacementHarmed
	case v1alpha1.ReasonTargetLost, v1alpha1.ReasonReplacementLost:
		truth = replacementHarmed
	case v1alpha1.ReasonCheckpointLost:
		truth = w.status.Checkpoint != nil && (!w.committed() || w.successor.harmed)
	case v1alpha1.ReasonStandbyDismissed:
		truth = false
	case v1alpha1.ReasonAgentRestarted:
		truth = w.agentRestarted
	case v1alpha1.ReasonNeedsDroverRuntime:
		truth = w.engine.OnStockRuntime()
	default:
		truth = w.disturbed
	}
	if !truth {
		return "the reason " + string(status.Reason) + " is not true"
	}
	return ""
}
