package plan

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const (
	// reservationPatience is how long the API server is given to enforce a reservation.
	reservationPatience = 10 * time.Second
	// ownerLag is how long a controller is given to notice the pod that it was handed.
	ownerLag = time.Second
)

// AwaitsReservation reports whether the next decision needs World.Unreserved.
func AwaitsReservation(status *v1alpha1.PodMigrationStatus) bool {
	return status.Reservation != nil && (status.Ledger.Step == v1alpha1.StepReserving || status.Ledger.Step == v1alpha1.StepAdopting && !status.Sequential)
}

// reserveOwner keeps the pod's controller from making a spare while it has a pod too few.
// The time limit lets it scale again if this controller dies meanwhile.
func (d *decider) reserveOwner(until time.Time) {
	if owner, kind := preflight.Controller(d.ledger.Owners); !kind.Empty() {
		d.status.Reservation = &v1alpha1.Reservation{OwnerUID: owner.UID, Until: wholeSeconds(until)}
	}
}

// reservePlace is for a sequential move, and has no time limit: a pod that started
// cold would write to the volumes that the checkpoint expects to find unchanged.
func (d *decider) reservePlace() {
	d.status.Reservation = &v1alpha1.Reservation{}
	if d.ledger.Sequence.KeepName {
		d.status.Reservation.PodName = d.Migration.Spec.PodName
	}
	// A StatefulSet can fill the gap only under that name, and may go on with its other pods.
	if owner, kind := preflight.Controller(d.ledger.Owners); kind != preflight.KindStatefulSet {
		d.status.Reservation.OwnerUID = owner.UID
	}
	if *d.status.Reservation == (v1alpha1.Reservation{}) {
		d.status.Reservation = nil
	}
}

func (d *decider) releaseReservation() {
	soon := wholeSeconds(d.Now.Add(ownerLag))
	if r := d.status.Reservation; r != nil && (r.Until == nil || soon.Before(r.Until)) {
		r.Until = soon
	}
}
