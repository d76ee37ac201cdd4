package agent

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/kubelet-plugin/probe"
)

func (a *agent) probePods(ctx context.Context) error {
	probes := &probe.Probes{API: a.cluster.Client, Events: a.cluster.Events, Paused: a.cluster.MayBeFrozen}
	return a.cluster.FollowPods(ctx, func(pod *corev1.Pod) { probes.Changed(ctx, pod) }, probes.Gone)
}
