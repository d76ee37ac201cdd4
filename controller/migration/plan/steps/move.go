package steps

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
)

const (
	// MaxAttempts bounds the attempts of each strategy that may end in a fault.
	MaxAttempts = 3
	// Patience bounds each wait that a dead node or agent could make endless.
	Patience = 30 * time.Second
	// ReservationPatience is how long the API server is given to enforce a reservation.
	ReservationPatience = 10 * time.Second
	// ownerLag is how long a controller is given to notice the pod that it was handed.
	ownerLag = time.Second
)

// Move is the decision that is being made, which every workflow writes to.
type Move struct {
	observed.Facts
	Action action.Action
	Pod    *corev1.Pod
}

// Enter begins a phase, with no step.
func (m *Move) Enter(phase v1alpha1.Phase) {
	m.Status.Phase, m.Ledger.Unplaced = phase, false
	m.Step("")
}

// Step begins a part of the phase, and its clock.
func (m *Move) Step(step v1alpha1.Step) {
	m.Ledger.Step, m.Ledger.Since = step, metav1.NewMicroTime(m.Now)
}

// Sayf sets the message. After a fallback, that begins with why the move is not live.
func (m *Move) Sayf(format string, args ...any) {
	m.Status.Message = fmt.Sprintf(format, args...)
	if len(m.Status.Problems) > 0 {
		m.Status.Message = strings.TrimSpace(m.Status.Problems[0].Explain() + " " + m.Status.Message)
	}
}

// NoteSource keeps what Finishing needs to know of the old pod, which may be gone by then.
func (m *Move) NoteSource() {
	if m.Source == nil || m.Holds(m.Source) {
		return
	}
	m.Ledger.Owners, m.Ledger.APIClient = m.Source.OwnerReferences, m.Ledger.APIClient || m.Status.CurrentSource().APIClient
	m.Ledger.DeletionCost = m.Source.Annotations[corev1.PodDeletionCost]
	if m.Source.DeletionTimestamp == nil {
		m.Ledger.SourceGated = v1alpha1.PodHas(m.Source, corev1.ContainersReady) && !v1alpha1.PodHas(m.Source, corev1.PodReady)
	}
	// This only ever turns true: while the pod is frozen, its agent passes its probes.
	if m.Source.DeletionTimestamp == nil && !v1alpha1.PodHas(m.Source, corev1.ContainersReady) {
		m.Ledger.SourceUnready = true
	}
}

// ReserveOwner keeps the pod's controller from making a spare while it has a pod too few.
// The time limit lets it scale again if this controller dies meanwhile.
func (m *Move) ReserveOwner(until time.Time) {
	// A pod that keeps its name has its place reserved throughout.
	if owner, kind := preflight.Controller(m.Ledger.Owners); !kind.Empty() && !m.Ledger.Sequence.KeepName && !m.Migration.Renames() {
		m.Status.Reservation = &v1alpha1.Reservation{OwnerUID: owner.UID, Until: wholeSeconds(until)}
	}
}

// ReservePlace is for a sequential move or an interim pod, and has no time limit: a pod that
// started cold would take the name, and write to the volumes that the program expects to find unchanged.
func (m *Move) ReservePlace() {
	m.Status.Reservation = &v1alpha1.Reservation{}
	if m.Ledger.Sequence.KeepName {
		m.Status.Reservation.PodName = m.Migration.Spec.PodName
	}
	// A StatefulSet can fill the gap only under that name, and may go on with its other pods.
	if owner, kind := preflight.Controller(m.Ledger.Owners); kind != preflight.KindStatefulSet {
		m.Status.Reservation.OwnerUID = owner.UID
	}
	if *m.Status.Reservation == (v1alpha1.Reservation{}) {
		m.Status.Reservation = nil
	}
}

// ReleaseReservation lets it lapse once the owner has had time to notice its pod.
func (m *Move) ReleaseReservation() {
	soon := wholeSeconds(m.Now.Add(ownerLag))
	if r := m.Status.Reservation; r != nil && (r.Until == nil || soon.Before(r.Until)) {
		r.Until = soon
	}
}
