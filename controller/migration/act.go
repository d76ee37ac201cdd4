package migration

import (
	"context"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/replacement"
)

const (
	// movedGraceSeconds is the least that the frozen old pod of a live move is
	// given. It forwards traffic until its agent ends it, which is much sooner.
	movedGraceSeconds = 15
	// parkedGraceSeconds is for a replacement that never ran. Zero would remove
	// the object before the kubelet has cleared up.
	parkedGraceSeconds = 1
)

// act carries out a decision whose status is stored. It returns the decision
// that follows from the answer, if there is one.
func (r *Reconciler) act(ctx context.Context, world observed.World, decision *plan.Decision) (*plan.Decision, error) {
	status := &world.Migration.Status
	live := status.Strategy == v1alpha1.StrategyLive
	switch decision.Action {
	case action.None:
		return nil, nil
	case action.Propose:
		return createPod(ctx, r.api, world, decision.Pod, client.DryRunAll)
	case action.CreateReplacement:
		if anywhere := world.Migration.Spec.TargetNode == "" && status.Phase != v1alpha1.PhaseReplacing; anywhere && r.LacksKarpenter != nil && r.LacksKarpenter(ctx) {
			replacement.AdmitTemplates(decision.Pod, status.SourceNode, world.Cluster.Nodes)
		}
		return createPod(ctx, r.api, world, decision.Pod)
	case action.DeleteReplacement:
		if live {
			return nil, deletePod(ctx, r.api, world.Replacement, client.GracePeriodSeconds(parkedGraceSeconds))
		}
		return nil, discard(ctx, r.api, world.Replacement)
	case action.CatchUp:
		return new(plan.CaughtUp(world)), catchUp(ctx, r.api, world)
	case action.Enlist:
		return new(plan.Enlisted(world)), enlist(ctx, r.api, world.Replacement)
	case action.Shelter:
		return new(plan.Sheltered(world)), r.shelter(ctx, world)
	case action.Loosen:
		loose, err := loosen(ctx, r.api, world)
		return new(plan.Loosened(world, loose)), err
	case action.Relent:
		_, err := tolerate(ctx, r.api, world)
		return new(plan.Relented(world)), err
	case action.Unshelter:
		return new(plan.Unsheltered(world)), r.unshelter(ctx, world)
	case action.WithholdLabels:
		if !world.Migration.StandsBy() {
			return new(plan.Withheld(world)), withholdLabels(ctx, r.api, world.Replacement, status.Sequential)
		}
		err := patchPod(ctx, r.api, world.Replacement, replacement.StandBy)
		if problem := replacement.Rejection(err); problem != nil {
			return new(plan.Hindered(world, problem)), nil
		}
		return new(plan.Withheld(world)), err
	case action.OpenGate:
		if metav1.HasAnnotation(world.Replacement.ObjectMeta, v1alpha1.AnnotationWithheld) {
			return nil, patchPod(ctx, r.api, world.Replacement, replacement.GiveLabelsBack)
		}
		if err := followSource(ctx, r.api, world); err != nil {
			return nil, err
		}
		return nil, openGate(ctx, r.api, world.Replacement)
	case action.SwapOwners:
		return nil, r.swapOwners(ctx, world)
	case action.FindServices:
		// A pod that leads would get the one label back, and without the other it would have a rival.
		labels, err := serviceLabels(ctx, r.api, world.Source, false, v1alpha1.LabelLeader, v1alpha1.LabelLeaderGroup)
		return new(plan.Leave(world, labels)), err
	case action.LeaveServices:
		err := patchPod(ctx, r.api, world.Source, func(pod *corev1.Pod) {
			for key := range status.Ledger.Labels {
				delete(pod.Labels, key)
			}
		})
		if replacement.Rejection(err) != nil {
			return new(plan.Leave(world, nil)), nil // It leaves as it is deleted.
		}
		return new(plan.Left(world)), err
	case action.ReturnSource:
		return nil, returnSource(ctx, r.api, world)
	case action.DeleteSource:
		if grace := world.Source.Spec.TerminationGracePeriodSeconds; live && grace != nil && *grace < movedGraceSeconds {
			return nil, deletePod(ctx, r.api, world.Source, client.GracePeriodSeconds(movedGraceSeconds))
		}
		return nil, deletePod(ctx, r.api, world.Source)
	case action.StartReplacement:
		return nil, patchPod(ctx, r.api, world.Replacement, func(pod *corev1.Pod) {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationStart, replacement.Started)
		})
	case action.RecordTemplate:
		return recordTemplate(ctx, r.api, world, decision.Pod)
	case action.SendHerald:
		// Whatever the failure was, the move can do without.
		err := client.IgnoreAlreadyExists(r.api.Create(ctx, decision.Pod))
		if err != nil {
			log.FromContext(ctx).Error(err, "The pause will include the target's report of its volumes")
		}
		return new(plan.Heralded(world, err == nil)), nil
	case action.DismissHerald:
		return new(plan.Dismissed(world)), dismissHerald(ctx, r.api, world.Migration)
	case action.Vacate, action.ForceVacate:
		return nil, r.vacate(ctx, world, decision.Action == action.ForceVacate)
	case action.Lodge:
		return new(plan.Lodged(world)), r.lodge(ctx, world.Migration, world.Source)
	case action.CreateRename:
		return nil, client.IgnoreAlreadyExists(r.api.Create(ctx, plan.Rename(world.Migration)))
	case action.DeleteRename:
		return nil, client.IgnoreNotFound(r.api.Delete(ctx, world.Renaming.Migration))
	case action.OpenSnapshot, action.VerifySnapshot, action.KeepSnapshot, action.GrantSnapshot, action.Lend, action.Reclaim, action.Ungate:
		return r.storing.act(ctx, world, decision)
	case action.TidyReplacement:
		if err := shrink(ctx, r.api, world.Replacement); err != nil {
			return nil, err
		}
		return nil, patchPod(ctx, r.api, world.Replacement, func(pod *corev1.Pod) {
			delete(pod.Annotations, v1alpha1.AnnotationResize)
			delete(pod.Annotations, v1alpha1.AnnotationAwaitRestore)
			// Its owner may yet have a spare to drop.
			if status.Ledger.Step == v1alpha1.StepCleaning {
				restoreDeletionCost(pod, &status.Ledger)
			}
		})
	}
	return nil, fmt.Errorf("unknown action %q", decision.Action)
}

