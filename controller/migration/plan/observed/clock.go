package observed

import (
	"fmt"
	"time"

	"drover.dev/drover/api/v1alpha1"
)

// Waited reports whether the phase, or its step, has lasted so long.
func (f *Facts) Waited(duration time.Duration) bool {
	return !f.Now.Before(f.Ledger.Since.Add(duration))
}

// Timeout is spec.timeoutSeconds.
func (f *Facts) Timeout() time.Duration {
	return time.Duration(f.Migration.Spec.TimeoutSeconds) * time.Second
}

// Late reports whether the attempt is out of time. A wait for its turn counts only once that has stalled.
func (f *Facts) Late() bool {
	if f.Ledger.Standby.FailingOver {
		return false // To give up would lose the only copy.
	} else if f.Ledger.QueuedSince != nil {
		return f.overdue() || f.Migration.Spec.Evacuate && !f.StallsAt.IsZero() && !f.Now.Before(f.StallsAt)
	}
	return f.overdue() || !f.Now.Before(f.Status.Deadline.Time)
}

// overdue reports whether spec.deadline has passed.
func (f *Facts) overdue() bool {
	deadline := f.Migration.Spec.Deadline
	return deadline != nil && !f.Now.Before(deadline.Time)
}

// Allowance names the time that has run out, and the setting that it came from.
func (f *Facts) Allowance() string {
	text := fmt.Sprintf("the %d seconds allowed", f.Migration.Spec.TimeoutSeconds)
	if f.overdue() {
		text = "the time until " + f.Migration.Spec.Deadline.UTC().Format(time.RFC3339)
	} else if f.Migration.Spec.Evacuate {
		text += " without progress"
	}
	if setting := f.Migration.Annotations[v1alpha1.AnnotationLimitedBy]; setting != "" {
		text += " (" + setting + ")"
	}
	return text
}
