package steps

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// progressInterval keeps a copy from having its status written with each report.
const progressInterval = 5 * time.Second

// Deadline keeps status.deadline.
type Deadline struct{ *Move }

// Restart allows the whole timeout again.
func (d Deadline) Restart() {
	d.allowUntil(d.Now.Add(d.Timeout()))
}

func (d Deadline) allowUntil(deadline time.Time) {
	d.Status.Deadline = wholeSeconds(deadline)
	if latest := d.Migration.Spec.Deadline; latest != nil && latest.Before(d.Status.Deadline) {
		d.Status.Deadline = latest
	}
}

// NoteProgress takes what the source has reported as a sign of life.
func (d Deadline) NoteProgress() {
	sent := d.Status.CurrentSource().SentBytes
	if d.Status.Phase == v1alpha1.PhaseCopying && sent != d.Ledger.SentBytes && d.Now.Sub(d.Status.LastProgress()) >= min(progressInterval, d.Timeout()/4) {
		d.Ledger.SentBytes, d.Ledger.ProgressAt = sent, new(metav1.NewMicroTime(d.Now))
	}
	if beats := d.Status.CurrentSource().Beats; d.Status.Phase == v1alpha1.PhasePreflight && beats > 0 && beats != d.Ledger.Beats {
		d.Ledger.Beats, d.Ledger.ProgressAt = beats, new(metav1.NewMicroTime(d.Now))
		d.Restart()
	}
	d.FollowProgress()
}

// FollowProgress puts off the deadline of an evacuation.
func (d Deadline) FollowProgress() {
	if !d.Migration.Spec.Evacuate || d.Status.Phase == "" || d.Status.Phase.Final() {
		return
	}
	d.allowUntil(d.Status.StallsAt(d.Timeout()))
	if d.Status.Phase == v1alpha1.PhaseCopying && d.Status.Reservation != nil && !d.Status.Sequential {
		d.ReserveOwner(d.Status.Deadline.Add(Patience))
	}
}

// LeaveQueue gives back the time that was spent waiting, if any was.
func (d Deadline) LeaveQueue() {
	if since := d.Ledger.QueuedSince; since != nil {
		d.Ledger.ProgressAt = new(metav1.NewMicroTime(d.Now))
		d.allowUntil(d.Status.Deadline.Add(d.Now.Sub(since.Time)))
	} else if d.Status.Phase != v1alpha1.PhaseQueued {
		return
	}
	d.Ledger.QueuedSince, d.Status.Reason = nil, ""
	if len(d.Status.Problems) > 0 {
		d.Status.Reason = d.Status.Problems[0].Reason
	}
}

// wholeSeconds rounds up, since the API keeps no more.
func wholeSeconds(t time.Time) *metav1.Time {
	return new(metav1.NewTime(t.Add(time.Second - 1).Truncate(time.Second)))
}
