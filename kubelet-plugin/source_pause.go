package agent

import (
	"cmp"
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/node"
)

const (
	// stepPatience bounds a step of the pause whose work does not grow with the pod.
	stepPatience = time.Minute
	// flushPatience is for what the pod wrote to its volumes during the last rounds.
	flushPatience = 30 * time.Second
	// slowestCRIURate is in bytes a second.
	slowestCRIURate = 50 << 20
)

// criuAllowance bounds a step whose work does, such as a dump or a restore.
func criuAllowance(measured v1alpha1.SourceReport) time.Duration {
	return stepPatience + time.Duration(measured.MemoryBytes/slowestCRIURate)*time.Second
}

// pause is the part of the move in which the program runs nowhere, but for the commit.
func (s *source) pause(ctx context.Context, capture *checkpoint.Capture, pod checkpoint.Pod) error {
	s.record.FrozenAt = time.Now()
	s.client.BeginPause()
	defer func(before int64) { s.report.FrozenSentBytes = s.client.SentBytes() - before }(s.client.SentBytes())
	// Some steps leave work behind for a later one, so all have the same context.
	ctx, giveUp := context.WithCancelCause(ctx)
	frozen := &recheck{pod: pod, target: s.target}
	defer func() {
		giveUp(nil)
		defer s.steps.Watch(guard.Step{Name: "inspect", Limit: stepPatience})()
		_ = frozen.await(ctx)
	}()
	dump := func(ctx context.Context) error {
		err := preflight.CheckVectors(pod)
		if err == nil {
			err = capture.Dump(ctx)
		}
		if err == nil {
			frozen.begin()
		}
		return err
	}
	sized := criuAllowance(s.report)
	dumpPatience := sized
	if s.record.Engine == v1alpha1.EngineKubelet {
		dumpPatience = node.CheckpointTimeout
	}
	var timings []any
	for _, step := range []struct {
		name    string
		failure v1alpha1.Reason
		// limit counts from the last byte that was sent.
		limit time.Duration
		run   func(context.Context) error
	}{
		// A program that still ran would see the lock refuse its datagrams.
		{"freeze", v1alpha1.ReasonDumpFailed, stepPatience, capture.Freeze},
		{"lock", v1alpha1.ReasonNodeError, stepPatience, s.engageLock},
		{"dump", v1alpha1.ReasonDumpFailed, dumpPatience, dump},
		// A pass that finds no change sends nothing.
		{"deliver", v1alpha1.ReasonTransferFailed, sized + 2*s.lastRound.Truncate(time.Second), capture.Deliver},
		{"connections", v1alpha1.ReasonNodeError, stepPatience, s.awaitConnections},
		{"volumes", v1alpha1.ReasonNodeError, flushPatience, s.flusher.Flush},
		{"store", v1alpha1.ReasonTransferFailed, sized, s.store},
		{"restore", v1alpha1.ReasonRestoreFailed, sized, s.client.Restore},
		{"settle", v1alpha1.ReasonDumpFailed, sized, func(ctx context.Context) error { return cmp.Or(capture.Settle(), frozen.await(ctx)) }},
	} {
		began := time.Now()
		done := s.steps.Watch(guard.Step{Name: step.name, Limit: step.limit, Progress: s.client.SentBytes, GiveUp: func() {
			log.FromContext(ctx).Info("Gave up a step of the pause", "step", step.name)
			giveUp(v1alpha1.Problemf(step.failure, "the step %q of the pause made no progress for %s", step.name, step.limit))
		}})
		err := step.run(ctx)
		done()
		if err := cmp.Or(context.Cause(ctx), err); err != nil {
			return v1alpha1.ProblemOf(err, step.failure)
		}
		s.noteStep(step.name, time.Since(began))
		timings = append(timings, step.name, time.Since(began).String())
	}
	log.FromContext(ctx).Info("Both copies are frozen", timings...)
	return nil
}
