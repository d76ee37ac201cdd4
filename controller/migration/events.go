package migration

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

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
	if migration.Spec.DryRun || migration.Status.Ledger.Standby.Call != nil || !newReason && (status.Phase == before.Phase || status.Phase == v1alpha1.PhasePending || status.Phase == v1alpha1.PhaseQueued) {
		return
	}
	kind, reason, note := corev1.EventTypeNormal, string(status.Phase), status.Message
	switch {
	case status.Phase == v1alpha1.PhaseSucceeded && (status.Snapshot != "" || status.Failover != nil):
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
	r.emit(migration, nil, kind, reason, status.Phase, note)
	if status.Phase.Final() && status.Phase != before.Phase && !migration.Renames() {
		r.tellPod(migration)
	}
}

func (r *Reconciler) emit(about, related runtime.Object, kind, reason string, phase v1alpha1.Phase, note string) {
	r.events.Eventf(about, related, kind, reason, string(phase), "%s", strings.ToValidUTF8(note[:min(len(note), maxEventNote)], ""))
}

// tellPod puts how a migration ended where people look, and where it outlasts the PodMigration.
func (r *Reconciler) tellPod(m *v1alpha1.PodMigration) {
	status := &m.Status
	kind, reason, note := story(m)
	pod := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: m.Namespace, Name: m.Spec.PodName, UID: status.SourcePodUID}
	if m.Moved() {
		pod.Name, pod.UID = status.TargetPod, status.TargetPodUID
	} else if pod.UID == "" {
		pod.UID = ptr.Deref(status.Workload, v1alpha1.Workload{}).PodUID
	}
	if reason == "" || pod.UID == "" {
		return
	}
	r.emit(pod, m, kind, reason, status.Phase, note)
	if owner := status.Workload; m.Moved() && owner != nil && owner.UID != "" {
		r.emit(&corev1.ObjectReference{APIVersion: owner.APIVersion, Kind: owner.Kind, Namespace: m.Namespace, Name: owner.Name, UID: owner.UID}, m, kind, reason, status.Phase, note)
	}
}

// story has no reason if there is nothing to tell.
func story(m *v1alpha1.PodMigration) (kind, reason, note string) {
	status := &m.Status
	route := fmt.Sprintf("from node %s to pod %s on node %s (PodMigration %s)", status.SourceNode, status.TargetPod, status.TargetNode, m.Name)
	switch {
	case m.StandsBy() && m.Replaceable():
		return "", "", ""
	case m.StandsBy():
		return corev1.EventTypeWarning, "StandbyFailed", "The pod has no standby. " + status.Message
	case status.Reason == v1alpha1.ReasonCancelled:
		return corev1.EventTypeNormal, "MigrationCancelled", fmt.Sprintf("PodMigration %s was cancelled, and the pod was left where it was.", m.Name)
	case status.Phase == v1alpha1.PhaseFailed:
		return corev1.EventTypeWarning, "MigrationFailed", fmt.Sprintf("PodMigration %s failed for %s. %s", m.Name, status.Reason, status.Message)
	case !m.Moved():
		return corev1.EventTypeNormal, "Snapshotted", status.Message
	case status.Failover != nil:
		return corev1.EventTypeWarning, "FailedOver", fmt.Sprintf("Pod %s failed over %s. %s", m.Spec.PodName, route, status.Message)
	case status.FromStore():
		return corev1.EventTypeNormal, "Resumed", fmt.Sprintf("Pod %s resumed on node %s from PodSnapshot %s (PodMigration %s).", status.TargetPod, status.TargetNode, status.Snapshot, m.Name)
	case status.Strategy == v1alpha1.StrategyLive:
		return corev1.EventTypeNormal, "Migrated", fmt.Sprintf("Pod %s moved live %s, with a pause of %d ms.", m.Spec.PodName, route, status.FrozenMilliseconds)
	case status.Ledger.Order == v1alpha1.OrderHook || status.Ledger.Order == v1alpha1.OrderSuccessor:
		return corev1.EventTypeNormal, "Migrated", fmt.Sprintf("Pod %s was handed off %s. Its memory and files were not kept, but for what its hook handed over.", m.Spec.PodName, route)
	}
	return corev1.EventTypeNormal, "Migrated", fmt.Sprintf("Pod %s was handed off %s. Its memory and files were not kept.", m.Spec.PodName, route)
}
