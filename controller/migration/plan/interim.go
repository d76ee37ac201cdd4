package plan

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

const (
	// maxRenames may fail before a pod does without its name.
	maxRenames = 4
	// leastRenameSeconds is how long such a move may make no progress, however little the first was allowed.
	leastRenameSeconds = 120
)

// Renaming is what was observed of the move out of an interim pod.
type Renaming struct {
	// Migration is the one that the ledger names, if it exists. It is read before any pod.
	Migration *v1alpha1.PodMigration
	// Pod has the name, and has been handed back by that migration.
	Pod *corev1.Pod
}

func (r Renaming) underWay() bool { return r.Migration != nil && !r.Migration.Status.Over() }

// interim takes a program from its interim pod to the one with its name. The program runs meanwhile, so no wait here
// lengthens a pause, and the name stays reserved.
type interim struct {
	*move
	arrival arrival
}

// againstInterim says why a pod that keeps its name has to move sequentially, as far as is known yet.
func (f *facts) againstInterim() string {
	_, owner := preflight.Controller(f.Source.OwnerReferences)
	agent := f.Cluster.Agents[f.Source.Spec.NodeName]
	switch {
	case f.ledger.SingleNodeVolume:
		return singleNodeVolume
	case f.Placement.Crowded != "":
		return crowded + f.Placement.Crowded
	case f.ledger.APIClient:
		return "it calls the API server, where it would miss its own pod"
	case f.ledger.Cramped:
		return "the target has no room for two such pods"
	case owner == preflight.KindJob && f.status.Engine.OnStockRuntime():
		return "it is a Job's on the stock runtime"
	case agent != nil && agent.Status.Protocol != v1alpha1.OwnProtocol():
		return "its node's agent is of another release"
	}
	return preflight.AgainstInterim(f.Source)
}

// awaitsName reports whether the replacement is an interim pod that is yet to be left.
func (f *facts) awaitsName() bool {
	return f.status.ViaInterim() && f.status.TargetPod != f.Migration.Spec.PodName && !f.ledger.Rename.GivenUp
}

// cramped reports whether the node lacks the room for an interim pod and the replacement.
func (f *facts) cramped(node string) bool {
	needs, problem := f.needs()
	return f.status.ViaInterim() && problem == nil && (!f.SecondRoom || f.Cluster.Compatible(node, needs.Twice()) != nil)
}

// SeeksSecondRoom reports whether the next decision needs World.SecondRoom.
func SeeksSecondRoom(world World) bool {
	status := &world.Migration.Status
	return status.ViaInterim() && status.Phase == v1alpha1.PhaseScheduling && world.Replacement != nil && world.Replacement.Spec.NodeName != ""
}

// vacate follows the old pod's deletion.
func (i interim) vacate() {
	switch old := i.Source; {
	case old != nil && len(old.Finalizers) > 0 && i.waited(patience):
		i.say("the finalizers %s to let go of the old pod", strings.Join(old.Finalizers, ", "))
	case old != nil && i.waited(patience):
		i.action = ForceVacate // It can never run again, whatever its node does.
	case old != nil:
		i.say("the old pod to end on %s", old.Spec.NodeName)
	case i.untidyAgents() != "" && !i.waited(i.arrival.patience()):
		i.say("%s", i.untidyAgents())
	default:
		i.ledger.Cause = cmp.Or(i.ledger.Cause, i.arrival.loss())
		i.step(v1alpha1.StepRenaming)
	}
}

func (i interim) say(format string, args ...any) {
	i.sayf("The program runs on %s, in the interim pod %s. Waiting for %s.", i.status.TargetNode, i.status.TargetPod, fmt.Sprintf(format, args...))
}

// rename goes by the pods. A migration can be deleted before its outcome is read.
func (i interim) rename() {
	record, second := &i.ledger.Rename, i.Renaming.Migration
	if second != nil && !second.Status.Phase.Final() {
		i.ledger.ProgressAt = new(metav1.NewMicroTime(second.Status.LastProgress()))
		i.say("PodMigration %s to give it its name", second.Name)
		return
	} else if i.Renaming.Pod != nil {
		i.takeNamedPod()
		return
	}
	// A program that has started afresh is still given its name, but must not pass for the one that was moved.
	i.ledger.Cause = cmp.Or(i.ledger.Cause, i.arrival.loss())
	switch {
	case second != nil && second.Status.Phase == v1alpha1.PhaseFailed && record.Setback == nil:
		record.Failures, record.Setback = record.Failures+1, &second.Status.Problems[0]
		i.ledger.Cramped = record.Setback.Reason == v1alpha1.ReasonTargetFull
		record.Unbudgeted = record.Unbudgeted || record.Setback.Reason == v1alpha1.ReasonPauseTooLong
		i.step(v1alpha1.StepRenaming)
	case deleted(i.Replacement) || i.Cluster.OutOfService(i.status.TargetNode):
		i.ledger.Cause = cmp.Or(i.ledger.Cause, i.lost())
		i.step(v1alpha1.StepCleaning)
	case preflight.Finished(i.Replacement) && i.needsName():
		i.action = DeleteReplacement
	case preflight.Finished(i.Replacement):
		i.giveNameUp("It ended there")
	case record.Setback != nil:
		i.afterFailure()
	case record.Migration == "":
		i.beginTry()
	default:
		i.action = CreateRename
	}
}

