package plan

import (
	"cmp"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// leastRenameSeconds is how long a move for the name may make no progress, however little the first was allowed.
const leastRenameSeconds = 120

// interim takes a program from its interim pod to the one with its name. The program runs meanwhile, so no wait here
// lengthens a pause, and the name stays reserved.
type interim struct {
	*steps.Move
	arrival steps.Arrival
}

// vacate follows the old pod's deletion.
func (i interim) vacate() {
	switch old := i.Source; {
	case old != nil && len(old.Finalizers) > 0 && i.Waited(steps.Patience):
		i.say("the finalizers %s to let go of the old pod", strings.Join(old.Finalizers, ", "))
	case old != nil && i.Waited(steps.Patience):
		i.Action = action.ForceVacate // It can never run again, whatever its node does.
	case old != nil:
		i.say("the old pod to end on %s", old.Spec.NodeName)
	case i.UntidyAgents() != "" && !i.Waited(i.arrival.Patience()):
		i.say("%s", i.UntidyAgents())
	default:
		i.Ledger.Cause = cmp.Or(i.Ledger.Cause, i.arrival.Loss())
		i.Step(v1alpha1.StepRenaming)
	}
}

func (i interim) say(format string, args ...any) {
	i.Sayf("The program runs on %s, in the interim pod %s. Waiting for %s.", i.Status.TargetNode, i.Status.TargetPod, fmt.Sprintf(format, args...))
}

// rename goes by the pods. A migration can be deleted before its outcome is read.
func (i interim) rename() {
	record, second := &i.Ledger.Rename, i.Renaming.Migration
	if second != nil && !second.Status.Phase.Final() {
		i.Ledger.ProgressAt = new(metav1.NewMicroTime(second.Status.LastProgress()))
		i.say("PodMigration %s to give it its name", second.Name)
		return
	} else if i.Renaming.Pod != nil {
		i.takeNamedPod()
		return
	}
	// A program that has started afresh is still given its name, but must not pass for the one that was moved.
	i.Ledger.Cause = cmp.Or(i.Ledger.Cause, i.arrival.Loss())
	switch {
	case second != nil && second.Status.Phase == v1alpha1.PhaseFailed && record.Setback == nil:
		record.Failures, record.Setback = record.Failures+1, &second.Status.Problems[0]
		i.Ledger.Cramped = record.Setback.Reason == v1alpha1.ReasonTargetFull
		record.Unbudgeted = record.Unbudgeted || record.Setback.Reason == v1alpha1.ReasonPauseTooLong
		i.Step(v1alpha1.StepRenaming)
	case observed.Deleted(i.Replacement) || i.Cluster.OutOfService(i.Status.TargetNode):
		i.Ledger.Cause = cmp.Or(i.Ledger.Cause, i.lost())
		i.Step(v1alpha1.StepCleaning)
	case preflight.Finished(i.Replacement) && i.needsName():
		i.Action = action.DeleteReplacement
	case preflight.Finished(i.Replacement):
		i.giveNameUp("It ended there")
	case record.Setback != nil:
		i.afterFailure()
	case record.Migration == "":
		i.beginTry()
	default:
		i.Action = action.CreateRename
	}
}

func (i interim) needsName() bool {
	_, owner := preflight.Controller(i.Ledger.Owners)
	return owner == preflight.KindStatefulSet
}

func (i interim) lost() *v1alpha1.Problem {
	if setback := i.Ledger.Rename.Setback; setback != nil && setback.Reason == v1alpha1.ReasonTargetLost {
		return setback
	}
	return i.arrival.TargetLost()
}

func (i interim) beginTry() {
	record := &i.Ledger.Rename
	record.Migration, record.Setback = v1alpha1.MigrationName("rename", i.Migration.Spec.PodName, fmt.Sprint(i.Migration.UID, record.Failures)), nil
	i.Action = action.CreateRename
	i.say("PodMigration %s to give it its name", record.Migration)
}

func (i interim) afterFailure() {
	record := &i.Ledger.Rename
	cause := strings.TrimRight(record.Setback.Error(), ". \n")
	delay := backOff(record.Failures)
	switch exhausted := record.Failures >= v1alpha1.MaxRenames; {
	case exhausted && !i.needsName():
		i.giveNameUp("It could not move on, for " + cause)
	case i.Waited(delay) && i.Renaming.Migration != nil:
		i.Action = action.DeleteRename
	case i.Waited(delay):
		i.beginTry()
	case exhausted:
		i.say("another try to give it its name, after %s. Lift that, or delete the interim pod to have the StatefulSet start the program afresh", cause)
	default:
		i.say("another try to give it its name, after %s", cause)
	}
}

// giveNameUp lets the interim pod take the old one's place.
func (i interim) giveNameUp(why string) {
	i.Ledger.Rename.GivenUp = true
	i.Ledger.Cause = cmp.Or(i.Ledger.Cause, v1alpha1.Problemf(v1alpha1.ReasonNameNotKept,
		"The pod has moved with its state, and is called %s on %s. %s", i.Status.TargetPod, i.Status.TargetNode, why))
	i.Step(v1alpha1.StepAdopting)
}

func (i interim) takeNamedPod() {
	pod := i.Renaming.Pod
	i.Status.TargetPod, i.Status.TargetPodUID, i.Status.TargetIPs = pod.Name, pod.UID, observed.PodIPs(pod)
	if second := i.Renaming.Migration; second != nil {
		i.Ledger.Rename.FrozenMilliseconds, i.Ledger.Rename.Connections = second.Status.FrozenMilliseconds, second.Status.Connections
		if second.Status.Ledger.Restarts > i.Ledger.ParkedRestarts {
			i.Ledger.Cause = cmp.Or(i.Ledger.Cause, v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "A container restarted in the interim pod %s", second.Spec.PodName))
		}
		i.Ledger.ParkedRestarts = second.Status.Ledger.ParkedRestarts
		if second.Status.Phase == v1alpha1.PhaseFailed {
			i.Ledger.Cause = cmp.Or(i.Ledger.Cause, &second.Status.Problems[0])
		}
	}
	i.Step(v1alpha1.StepAdopting)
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
