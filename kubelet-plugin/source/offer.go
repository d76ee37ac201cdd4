package source

import (
	"context"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
)

// offerPatience is how long a frozen pod waits for the controller to take its checkpoint.
const offerPatience = 15 * time.Second

// offer is that of a stored checkpoint to the controller.
type offer struct {
	*books
	peer Peer
	// since is when it was first made.
	since time.Time
}

// make tries once to learn whether the controller takes the checkpoint. To take
// the offer back it reports Undone, which the API server refuses once the controller has
// begun the next attempt. So a controller that is down leaves no pod frozen. The offer of a
// salvaged checkpoint stands, since its pod cannot run on.
func (o *offer) make(ctx context.Context) commit.SourceEvent {
	if o.since.IsZero() {
		o.since = time.Now()
	}
	if o.cannotCommit == nil && time.Since(o.since) > offerPatience {
		o.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNodeError, "the controller did not take the stored checkpoint within %s", offerPatience)
	}
	report := o.withTraffic(o.report, o.peer)
	report.State = v1alpha1.SourceStored
	if o.record.Deleted {
		report.Problems = []v1alpha1.Problem{*o.record.Problem}
	} else if o.cannotCommit != nil {
		report.State, report.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*o.cannotCommit}
	}
	_ = attempt.PublishOnce(ctx, o.Handle, report) // What counts is what is read back.

	waiting, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = o.Cluster.Await(waiting, func() bool { _, known := orders.Taken(o.Latest(), o.Number); return known })
	m, err := o.Fetch(ctx)
	givenBack, known := orders.Taken(m, o.Number)
	switch {
	case err == nil && m == nil:
		// No other copy can have run while this pod exists, and one that is deleted has no use for a thaw.
		if o.podDeleted() {
			return commit.HeardTaken
		}
		givenBack = v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the PodMigration is gone")
	case !known:
		<-waiting.Done()
		return commit.NoAnswer
	case givenBack == nil:
		return commit.HeardTaken
	}
	o.record.Problem = givenBack
	return commit.HeardAborted
}
