package cli

import (
	"context"
	"errors"
	"fmt"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// Cancel deletes an unfinished migration, and waits to tell what came of that. It returns an error if it came too late.
func Cancel(ctx context.Context, api client.WithWatch, m *v1alpha1.PodMigration, progress *Progress) error {
	if m.Status.Phase.Final() {
		return fmt.Errorf("%s has already ended as %s", m.Name, m.Status.Phase)
	}
	if err := api.Delete(ctx, m, client.Preconditions{UID: &m.UID}); err != nil {
		return err
	}
	status, err := follow(ctx, api, m, progress.show)
	progress.settle()
	switch {
	case errors.Is(err, errDeleted), err == nil && status.Reason == v1alpha1.ReasonCancelled:
		progress.line(fmt.Sprintf("%s is cancelled, and pod %s was not moved", m.Name, m.Spec.PodName))
		return nil
	case err != nil:
		return fmt.Errorf("stopped watching (%w), but the cancellation stands", err)
	case status.Phase == v1alpha1.PhaseSucceeded:
		return fmt.Errorf("too late: %s has moved to pod %s on %s", m.Spec.PodName, status.TargetPod, status.TargetNode)
	}
	return fmt.Errorf("%s failed before it could be cancelled: %s: %s", m.Name, status.Reason, printable(status.Message))
}
