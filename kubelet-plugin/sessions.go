package agent

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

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