func (i interim) needsName() bool {
	_, owner := preflight.Controller(i.ledger.Owners)
	return owner == preflight.KindStatefulSet
}

func (i interim) lost() *v1alpha1.Problem {
	if setback := i.ledger.Rename.Setback; setback != nil && setback.Reason == v1alpha1.ReasonTargetLost {
		return setback
	}
	return i.arrival.targetLost()
}

func (i interim) beginTry() {
	record := &i.ledger.Rename
	record.Migration, record.Setback = v1alpha1.MigrationName("rename", i.Migration.Spec.PodName, fmt.Sprint(i.Migration.UID, record.Failures)), nil
	i.action = CreateRename
	i.say("PodMigration %s to give it its name", record.Migration)
}

func (i interim) afterFailure() {
	record := &i.ledger.Rename
	cause := strings.TrimRight(record.Setback.Error(), ". \n")
	delay := backOff(record.Failures)
	switch exhausted := record.Failures >= maxRenames; {
	case exhausted && !i.needsName():
		i.giveNameUp("It could not move on, for " + cause)
	case i.waited(delay) && i.Renaming.Migration != nil:
		i.action = DeleteRename
	case i.waited(delay):
		i.beginTry()
	case exhausted:
		i.say("another try to give it its name, after %s. Lift that, or delete the interim pod to have the StatefulSet start the program afresh", cause)
	default:
		i.say("another try to give it its name, after %s", cause)
	}
}

// giveNameUp lets the interim pod take the old one's place.
func (i interim) giveNameUp(why string) {
	i.ledger.Rename.GivenUp = true
	i.ledger.Cause = cmp.Or(i.ledger.Cause, v1alpha1.Problemf(v1alpha1.ReasonNameNotKept,
		"The pod has moved with its state, and is called %s on %s. %s", i.status.TargetPod, i.status.TargetNode, why))
	i.step(v1alpha1.StepAdopting)
}

func (i interim) takeNamedPod() {
	pod := i.Renaming.Pod
	i.status.TargetPod, i.status.TargetPodUID, i.status.TargetIPs = pod.Name, pod.UID, podIPs(pod)
	if second := i.Renaming.Migration; second != nil {
		i.ledger.Rename.FrozenMilliseconds, i.ledger.Rename.Connections = second.Status.FrozenMilliseconds, second.Status.Connections
		if second.Status.Ledger.Restarts > i.ledger.ParkedRestarts {
			i.ledger.Cause = cmp.Or(i.ledger.Cause, v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "A container restarted in the interim pod %s", second.Spec.PodName))
		}
		i.ledger.ParkedRestarts = second.Status.Ledger.ParkedRestarts
		if second.Status.Phase == v1alpha1.PhaseFailed {
			i.ledger.Cause = cmp.Or(i.ledger.Cause, &second.Status.Problems[0])
		}
	}
	i.step(v1alpha1.StepAdopting)
}

// Rename returns the migration that CreateRename creates.
func Rename(first *v1alpha1.PodMigration) *v1alpha1.PodMigration {
	status := &first.Status
	second := &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: first.Namespace, Name: status.Ledger.Rename.Migration, OwnerReferences: []metav1.OwnerReference{replacement.Owner(first)}},
		Spec: v1alpha1.PodMigrationSpec{
			PodName: status.TargetPod, TargetNode: status.TargetNode, KeepName: new(false), Terms: first.Terms(),
			Evacuate: true, TimeoutSeconds: max(first.Spec.TimeoutSeconds, leastRenameSeconds),
		},
	}
	if second.Spec.Strategy = v1alpha1.StrategyLive; status.Ledger.Rename.Unbudgeted {
		second.Spec.MaxPause, second.Spec.AllowSlowdown = nil, nil
	}
	return second
}

// Ordered reports whether second is what first has asked for. Anybody who may move a pod can name an owner.
func Ordered(second, first *v1alpha1.PodMigration) bool {
	return first != nil && metav1.IsControlledBy(second, first) && first.Status.AwaitsName() &&
		second.Name == first.Status.Ledger.Rename.Migration && equality.Semantic.DeepEqual(second.Spec, Rename(first).Spec)
}