func createPod(ctx context.Context, api client.Client, world observed.World, sent *corev1.Pod, options ...client.CreateOption) (*plan.Decision, error) {
	admitted := sent.DeepCopy()
	err := api.Create(ctx, admitted, options...)
	if err == nil {
		return new(plan.Admitted(world, sent, admitted)), nil
	}
	problem := replacement.Rejection(err)
	if apierrors.IsAlreadyExists(err) {
		problem = v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Another pod has the replacement's name, %s", sent.Name)
	}
	if problem == nil {
		return nil, err
	} else if problem.Reason == v1alpha1.ReasonQuotaExceeded && world.Neighbours == nil {
		if world.Neighbours, err = migrationsIn(ctx, api, sent.Namespace); err != nil {
			return nil, err
		}
	}
	return new(plan.Rejected(world, problem)), nil
}

// followSource gives the replacement the labels and annotations that have changed during the copy. It does without
// those that admission refuses, since the program already runs there.
func followSource(ctx context.Context, api client.Client, world observed.World) error {
	status := &world.Migration.Status
	copied := status.Ledger.Standby.Copied
	if copied == nil || world.Source == nil || status.Sequential {
		return nil
	}
	follow := func(pod *corev1.Pod) { replacement.CatchUp(pod, world.Source, copied) }
	followed := world.Replacement.DeepCopy()
	if follow(followed); maps.Equal(followed.Labels, world.Replacement.Labels) && maps.Equal(followed.Annotations, world.Replacement.Annotations) {
		return nil
	}
	if err := patchPod(ctx, api, world.Replacement, follow); replacement.Rejection(err) == nil {
		return err
	}
	return nil
}

func openGate(ctx context.Context, api client.Client, pod *corev1.Pod) error {
	opened := pod.DeepCopy()
	opened.Status.Conditions = append(opened.Status.Conditions, corev1.PodCondition{
		Type: v1alpha1.ReadinessGate, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(),
	})
	return api.Status().Patch(ctx, opened, client.StrategicMergeFrom(pod, client.MergeFromWithOptimisticLock{}))
}

// shrink gives up a resize that the API server refuses, since the pod runs well without it.
func shrink(ctx context.Context, api client.Client, pod *corev1.Pod) error {
	smaller := pod.DeepCopy()
	if !replacement.Shrink(smaller) {
		return nil
	}
	if err := api.SubResource("resize").Patch(ctx, smaller, client.StrategicMergeFrom(pod)); replacement.Rejection(err) == nil {
		return err
	}
	return nil
}

// patchPod changes a pod's metadata. Lists are merged by key, so the kubelet's
// status updates cause no conflict, and the UID keeps it off a pod of the same name.
func patchPod(ctx context.Context, api client.Client, pod *corev1.Pod, change func(*corev1.Pod)) error {
	before, after := pod.DeepCopy(), pod.DeepCopy()
	before.UID = ""
	change(after)
	return api.Patch(ctx, after, client.StrategicMergeFrom(before))
}

func deletePod(ctx context.Context, api client.Client, pod *corev1.Pod, options ...client.DeleteOption) error {
	return client.IgnoreNotFound(api.Delete(ctx, pod, append(options, client.Preconditions{UID: &pod.UID})...))
}
