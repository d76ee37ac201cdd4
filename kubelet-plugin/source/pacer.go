package source

import (
	"cmp"
	"context"
	"runtime"
	"time"

	"k8s.io/utils/ptr"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/kubelet-plugin/source/converge"
)

const (
	// A pod that is slowed gets firstMillicores for each container, and a quarter as much each time down to leastMillicores.
	firstMillicores = 500
	leastMillicores = 10
	// backlogRate is how fast a standby is taken to apply its backlog, in bytes a second.
	backlogRate = 400 << 20
)

// pacer makes the rounds of a pre-copy.
type pacer struct {
	*books
	peer    Peer
	capture Capture
	plan    converge.Plan
	maySlow bool
	// tracking is the node's way.
	tracking memory.Tracking
	// unit is the pause of the node's self-test.
	unit time.Duration
	// replacing is what a sequential move adds, as far as is known by now.
	replacing func() time.Duration
	census    checkpoint.Census
	// lastRound is how long the latest pass over the pod took.
	lastRound time.Duration
}

func newPacer(ctx context.Context, b *books, peer Peer, capture Capture, m *v1alpha1.PodMigration, pod *corev1.Pod) *pacer {
	terms := m.Terms()
	p := &pacer{books: b, peer: peer, capture: capture, maySlow: ptr.Deref(terms.AllowSlowdown, false)}
	if terms.MaxPause != nil {
		p.plan.Budget = terms.MaxPause.Duration
	}
	p.replacing = func() time.Duration { return replacing(cmp.Or(b.Current(), m), pod) }
	// The first self-test ran on a cold node, under another load.
	p.tracking, p.unit = capture.Pace(ctx, terms.MaxPause != nil)
	return p
}

func replacing(m *v1alpha1.PodMigration, pod *corev1.Pod) time.Duration {
	if m.Status.Sequential && m.Status.Snapshot == "" {
		return converge.Replacing(&pod.Spec, m)
	}
	return 0
}

// LeastPause is what a move would predict of a pod that changes no memory. unit is the pause of the node's self-test.
func LeastPause(m *v1alpha1.PodMigration, pod *corev1.Pod, unit time.Duration, census checkpoint.Census) time.Duration {
	return converge.Floor(unit, census, runtime.NumCPU()) + replacing(m, pod)
}

// converge makes at least one round, and returns nil once the pod may be frozen.
func (p *pacer) converge(ctx context.Context) error {
	p.census = p.capture.Census()
	p.plan.Floor = converge.Floor(p.unit, p.census, runtime.NumCPU()) + p.replacing()
	if since := p.backlogSince; since != nil {
		p.plan.Floor += time.Duration(float64(p.peer.SentBytes()-*since) / backlogRate * float64(time.Second))
	}
	for {
		decision, err := p.round(ctx)
		report := &p.report.Pause
		switch {
		case err != nil || decision == converge.Pause:
			return err
		case decision == converge.Repeat:
		case decision == converge.SlowDown && p.maySlow && report.SlowedToMillicores != leastMillicores:
			report.SlowedToMillicores = max(cmp.Or(report.SlowedToMillicores/4, firstMillicores), leastMillicores)
			if err := p.capture.SlowDown(report.SlowedToMillicores); err != nil {
				return err
			}
		default:
			return v1alpha1.Problemf(v1alpha1.ReasonPauseTooLong,
				"the pause would last about %d ms, and spec.maxPause is %s; the least for this pod is %d ms, the pod changes %d MiB/s and the link carries %d MiB/s",
				report.PredictedMilliseconds, p.plan.Budget, p.plan.Floor.Milliseconds(), report.DirtyBytesPerSecond>>20, report.LinkBytesPerSecond>>20)
		}
	}
}

func (p *pacer) round(ctx context.Context) (converge.Decision, error) {
	began, before := time.Now(), p.peer.SentBytes()
	err := p.capture.Precopy(ctx)
	p.lastRound = time.Since(began)
	if p.rounds.Add(1); err != nil {
		return 0, err
	}
	tally := p.capture.Tally()
	decision := p.plan.After(converge.Round{
		Began: began, Ended: time.Now(), Sent: p.peer.SentBytes() - before,
		Bulk: max(p.report.MemoryBytes-tally.Resident, 0) + p.census.LockedBytes, Inherited: tally.Inherited, Compared: tally.Reused > 0,
	})
	report := &p.report.Pause
	report.DirtyBytesPerSecond, report.LinkBytesPerSecond = int64(p.plan.DirtyRate()), int64(p.plan.LinkRate())
	report.PredictedMilliseconds = p.plan.Predicted().Milliseconds()
	if tally.Unwritten > 0 {
		report.Tracking = v1alpha1.Tracking(p.tracking)
	} else if report.Tracking == "" && p.record.Engine != v1alpha1.EngineKubelet {
		report.Tracking = v1alpha1.Tracking(memory.Hashing)
	}
	return decision, nil
}
