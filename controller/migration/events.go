package migration

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
)

// maxEventNote is the API server's limit, in bytes.
const maxEventNote = 1024

// announce emits an event for each change of phase or of reason.
func (r *Reconciler) announce(ctx context.Context, before *v1alpha1.PodMigrationStatus, migration *v1alpha1.PodMigration) {
	status := &migration.Status
	newReason := status.Reason != "" && status.Reason != before.Reason
	if migration.Spec.DryRun || !newReason && (status.Phase == before.Phase || status.Phase == v1alpha1.PhasePending || status.Phase == v1alpha1.PhaseQueued) {
		return
	}
	kind, reason, note := corev1.EventTypeNormal, string(status.Phase), status.Message
	switch {
	case status.Phase == v1alpha1.PhaseSucceeded && status.Snapshot != "":
	case status.Phase == v1alpha1.PhaseSucceeded && status.Strategy == v1alpha1.StrategyLive:
		note = fmt.Sprintf("Moved live to %s on %s with a pause of %d ms. %s", status.TargetPod, status.TargetNode, status.FrozenMilliseconds, note)
	case status.Phase == v1alpha1.PhaseSucceeded:
		note = fmt.Sprintf("Handed off to %s on %s. %s", status.TargetPod, status.TargetNode, note)
	case status.Reason.Info().Recourse == v1alpha1.RecourseWait:
		reason = string(status.Reason)
	case status.Phase == v1alpha1.PhaseFailed, newReason:
		kind, reason = corev1.EventTypeWarning, string(status.Reason)
	case status.Phase == v1alpha1.PhaseUndoing:
		kind = corev1.EventTypeWarning
	}
	log.FromContext(ctx).Info(note, "phase", status.Phase, "strategy", status.Strategy, "attempt", status.Attempt, "reason", status.Reason)
	note = strings.ToValidUTF8(note[:min(len(note), maxEventNote)], "")
	r.events.Eventf(migration, nil, kind, reason, string(status.Phase), "%s", note)
}
