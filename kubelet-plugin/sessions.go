package agent

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/visitors"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/node"
)

func isEphemeral(object *corev1.Pod, c journal.Container) bool {
	return slices.ContainsFunc(object.Spec.EphemeralContainers, func(e corev1.EphemeralContainer) bool { return e.Name == c.Name })
}

// passingTime is the age past which an exec can be neither a probe nor a short command.
func passingTime(object *corev1.Pod) time.Duration {
	longest := execPatience
	for _, c := range lastingContainers(object) {
		for _, probe := range []*corev1.Probe{c.ReadinessProbe, c.LivenessProbe} {
			if probe != nil && probe.Exec != nil {
				longest = max(longest, execPatience+time.Duration(probe.TimeoutSeconds)*time.Second)
			}
		}
	}
	return longest
}

// endSessions ends the execs and ephemeral containers that the pod has now, and counts them. An exec that may be a
// probe is waited for instead. On the stock runtime new ones go on coming, and the dump leaves those out.
func endSessions(ctx context.Context, runtime *node.Runtime, object *corev1.Pod) (ended int32, err error) {
	pod, err := runtime.Find(ctx, object)
	if err != nil {
		return 0, err
	}
	group, ctx := errgroup.WithContext(ctx)
	var sessions []visitors.Session
	for i, c := range pod.Checkpoint().Containers {
		if isEphemeral(object, pod.Containers[i]) {
			ended++
			group.Go(func() error { return runtime.Stop(ctx, c.Bundle) })
			continue
		}
		found, _ := c.Sessions() // A later step reports a container that has ended.
		sessions = append(sessions, found...)
	}
	outlasted := make([]bool, len(sessions))
	for i, session := range sessions {
		group.Go(func() (err error) {
			outlasted[i], err = session.EndAt(ctx, passingTime(object))
			return err
		})
	}
	err = group.Wait()
	return ended + int32(len(slices.DeleteFunc(outlasted, func(was bool) bool { return !was }))), err
}

// attachEndTime is how long containerd is given to close a container's attaches after its end.
const attachEndTime = 500 * time.Millisecond

// noteStreams comes before the pause, once the pod's execs have ended.
func (s *source) noteStreams(ctx context.Context) {
	var err error
	if s.streams, err = s.runtime.Streams(ctx, s.record.Pod.Containers[0].Bundle); err != nil {
		log.FromContext(ctx).Error(err, "The pod's attaches will not be counted")
	}
}

// killCountingAttaches ends the frozen copy. Nothing tells which container an attach is of, so the pod's are
// the node's streams that were open before the pause, and end with its containers.
func (s *source) killCountingAttaches(ctx context.Context) error {
	pod, before := s.record.Pod, s.streams.StillOpen()
	if err := checkpoint.Kill(pod.Checkpoint()); err != nil || before.Len() == 0 {
		return err
	}
	s.streams = node.Streams{}
	_ = wait.PollUntilContextTimeout(ctx, execPollInterval, execPatience, true, func(context.Context) (bool, error) {
		return !slices.ContainsFunc(pod.Checkpoint().Containers, func(c checkpoint.Container) bool { _, err := c.Cgroup(); return err == nil }), nil
	})
	after := before
	_ = wait.PollUntilContextTimeout(ctx, execPollInterval, attachEndTime, false, func(context.Context) (bool, error) {
		after = after.StillOpen()
		return after.Len() == 0, nil
	})
	if ended := before.Len() - after.Len(); ended > 0 {
		s.report.EndedSessions += int32(ended)
		if err := s.attempt.AmendEndedSessions(ctx, s.report.EndedSessions); err != nil {
			log.FromContext(ctx).Error(err, "Failed to report the attaches that were ended")
		}
	}
	return nil
}
