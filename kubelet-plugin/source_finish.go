package agent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/retry"
	"drover.dev/drover/network"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

const (
	// linger is how long the old address goes on forwarding after the pod was
	// deleted. kube-proxy takes up to a second to drop an endpoint.
	linger = 2 * time.Second
	// maxLinger bounds that while connections keep coming, as they do from a proxy that is behind.
	maxLinger = 20 * time.Second

	teardownPollInterval = 100 * time.Millisecond
)

// thaw lets the pod run on as if nothing had happened.
func (s *source) thaw(ctx context.Context) error {
	defer s.steps.Watch(guard.Step{Name: "thaw", Limit: stepPatience})()
	pod := s.record.Pod
	// A fence that outlasts a reboot says that the pod has not run since its dump.
	unfenced := fence.Node.Clear(string(pod.UID))
	s.closeDeparture()
	unlock := func() error { return network.RemoveLock(pod.Network()) }
	if s.lock != nil {
		unlock = s.lock.Release
	}
	err := errors.Join(unlock(), checkpoint.Thaw(ctx, s.engine(s.record.Engine), pod.Checkpoint(), s.stagingDir(s.record.Attempt)))
	if err != nil || s.record.Engine != v1alpha1.EngineCRIU {
		return err
	}
	return errors.Join(unfenced, tellShim(ctx, pod, shimv1.PodService.Release))
}

// forward is tried once: the pod has moved whether or not it works.
func (s *source) forward(ctx context.Context) {
	forward := func(to []netip.Addr) error { return network.Forward(s.record.Pod.Network(), to) }
	if s.record.Source == commit.SourceReleased && s.lock != nil {
		// Nothing answers there. This resets the connections that will not be carried.
		forward = s.lock.Forward
	} else if s.departure != nil {
		forward = func(to []netip.Addr) error { return s.departure.Forward(ctx, to) }
		defer func() { s.record.Connections = s.departure.Report() }()
	}
	if err := forward(s.record.ForwardTo); err != nil {
		log.FromContext(ctx).Error(err, "Failed to forward the old address")
	}
}

func (s *source) deletePod(ctx context.Context) error {
	pod := s.record.Pod
	err := s.cluster.Client.Delete(ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}},
		client.Preconditions{UID: &pod.UID}, client.GracePeriodSeconds(v1alpha1.CommitGraceSeconds))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// finish reports the verdict and removes what the attempt left.
func (s *source) finish(ctx context.Context) {
	if ctx.Err() != nil {
		return
	}
	s.report.SentBytes, s.report.Rounds, s.report.Resumptions = s.client.SentBytes(), s.rounds.Load(), s.client.Resumptions()
	switch s.record.Source {
	case commit.SourceReleased:
		log.FromContext(ctx).Info("The checkpoint was taken, and the old pod ends")
	case commit.SourceMoved:
		s.report.State, s.report.Problems, s.report.Connections = v1alpha1.SourceMoved, nil, s.record.Connections
		if !s.record.FrozenAt.IsZero() { // A reboot before "go" forgets it.
			s.report.FrozenMilliseconds = max(s.record.ResumedAt.Sub(s.record.FrozenAt).Round(time.Millisecond).Milliseconds(), 1)
		}
		s.noteCommit()
		log.FromContext(ctx).Info("The pod has moved", "frozenMilliseconds", s.report.FrozenMilliseconds, "sentBytes", s.report.SentBytes)
		yieldToResumedPod(ctx)
		cluster.Publish(ctx, s.attempt, s.report)
	default:
		s.noteEndedContainer()
		s.report.State, s.report.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*s.record.Problem}
		log.FromContext(ctx).Info("The attempt was undone", "reason", s.record.Problem.Reason, "message", s.record.Problem.Message)
	}
	if !s.record.CleanedUp {
		s.noteEnd(ctx, s.attempt, string(s.report.State), s.record.Problem)
		sentBytes.Add(float64(s.report.SentBytes))
	}
	if retry.Forever(ctx, "clean up", func() error { return s.cleanUp(ctx) }) == nil {
		s.report.CleanedUp = true
		cluster.Publish(ctx, s.attempt, s.report)
	}
}

