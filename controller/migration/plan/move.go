package plan

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const (
	// reservationPatience is how long the API server is given to enforce a reservation.
	reservationPatience = 10 * time.Second
	// ownerLag is how long a controller is given to notice the pod that it was handed.
	ownerLag = time.Second
)

// move is the decision that is being made, which every workflow writes to.
type move struct {
	facts
	action Action
	pod    *corev1.Pod
}

func (m *move) enter(phase v1alpha1.Phase) {
	m.status.Phase, m.ledger.Unplaced = phase, false
	m.step("")
}

func (m *move) step(step v1alpha1.Step) {
	m.ledger.Step, m.ledger.Since = step, metav1.NewMicroTime(m.Now)
}

// sayf sets the message. After a fallback, that begins with why the move is not live.
func (m *move) sayf(format string, args ...any) {
	m.status.Message = fmt.Sprintf(format, args...)
	if len(m.status.Problems) > 0 {
		m.status.Message = strings.TrimSpace(m.status.Problems[0].Explain() + " " + m.status.Message)
	}
}

// noteSource keeps what Finishing needs to know of the old pod, which may be gone by then.
func (m *move) noteSource() {
	if m.Source == nil || m.holds(m.Source) {
		return
	}
	m.ledger.Owners, m.ledger.APIClient = m.Source.OwnerReferences, m.ledger.APIClient || m.status.CurrentSource().APIClient
	m.ledger.DeletionCost = m.Source.Annotations[corev1.PodDeletionCost]
	if m.Source.DeletionTimestamp == nil {
		m.ledger.SourceGated = v1alpha1.PodHas(m.Source, corev1.ContainersReady) && !v1alpha1.PodHas(m.Source, corev1.PodReady)
	}
	// This only ever turns true: while the pod is frozen, its agent passes its probes.
	if m.Source.DeletionTimestamp == nil && !v1alpha1.PodHas(m.Source, corev1.ContainersReady) {
		m.ledger.SourceUnready = true
	}
}

// reserveOwner keeps the pod's controller from making a spare while it has a pod too few.
// The time limit lets it scale again if this controller dies meanwhile.
func (m *move) reserveOwner(until time.Time) {
	// A pod that keeps its name has its place reserved throughout.
	if owner, kind := preflight.Controller(m.ledger.Owners); !kind.Empty() && !m.ledger.Sequence.KeepName && !m.Migration.Renames() {
		m.status.Reservation = &v1alpha1.Reservation{OwnerUID: owner.UID, Until: wholeSeconds(until)}
	}
}

// reservePlace is for a sequential move or an interim pod, and has no time limit: a pod that
// started cold would take the name, and write to the volumes that the program expects to find unchanged.
func (m *move) reservePlace() {
	m.status.Reservation = &v1alpha1.Reservation{}
	if m.ledger.Sequence.KeepName {
		m.status.Reservation.PodName = m.Migration.Spec.PodName
	}
	// A StatefulSet can fill the gap only under that name, and may go on with its other pods.
	if owner, kind := preflight.Controller(m.ledger.Owners); kind != preflight.KindStatefulSet {
		m.status.Reservation.OwnerUID = owner.UID
	}
	if *m.status.Reservation == (v1alpha1.Reservation{}) {
		m.status.Reservation = nil
	}
}

func (m *move) releaseReservation() {
	soon := wholeSeconds(m.Now.Add(ownerLag))
	if r := m.status.Reservation; r != nil && (r.Until == nil || soon.Before(r.Until)) {
		r.Until = soon
	}
}

// AwaitsReservation reports whether the next decision needs World.Unreserved.
func AwaitsReservation(status *v1alpha1.PodMigrationStatus) bool {
	return status.Reservation != nil && (status.Ledger.Step == v1alpha1.StepReserving || status.Ledger.Step == v1alpha1.StepAdopting && !status.Sequential)
}

// progressInterval keeps a copy from having its status written with each report.
const progressInterval = 5 * time.Second

// deadline keeps status.deadline.
type deadline struct{ *move }

func (d deadline) restart() {
	d.allowUntil(d.Now.Add(d.timeout()))
}

func (d deadline) allowUntil(deadline time.Time) {
	d.status.Deadline = wholeSeconds(deadline)
	if latest := d.Migration.Spec.Deadline; latest != nil && latest.Before(d.status.Deadline) {
		d.status.Deadline = latest
	}
}

func (d deadline) noteProgress() {
	sent := d.status.CurrentSource().SentBytes
	if d.status.Phase == v1alpha1.PhaseCopying && sent != d.ledger.SentBytes && d.Now.Sub(d.status.LastProgress()) >= min(progressInterval, d.timeout()/4) {
		d.ledger.SentBytes, d.ledger.ProgressAt = sent, new(metav1.NewMicroTime(d.Now))
	}
	if beats := d.status.CurrentSource().Beats; d.status.Phase == v1alpha1.PhasePreflight && beats > 0 && beats != d.ledger.Beats {
		d.ledger.Beats, d.ledger.ProgressAt = beats, new(metav1.NewMicroTime(d.Now))
		d.restart()
	}
	d.followProgress()
}

// followProgress puts off the deadline of an evacuation.
func (d deadline) followProgress() {
	if !d.Migration.Spec.Evacuate || d.status.Phase == "" || d.status.Phase.Final() {
		return
	}
	d.allowUntil(d.status.StallsAt(d.timeout()))
	if d.status.Phase == v1alpha1.PhaseCopying && d.status.Reservation != nil && !d.status.Sequential {
		d.reserveOwner(d.status.Deadline.Add(patience))
	}
}

// leaveQueue gives back the time that was spent waiting, if any was.
func (d deadline) leaveQueue() {
	if since := d.ledger.QueuedSince; since != nil {
		d.ledger.ProgressAt = new(metav1.NewMicroTime(d.Now))
		d.allowUntil(d.status.Deadline.Add(d.Now.Sub(since.Time)))
	} else if d.status.Phase != v1alpha1.PhaseQueued {
		return
	}
	d.ledger.QueuedSince, d.status.Reason = nil, ""
	if len(d.status.Problems) > 0 {
		d.status.Reason = d.status.Problems[0].Reason
	}
}

// wholeSeconds rounds up, since the API keeps no more.
func wholeSeconds(t time.Time) *metav1.Time {
	return new(metav1.NewTime(t.Add(time.Second - 1).Truncate(time.Second)))
}
