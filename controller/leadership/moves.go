package leadership

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

type migration = v1alpha1.PodMigration

func (d *decider) migration(matches func(*migration) bool) *migration {
	for i := range d.Migrations {
		if m := &d.Migrations[i]; !m.Spec.DryRun && matches(m) {
			return m
		}
	}
	return nil
}

func live(m *migration) bool { return m.Status.Strategy == v1alpha1.StrategyLive }

func resumed(m *migration) bool {
	return live(m) && (m.Status.CurrentTarget().State == v1alpha1.TargetResumed || m.Status.CurrentSource().State == v1alpha1.SourceMoved)
}

// begun reports whether the attempt has got its turn.
func begun(m *migration) bool { return m.Moving() && m.Status.TargetPod != "" }

// moving reports whether a live move may be why the pod is silent, or gone.
func (d *decider) moving(pod types.UID) bool {
	return d.migration(func(m *migration) bool {
		preparing := m.Status.Phase == v1alpha1.PhaseScheduling || m.Status.Phase == v1alpha1.PhaseParking
		return live(m) && begun(m) && !preparing && !m.Status.AwaitsName() && !m.Status.InStore() && (m.Status.SourcePodUID == pod || m.Status.TargetPodUID == pod)
	}) != nil
}

// inTransit reports whether the pod is a live move's second face of a member.
func (d *decider) inTransit(pod *corev1.Pod) bool {
	return d.migration(func(m *migration) bool {
		target := m.Status.TargetPodUID == pod.UID || replacement.MadeFor(pod, m) && m.Status.SourcePodUID != pod.UID
		return live(m) && m.Moving() && (target && !m.Status.Retiring() || m.Status.SourcePodUID == pod.UID && resumed(m))
	}) != nil
}

// beingReplaced reports whether a migration is about to stop or to freeze the pod.
func (d *decider) beingReplaced(pod *corev1.Pod) bool {
	return d.migration(func(m *migration) bool { return begun(m) && m.Status.SourcePodUID == pod.UID }) != nil
}

// followMove passes the role to the pod in which the leader's program now runs. Until that
// can serve, the old address forwards, so the label stays where it is.
func (d *decider) followMove() {
	m := d.migration(func(m *migration) bool { return m.Status.SourcePodUID == d.status.Leader.UID && resumed(m) })
	if m == nil {
		return
	}
	old, moved := d.member(d.status.Leader), d.member(&v1alpha1.Member{UID: m.Status.TargetPodUID})
	if moved != nil && (old == nil || old.DeletionTimestamp != nil || d.claims(moved) && v1alpha1.PodHas(moved, corev1.PodReady)) {
		d.status.Leader, d.status.Since = memberOf(moved), nil
	}
}

func (d *decider) switching() bool {
	return d.status.Switchover != nil && d.status.Switchover.Phase == v1alpha1.PhasePending
}

// beginSwitchover asks the leader to step down if a migration waits for that, and another member could lead.
func (d *decider) beginSwitchover(leader *corev1.Pod) {
	m := d.migration(func(m *migration) bool {
		return m.Moving() && m.Status.SourcePodUID == leader.UID && m.Status.Reason == v1alpha1.ReasonSteppingDown
	})
	if last := d.status.Switchover; m == nil || last != nil && last.Migration == m.UID && last.Phase == v1alpha1.PhaseFailed {
		return
	}
	if slices.ContainsFunc(d.eligible(), func(pod *corev1.Pod) bool { return pod != leader }) {
		d.status.Switchover = &v1alpha1.Switchover{Migration: m.UID, From: *memberOf(leader), Phase: v1alpha1.PhasePending}
		d.ask(leader)
	}
}

// steppingDown waits for the answer too: until it, the leader may be handing its last writes over.
func (d *decider) steppingDown(leader *corev1.Pod) {
	text, status := d.answer(leader)
	late := d.passed(d.status.Call.Deadline.Time)
	switch {
	case status == "" && !late:
	case d.role(leader) == corev1.ConditionFalse:
		d.vacate(leader, "has stepped down")
	case status == corev1.ConditionFalse || late:
		d.status.Call, d.status.Switchover.Phase = nil, v1alpha1.PhaseFailed
		d.status.Switchover.Message = leader.Name + " did not step down: " + text
		d.eventf(leader, corev1.EventTypeWarning, string(v1alpha1.ReasonStepDownFailed), "%s", d.status.Switchover.Message)
	}
}
