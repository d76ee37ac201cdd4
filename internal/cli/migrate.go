package cli

import (
	"context"
	"errors"
	"fmt"
	"path"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// Migrate moves the pods one after another, and reports on each until its end. It stops with an error at the
// first that does not succeed. An interrupt leaves that migration running.
func Migrate(ctx context.Context, api client.WithWatch, selection Selection, request Request, progress *Progress) error {
	spec, err := request.specFor(ctx, api)
	if err != nil {
		return err
	}
	pods, err := selection.pods(ctx, api)
	if err == nil && len(pods) == 0 {
		err = BadInputf("--selector %s matches no pod in namespace %s", selection.Selector, selection.Namespace)
	}
	for i := 0; i < len(pods) && err == nil; i++ {
		if spec.PodName = pods[i].Name; !selection.onePod() && spec.TargetNode != "" && pods[i].Spec.NodeName == spec.TargetNode {
			progress.line(spec.PodName + " is already on " + spec.TargetNode)
		} else if err = migratePod(ctx, api, selection.Namespace, spec, request.Detach, progress); err != nil && i+1 < len(pods) {
			progress.line(fmt.Sprintf("%d of the %d pods have not been tried", len(pods)-i-1, len(pods)))
		}
	}
	return err
}

func migratePod(ctx context.Context, api client.WithWatch, namespace string, spec v1alpha1.PodMigrationSpec, detach bool, progress *Progress) error {
	migration, err := create(ctx, api, namespace, spec)
	if err != nil {
		return err
	} else if progress.created("podmigration", migration); detach {
		return nil
	}
	warned := false
	status, err := followUntil(ctx, api, migration, func(status *v1alpha1.PodMigrationStatus) {
		if !warned && status.Strategy == v1alpha1.StrategyHandoff && status.Phase != v1alpha1.PhaseFailed {
			warned = true
			progress.settle()
			progress.line(fmt.Sprintf("%s will be handed off (%s): its memory and files will not be kept", spec.PodName, whyHandedOff(status)))
		}
		progress.show(status)
	}, func(status *v1alpha1.PodMigrationStatus) bool { return status.Phase == v1alpha1.PhaseSuspended })
	switch err := failure(ctx, api, migration, status, err, progress); {
	case err != nil:
		return err
	case status.FromStore():
		progress.line(fmt.Sprintf("%s found no room, and was suspended in podsnapshot.drover.dev/%s; it resumes by itself", spec.PodName, status.Snapshot))
	case status.Strategy == v1alpha1.StrategyLive:
		progress.line(fmt.Sprintf("%s moved live to pod %s on %s, paused for %d ms", spec.PodName, status.TargetPod, status.TargetNode, status.FrozenMilliseconds))
	default:
		progress.line(printable(status.Message))
		progress.line(fmt.Sprintf("%s was handed off to pod %s on %s, which started afresh (%s); its memory and files were not kept",
			spec.PodName, status.TargetPod, status.TargetNode, whyHandedOff(status)))
	}
	return nil
}

// failure says what went wrong with a migration that was created and followed, if anything did.
func failure(ctx context.Context, api client.Client, m *v1alpha1.PodMigration, last *v1alpha1.PodMigrationStatus, followed error, progress *Progress) error {
	switch progress.settle(); {
	case errors.Is(followed, errNoController):
		// Left alone, it would move the pod whenever the controller came back.
		return errors.Join(followed, remove(ctx, api, m))
	case errors.Is(followed, errDeleted):
		return followed
	case followed != nil:
		return fmt.Errorf("stopped watching (%w), but the migration goes on; to cancel it: kubectl drover cancel -n %s %s", followed, m.Namespace, m.Name)
	case last.Phase == v1alpha1.PhaseFailed:
		return fmt.Errorf("%s: %s", last.Reason, printable(last.Message))
	}
	return nil
}

func whyHandedOff(status *v1alpha1.PodMigrationStatus) string {
	if len(status.Problems) == 0 {
		return "as asked"
	}
	return "not live: " + string(status.Problems[0].Reason)
}

// Cancel stops the migration or the drain that Find finds, and waits to tell what came of that. It returns an error if it came too late.
func Cancel(ctx context.Context, api client.WithWatch, namespace, argument string, progress *Progress) error {
	found, err := Find(ctx, api, namespace, argument)
	if err != nil {
		return err
	} else if progress.Seen = append(progress.Seen, found.Object()); found.Drain != nil {
		if path.Base(argument) == found.Drain.Name {
			return cancelDrain(ctx, api, found.Drain, progress)
		}
		return cancelDrainsOfNode(ctx, api, found.Drain, progress)
	}
	return cancelMigration(ctx, api, found.Migration, progress)
}

// markCancelled leaves the object as a record.
func markCancelled(ctx context.Context, api client.Client, object client.Object) error {
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"annotations":{%q:"true"}}}`, object.GetUID(), v1alpha1.AnnotationCancel)
	return api.Patch(ctx, object, client.RawPatch(types.MergePatchType, patch))
}

func resumeFailed(status *v1alpha1.PodMigrationStatus) bool {
	return status.Phase == v1alpha1.PhaseSuspended && status.Ledger.Storing.Setback != nil && status.Reason != ""
}

func cancelMigration(ctx context.Context, api client.WithWatch, m *v1alpha1.PodMigration, progress *Progress) error {
	if m.Status.Phase.Final() {
		return fmt.Errorf("%s has already ended as %s", m.Name, m.Status.Phase)
	} else if resumeFailed(&m.Status) {
		return fmt.Errorf("pod %s could not be resumed, and a cancellation does not change that; to try again: kubectl drover resume -n %s %[1]s", m.Status.TargetPod, m.Namespace)
	}
	if err := markCancelled(ctx, api, m); err != nil {
		return err
	}
	status, err := followUntil(ctx, api, m, progress.show, resumeFailed)
	progress.settle()
	switch {
	case errors.Is(err, errDeleted), err == nil && status.Reason == v1alpha1.ReasonCancelled:
		progress.line(fmt.Sprintf("%s is cancelled, and pod %s was not moved", m.Name, m.Spec.PodName))
		return nil
	case err != nil:
		return fmt.Errorf("stopped watching (%w), but the cancellation stands", err)
	case resumeFailed(status):
		return fmt.Errorf("%s: %s", status.Reason, printable(status.Message))
	case status.Phase == v1alpha1.PhaseSucceeded && status.FromStore() && m.Spec.FromSnapshot == "":
		progress.line(printable(status.Message)) // To cancel a suspension is to let the pod run on.
		return nil
	case status.Phase == v1alpha1.PhaseSucceeded && status.Snapshot != "":
		return fmt.Errorf("too late: %s", printable(status.Message))
	case status.Phase == v1alpha1.PhaseSucceeded:
		return fmt.Errorf("too late: %s has moved to pod %s on %s", m.Spec.PodName, status.TargetPod, status.TargetNode)
	}
	return fmt.Errorf("%s failed before it could be cancelled: %s: %s", m.Name, status.Reason, printable(status.Message))
}