// noteEndedContainer keeps an undo from passing for harmless when there was nothing
// left to thaw, as after a reboot. A retry would move a program that started afresh.
func (s *source) noteEndedContainer() {
	cause := s.record.Problem
	if !s.record.CleanedUp && cause.Reason != v1alpha1.ReasonPodStopped && cause.Reason != v1alpha1.ReasonTargetLost && cause.Reason != v1alpha1.ReasonContainerFinished && s.endedContainer() != "" {
		s.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "a container ended during the move, which was given up: %v", cause)
	}
}

func (s *source) cleanUp(ctx context.Context) error {
	if !s.record.CleanedUp {
		if err := s.removeTraces(ctx); err != nil {
			return err
		}
	}
	s.record.CleanedUp = true
	return s.journal.Put(s.record)
}

func (s *source) removeTraces(ctx context.Context) error {
	if err := checkpoint.RemoveArchives(s.record.Pod.Checkpoint(), s.stagingDir(s.record.Attempt)); err != nil {
		return err
	}
	if s.record.Source == commit.SourceReleased {
		if err := errors.Join(s.vacate(ctx), awaitCheckpointUnneeded(ctx, s.attempt)); err != nil {
			return err
		}
	}
	if err := checkpoint.RemoveWorkDir(s.stagingDir(s.record.Attempt)); err != nil {
		return err
	}
	if s.record.Source == commit.SourceMoved {
		return s.retire(ctx)
	}
	s.closeNetwork()
	pod := s.record.Pod.Network()
	return errors.Join(s.responder.Undivert(pod), network.RemoveLock(pod))
}

// retire ends the frozen copy once the pod is deleted and its traffic has gone
// elsewhere. The fence stays until the kubelet has let go of the pod.
func (s *source) retire(ctx context.Context) error {
	pod := s.record.Pod
	err := s.cluster.Await(ctx, func() bool {
		object := s.cluster.Pod(pod.Namespace, pod.Name, pod.UID)
		return object == nil || object.DeletionTimestamp != nil && s.replacementServes()
	})
	if err != nil {
		return err
	}
	opened, lastOpened := s.departure.Opened(), time.Now()
	_ = wait.PollUntilContextTimeout(ctx, teardownPollInterval, maxLinger, true, func(ctx context.Context) (bool, error) {
		if now := s.departure.Opened(); now != opened {
			opened, lastOpened = now, time.Now()
		}
		return time.Since(lastOpened) >= linger || s.podEnded(ctx), nil
	})
	lingered := !s.podEnded(ctx)
	if s.closeNetwork(); lingered {
		if err := network.ResetForwarded(pod.Network()); err != nil {
			log.FromContext(ctx).Error(err, "Failed to reset the connections that went through the old address")
		}
	}
	return s.endFrozenCopy(ctx)
}

func (s *source) endFrozenCopy(ctx context.Context) error {
	pod := s.record.Pod
	if err := s.killCountingAttaches(ctx); err != nil {
		return err
	}
	ended := func(ctx context.Context) (bool, error) { return s.podEnded(ctx), nil }
	if err := wait.PollUntilContextCancel(ctx, teardownPollInterval, true, ended); err != nil {
		return err
	}
	return errors.Join(s.responder.Undivert(pod.Network()), fence.Node.Clear(string(pod.UID)))
}

// replacementServes is implied by the pod's deletion, except for a stock-runtime pod.
func (s *source) replacementServes() bool {
	m := s.attempt.Current()
	return s.record.Engine == v1alpha1.EngineCRIU || m == nil || m.Status.Retiring()
}

// podEnded reports whether the pod's sandbox has stopped.
func (s *source) podEnded(ctx context.Context) bool {
	_, err := s.runtime.SandboxID(ctx, s.record.Pod.UID)
	return errors.Is(err, node.ErrNoSandbox)
}
