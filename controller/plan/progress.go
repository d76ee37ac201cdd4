package plan

import (
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// progressInterval keeps a copy from having its status written with each report.
const progressInterval = 5 * time.Second

func (d *decider) timeout() time.Duration {
	return time.Duration(d.Migration.Spec.TimeoutSeconds) * time.Second
}

func (d *decider) noteProgress() {
	sent := d.status.CurrentSource().SentBytes
	if d.status.Phase == v1alpha1.PhaseCopying && sent > d.ledger.SentBytes && d.Now.Sub(d.status.LastProgress()) >= min(progressInterval, d.timeout()/4) {
		d.ledger.SentBytes, d.ledger.ProgressAt = sent, new(metav1.NewMicroTime(d.Now))
	}
	if beats := d.status.CurrentSource().Beats; d.status.Phase == v1alpha1.PhasePreflight && beats > 0 && beats != d.ledger.Beats {
		d.ledger.Beats, d.ledger.ProgressAt = beats, new(metav1.NewMicroTime(d.Now))
		d.setDeadline()
	}
	d.followProgress()
}

// followProgress puts off the deadline of an evacuation.
func (d *decider) followProgress() {
	if !d.Migration.Spec.Evacuate || d.status.Phase == "" || d.status.Phase.Final() {
		return
	}
	d.allowUntil(d.status.StallsAt(d.timeout()))
	if d.status.Phase == v1alpha1.PhaseCopying && d.status.Reservation != nil && !d.status.Sequential {
		d.reserveOwner(d.status.Deadline.Add(patience))
	}
}

func (d *decider) late() bool {
	if d.ledger.QueuedSince != nil {
		return d.overdue() || d.Migration.Spec.Evacuate && !d.StallsAt.IsZero() && !d.Now.Before(d.StallsAt)
	}
	return d.overdue() || !d.Now.Before(d.status.Deadline.Time)
}

// overdue reports whether spec.deadline has passed.
func (d *decider) overdue() bool {
	deadline := d.Migration.Spec.Deadline
	return deadline != nil && !d.Now.Before(deadline.Time)
}

// allowance names the time that has run out, and the setting that it came from.
func (d *decider) allowance() string {
	text := fmt.Sprintf("the %d seconds allowed", d.Migration.Spec.TimeoutSeconds)
	if d.overdue() {
		text = "the time until " + d.Migration.Spec.Deadline.UTC().Format(time.RFC3339)
	} else if d.Migration.Spec.Evacuate {
		text += " without progress"
	}
	if setting := d.Migration.Annotations[v1alpha1.AnnotationLimitedBy]; setting != "" {
		text += " (" + setting + ")"
	}
	return text
}
