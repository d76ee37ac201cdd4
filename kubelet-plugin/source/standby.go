package source

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
)

const (
	// A standby's source rests for restFactor times as long as a round or a pause has taken, within these bounds.
	restFactor          = 4
	leastRest, mostRest = 2 * time.Second, 10 * time.Second
	// freshnessInterval is how often a warm standby's rounds are reported.
	freshnessInterval = 10 * time.Second
	// shortRound leaves too little for another.
	shortRound = 200 * time.Millisecond
	// periodMargin is added to the time that a checkpoint is expected to take.
	periodMargin = 500 * time.Millisecond
	// maxFailedDumps in a row end a standby, since the passes for each of them wait on its disk.
	maxFailedDumps = 20
	// pulseInterval is how exactly a standby knows when its source fell silent.
	pulseInterval = 500 * time.Millisecond
)

// feeder keeps a standby up with its pod, for as long as the migration stays in that phase.
type feeder struct {
	*copier
	link      StandbyPeer
	capture   Capture
	migration *v1alpha1.PodMigration
	// standing ends with the phase.
	standing context.Context
}

// standBy returns the migration once it is to move the pod. A round or a checkpoint that is under way is finished first.
func (c *copier) standBy(ctx context.Context, m *v1alpha1.PodMigration, capture Capture) (*v1alpha1.PodMigration, error) {
	standing, end := context.WithCancel(ctx)
	defer end()
	f := feeder{c, c.peer.(StandbyPeer), capture, m, standing}
	f.link.Trickle(true)
	go func() {
		c.Await(standing, func(m *v1alpha1.PodMigration) bool { return m.Status.Phase != v1alpha1.PhaseStandby })
		f.link.Trickle(false)
		end()
	}()
	c.report.State = v1alpha1.SourceCopying
	if err := inOrder(ctx, func(ctx context.Context) error { return c.Network.Reserve(ctx, c.report.Addresses) }, c.introduce); err != nil {
		return nil, err
	}
	feed := f.keepWarm
	if m.Spec.Standby.Period() > 0 {
		feed = f.keepCheckpoint
	}
	if err := inOrder(ctx, feed, f.checkAddresses); err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if problem := objection(c.Handle); problem != nil {
		return nil, problem
	}
	// The report is now of the move alone.
	c.sentBefore, c.report.Pause = f.link.SentBytes(), v1alpha1.PauseReport{}
	c.rounds.Store(0)
	if m = cmp.Or(c.Current(), m); ptr.Deref(m.Terms().VerifyMemory, false) {
		capture.VerifyMemory()
	}
	return m, nil
}

// pulse keeps a standby from resuming its checkpoint while this node lives. It lasts until the attempt's end is
// published, since an abort can be lost.
func (c *copier) pulse(ctx context.Context) (stop func()) {
	return attempt.Every(ctx, pulseInterval, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
		defer cancel()
		_ = c.peer.(StandbyPeer).Pulse(ctx)
	})
}

func (f feeder) rest(until time.Time) {
	select {
	case <-time.After(time.Until(until)):
	case <-f.standing.Done():
	}
}

// show is not insisted on, since another follows.
func (f feeder) show(ctx context.Context) {
	_ = attempt.PublishOnce(ctx, f.Handle, f.withTraffic(f.report, f.link))
}

// round sends what has changed.
func (f feeder) round(ctx context.Context) error {
	began := time.Now()
	if f.spool != nil && f.spool.Bloated() {
		if err := f.capture.Restart(ctx); err != nil {
			return err
		}
	}
	if err := f.capture.Precopy(ctx); err != nil {
		return err
	}
	f.rounds.Add(1)
	f.report.Standby.FedAt = new(metav1.NewTime(began))
	return f.link.Mark(ctx, false)
}

// checkAddresses ends a standby whose program has come to know its address since, as one does that is slow to start.
func (f feeder) checkAddresses(ctx context.Context) error {
	plan, err := f.Network.PlanAddresses(ctx, f.migration, f.object)
	if err == nil && !equality.Semantic.DeepEqual(plan, f.report.Addresses) {
		return v1alpha1.Problemf(v1alpha1.ReasonStandbyDismissed, "the pod needs other addresses kept than when its standby was made")
	}
	return err
}

// fill makes the first round, which can be long.
func (f feeder) fill(ctx context.Context) error {
	stop := f.showProgress(ctx, f.link)
	err := f.round(ctx)
	if stop(); err == nil {
		f.show(ctx)
	}
	return err
}

func (f feeder) keepWarm(ctx context.Context) error {
	err := f.fill(ctx)
	for shown, took := time.Now(), time.Duration(0); err == nil; {
		if f.rest(time.Now().Add(min(max(restFactor*took, leastRest), mostRest))); f.standing.Err() != nil {
			return nil
		}
		began := time.Now()
		if err, took = f.round(ctx), time.Since(began); err == nil && time.Since(shown) >= freshnessInterval {
			shown = time.Now()
			f.show(ctx)
			err = f.checkAddresses(ctx)
		}
	}
	return err
}

