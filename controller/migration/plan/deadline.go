package plan

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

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
	if d.status.Phase == v1alpha1.PhaseCopying && sent > d.ledger.SentBytes && d.Now.Sub(d.status.LastProgress()) >= min(progressInterval, d.timeout()/4) {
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
