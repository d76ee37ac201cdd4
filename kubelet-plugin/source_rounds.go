package agent

import (
	"context"
	"path/filepath"
	"runtime"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/selftest"
	"drover.dev/drover/kubelet-plugin/converge"
)

const (
	// A pod that is slowed gets firstMillicores for each container, and a quarter as much each time down to leastMillicores.
	firstMillicores = 500
	leastMillicores = 10
)

// pacer makes the rounds of a pre-copy.
type pacer struct {
	*source
	capture *checkpoint.Capture
	plan    converge.Plan
	maySlow bool
	// tracking is the node's way.
	tracking memory.Tracking
}

// selfTest runs one at a time, since its containers have fixed names.
func (a *agent) selfTest(ctx context.Context) (selftest.Result, error) {
	a.proving.Lock()
	defer a.proving.Unlock()
	ways := memory.Trackings()
	if a.config.Tracking != "" {
		ways = []memory.Tracking{a.config.Tracking}
	}
	return selftest.Prove(ctx, filepath.Join(a.config.StagingDir, "self-test"), ways)
}

// proven returns what the self-test found. Until it has passed, that is hashing and no known pause.
func (a *agent) proven() selftest.Result {
	if result := a.proof.Load(); result != nil {
		return *result
	}
	return selftest.Result{Tracking: memory.Hashing}
}

// capturingEngine is the attempt's engine, set up for its pre-copy.
func (s *source) capturingEngine(spec v1alpha1.PodMigrationSpec, pod *corev1.Pod) checkpoint.Engine {
	if s.record.Engine != v1alpha1.EngineCRIU {
		return s.engine(s.record.Engine)
	}
	verify := spec.VerifyMemory || pod.Annotations[v1alpha1.AnnotationVerifyMemory] == "true"
	return checkpoint.CRIUEngine{Memory: memory.Options{Tracking: s.proven().Tracking, Verify: verify}}
}

func (s *source) newPacer(ctx context.Context, spec v1alpha1.PodMigrationSpec, capture *checkpoint.Capture) *pacer {
	proof := s.proven()
	// Each container's CRIU keeps more than one core busy.
	turns := max(1, 1.5*float64(len(s.record.Pod.Containers))/float64(runtime.NumCPU()))
	p := &pacer{source: s, capture: capture, maySlow: spec.AllowSlowdown, tracking: proof.Tracking}
	if spec.MaxPause != nil {
		p.plan.Budget = spec.MaxPause.Duration
		// The first self-test ran on a cold node, under another load.
		if fresh, err := s.selfTest(ctx); err == nil {
			proof = fresh
		}
	}
	p.plan.Floor = time.Duration(turns * float64(proof.Pause))
	return p
}

// converge makes at least one round, and returns nil once the pod may be frozen.
func (p *pacer) converge(ctx context.Context) error {
	for {
		decision, err := p.round(ctx)
		report := &p.report.Pause
		switch {
		case err != nil || decision == converge.Pause:
			return err
		case decision == converge.Repeat:
		case decision == converge.SlowDown && p.maySlow && report.SlowedToMillicores != leastMillicores:
			if report.SlowedToMillicores == 0 {
				report.SlowedToMillicores = firstMillicores
			} else {
				report.SlowedToMillicores = max(report.SlowedToMillicores/4, leastMillicores)
			}
			if err := p.capture.SlowDown(report.SlowedToMillicores); err != nil {
				return err
			}
		default:
			return v1alpha1.Problemf(v1alpha1.ReasonPauseTooLong,
				"the pause would last about %d ms, and spec.maxPause is %s; the least on this node is %d ms, the pod changes %d MiB/s and the link carries %d MiB/s",
				report.PredictedMilliseconds, p.plan.Budget, p.plan.Floor.Milliseconds(), report.DirtyBytesPerSecond>>20, report.LinkBytesPerSecond>>20)
		}
	}
}

func (p *pacer) round(ctx context.Context) (converge.Decision, error) {
	began, before := time.Now(), p.client.SentBytes()
	err := p.capture.Precopy(ctx)
	p.lastRound = time.Since(began)
	if p.rounds.Add(1); err != nil {
		return 0, err
	}
	decision := p.plan.After(converge.Round{
		Began: began, Ended: time.Now(), Sent: p.client.SentBytes() - before,
		Bulk: max(p.report.MemoryBytes-p.capture.Tally().Resident, 0),
	})
	report := &p.report.Pause
	report.DirtyBytesPerSecond, report.LinkBytesPerSecond = int64(p.plan.DirtyRate()), int64(p.plan.LinkRate())
	report.PredictedMilliseconds = p.plan.Predicted().Milliseconds()
	if p.capture.Tally().Unwritten > 0 {
		report.Tracking = v1alpha1.Tracking(p.tracking)
	} else if report.Tracking == "" && p.record.Engine == v1alpha1.EngineCRIU {
		report.Tracking = v1alpha1.Tracking(memory.Hashing)
	}
	return decision, nil
}

// noteStep adds a part of the pause to the report.
func (s *source) noteStep(name string, took time.Duration) {
	s.report.Pause.Steps = append(s.report.Pause.Steps, v1alpha1.PauseStep{Name: name, Microseconds: took.Microseconds()})
}

// noteCommit gives the rest of a pause that has ended to the commit.
func (s *source) noteCommit() {
	rest := s.record.ResumedAt.Sub(s.record.FrozenAt)
	for _, step := range s.report.Pause.Steps {
		rest -= time.Duration(step.Microseconds) * time.Microsecond
	}
	if len(s.report.Pause.Steps) > 0 { // A restart forgets them.
		s.noteStep("commit", max(rest, 0))
	}
}
