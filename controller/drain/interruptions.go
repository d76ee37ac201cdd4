package drain

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// creationLag lets the drains of a chain be created from the last to the first.
const creationLag = 30 * time.Second

// awaitEarlier reports whether spec.after keeps the drain from beginning, for now or for good.
func (r *Reconciler) awaitEarlier(ctx context.Context, drain *v1alpha1.NodeDrain) (bool, error) {
	var earlier v1alpha1.NodeDrain
	switch err := r.API.Get(ctx, client.ObjectKey{Name: drain.Spec.After}, &earlier); {
	case client.IgnoreNotFound(err) != nil || earlier.Status.Phase == v1alpha1.PhaseSucceeded:
		return false, err
	case err == nil && !earlier.Status.Phase.Final(), err != nil && time.Since(drain.CreationTimestamp.Time) < creationLag:
		return true, r.store(ctx, drain, v1alpha1.NodeDrainStatus{Phase: v1alpha1.PhasePending, Message: "Waiting for NodeDrain " + drain.Spec.After + " to succeed."})
	}
	return true, r.store(ctx, drain, v1alpha1.NodeDrainStatus{
		Phase: v1alpha1.PhaseFailed, Reason: v1alpha1.DrainEarlierFailed, CompletionTime: new(metav1.Now()),
		Message: fmt.Sprintf("NodeDrain %s has failed or is gone, so node %s was left as it was.", drain.Spec.After, drain.Spec.NodeName),
	})
}

// cancel ends a drain once its moves have ended, and records what came of them.
func (r *Reconciler) cancel(ctx context.Context, drain *v1alpha1.NodeDrain, node *corev1.Node) error {
	world, err := r.observe(ctx, drain, node)
	var all v1alpha1.PodMigrationList // The cache may lack the latest.
	if err := errors.Join(err, r.API.List(ctx, &all)); err != nil {
		return err
	}
	world.Migrations = all.Items
	d := &decider{World: world, Decision: Decision{Status: *drain.Status.DeepCopy()}, spec: &drain.Spec}
	d.follow()
	d.Status.Message = "Cancelling the moves that are under way."
	underWay := false
	for _, m := range all.Items {
		if !metav1.IsControlledBy(&m, drain) || m.Status.Over() || m.Status.InStore() || m.Status.LacksName() {
			continue
		}
		if underWay = true; !m.Cancelled() {
			before := m.DeepCopy()
			metav1.SetMetaDataAnnotation(&m.ObjectMeta, v1alpha1.AnnotationCancel, "true")
			err = errors.Join(err, client.IgnoreNotFound(r.API.Patch(ctx, &m, client.MergeFrom(before))))
		}
	}
	if !underWay {
		err = letGo(ctx, r.API, node, drain, true)
		d.end(v1alpha1.DrainCancelled, "The drain was cancelled with %s.", d.tally())
	}
	if err != nil {
		return err
	}
	return r.store(ctx, drain, d.Status)
}