// keepCheckpoint begins each checkpoint so that it has arrived before the last is a period old. A pod for which that
// leaves no time runs all the same, and its checkpoints are older.
func (f feeder) keepCheckpoint(ctx context.Context) error {
	if err := f.fill(ctx); err != nil {
		return err
	}
	var usual time.Duration
	for failedDumps := 0; f.standing.Err() == nil; {
		began := time.Now()
		pause, err := f.checkpoint(ctx)
		usual = max(time.Since(began), usual*3/4)
		setback, passes := errors.AsType[*setback](err)
		switch {
		case err == nil:
			failedDumps, f.report.Standby.Setback, f.backlogSince = 0, nil, new(f.link.SentBytes())
			f.report.Standby.CheckpointAt, f.report.Standby.PauseMilliseconds = new(metav1.NewTime(pause.began)), pause.took.Milliseconds()
		case !passes || ctx.Err() != nil || f.Pod.MissingContainer() != "" || failedDumps == maxFailedDumps:
			return err
		default:
			if f.report.Standby.Setback = setback.Problem; setback.afterRounds {
				failedDumps++
			}
			log.FromContext(ctx).Error(err, "Failed to take a checkpoint for the standby")
		}
		if f.show(ctx); f.link.EndPause(ctx, pause.sent) != nil {
			return context.Cause(ctx)
		}
		f.rest(cmp.Or(pause.began, began).Add(max(f.migration.Spec.Standby.Period()-usual*5/4-periodMargin, (1+restFactor)*pause.took)))
	}
	return nil
}

// setback is a failed checkpoint after which the capture can go on.
type setback struct {
	*v1alpha1.Problem
	afterRounds bool
}

func (s *setback) Unwrap() error { return s.Problem }

// briefPause is that of one checkpoint. It is zero if the pod was not frozen.
type briefPause struct {
	began time.Time
	took  time.Duration
	sent  int64
}

// checkpoint is a move that is undone in place of the restore. It calls no hook, and ends no session.
func (f feeder) checkpoint(ctx context.Context) (pause briefPause, err error) {
	if latest := f.Cached(f.record.Pod); latest != nil && !v1alpha1.PodHas(latest, corev1.ContainersReady) {
		return pause, &setback{Problem: v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "the pod is not ready, and would pass its probes while it is frozen")}
	}
	findings, err := f.Pod.Inspect(ctx, f.object)
	if err := cmp.Or(err, objectionTo(findings, f.target)); err != nil {
		return pause, &setback{Problem: v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)}
	}
	if err := f.checkAddresses(ctx); err != nil {
		return pause, err
	}
	lastRound, err := f.catchUp(ctx)
	if err != nil {
		return pause, err
	}
	sending := false
	// A pass that fails leaves the two sides in disagreement.
	send := func(pass func(context.Context) error) func(context.Context) error {
		return func(ctx context.Context) error { err := pass(ctx); sending = err != nil; return err }
	}
	if err = f.approach(ctx); err == nil {
		err = f.pause(ctx, f.capture, lastRound, pauseWork{deliver: send(f.capture.Deliver), store: send(f.sendSummary)})
	}
	pause.began, pause.sent = f.record.FrozenAt, f.report.FrozenSentBytes
	if retryErr := attempt.Retry(ctx, "let the pod run on", func() error { return f.rewind(ctx, &pause) }); retryErr != nil {
		return pause, cmp.Or(err, retryErr)
	}
	f.record.FrozenAt, f.report.FrozenSentBytes, f.record.Connections, f.report.Pause.Steps = time.Time{}, 0, nil, nil
	if endErr := f.link.EndPause(ctx, 0); sending || endErr != nil {
		return pause, cmp.Or(err, endErr)
	} else if err != nil {
		return pause, &setback{v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError), true}
	}
	return pause, f.link.Mark(ctx, true)
}

// catchUp makes rounds for as long as that shortens the pause, and returns how long the last took.
func (f feeder) catchUp(ctx context.Context) (took time.Duration, err error) {
	for before := time.Duration(math.MaxInt64); ; before = took {
		began := time.Now()
		err = f.round(ctx)
		if took = time.Since(began); err != nil || took < shortRound || took > before/2 {
			return took, err
		}
	}
}

// approach does the rest that comes before the freeze. It is brief, since the pod's probes pass meanwhile.
func (f feeder) approach(ctx context.Context) error {
	return inOrder(ctx,
		f.capture.Flush,
		f.introduce,
		func(ctx context.Context) error { return f.Pod.Hold(ctx, f.object, true) },
		func(context.Context) error { return cmp.Or(f.Network.Divert(), f.Network.PrepareLock()) },
		f.capture.Prepare,
		// A restore from this checkpoint would find the peers far ahead.
		func(ctx context.Context) error { return f.Network.Rehearse(ctx, v1alpha1.ConnectionsReset, nil) },
		f.Network.Drain,
	)
}

// rewind unlocks first, since a running program would see its datagrams refused.
func (f feeder) rewind(ctx context.Context, pause *briefPause) error {
	defer f.watch("thaw")()
	if err := errors.Join(f.Network.Unlock(), f.capture.Rewind(ctx)); err != nil {
		return err
	}
	if !pause.began.IsZero() {
		pause.took = time.Since(pause.began)
	}
	// Unlocking once more takes the idle rules away, which would cost each packet until the next checkpoint.
	f.Network.Close()
	return errors.Join(f.Pod.Release(ctx), f.Network.Undivert(), f.Network.Unlock(), f.Network.ForgetClosed())
}
