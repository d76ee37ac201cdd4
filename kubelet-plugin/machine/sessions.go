package machine

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc/visitors"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/node"
)

func isEphemeral(object *corev1.Pod, c journal.Container) bool {
	return slices.ContainsFunc(object.Spec.EphemeralContainers, func(e corev1.EphemeralContainer) bool { return e.Name == c.Name })
}

// passingTime is the age past which an exec can be neither a probe nor a short command.
func passingTime(object *corev1.Pod) time.Duration {
	longest := execPatience
	for _, c := range replacement.LongRunning(&object.Spec) {
		for _, probe := range []*corev1.Probe{c.ReadinessProbe, c.LivenessProbe} {
			if probe != nil && probe.Exec != nil {
				longest = max(longest, execPatience+time.Duration(probe.TimeoutSeconds)*time.Second)
			}
		}
	}
	return longest
}

// EndSessions waits for an exec that may be a probe.
// On the stock runtime new ones go on coming, and the dump leaves those out.
func (p *oldPod) EndSessions(ctx context.Context, object *corev1.Pod) (ended int32, err error) {
	pod, err := p.runtime.Find(ctx, object)
	if err != nil {
		return 0, err
	}
	group, ctx := errgroup.WithContext(ctx)
	var sessions []visitors.Session
	for i, c := range pod.Checkpoint().Containers {
		if isEphemeral(object, pod.Containers[i]) {
			ended++
			group.Go(func() error { return p.runtime.Stop(ctx, c.Bundle) })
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

// NoteAttaches comes before the pause, once the pod's execs have ended.
func (p *oldPod) NoteAttaches(ctx context.Context) {
	var err error
	if p.streams, err = p.runtime.Streams(ctx, p.pod.Containers[0].Bundle); err != nil {
		log.FromContext(ctx).Error(err, "The pod's attaches will not be counted")
	}
}

// Kill takes for the pod's attaches the node's streams that were open before the pause, and end with its
// containers. Nothing tells which container an attach is of.
func (p *oldPod) Kill(ctx context.Context) (int32, error) {
	pod, before := p.pod.Checkpoint(), p.streams.StillOpen()
	if err := checkpoint.Kill(pod); err != nil || before.Len() == 0 {
		return 0, err
	}
	p.streams = node.Streams{}
	_ = wait.PollUntilContextTimeout(ctx, execPollInterval, execPatience, true, func(context.Context) (bool, error) { return p.Gone(), nil })
	after := before
	_ = wait.PollUntilContextTimeout(ctx, execPollInterval, attachEndTime, false, func(context.Context) (bool, error) {
		after = after.StillOpen()
		return after.Len() == 0, nil
	})
	return int32(before.Len() - after.Len()), nil
}
