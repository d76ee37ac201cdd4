package hooks

import (
	"context"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
)

// Handoff calls the pod's hook. It keeps no record: after a restart it calls
// again with the same peer, which a hook must allow.
func Handoff(ctx context.Context, handle attempt.Handle) {
	var pod *corev1.Pod
	m := handle.Await(ctx, func(m *v1alpha1.PodMigration) bool {
		pod = handle.Cluster.Pod(m.Namespace, m.Spec.PodName, m.Status.SourcePodUID)
		return pod != nil
	})
	if m == nil || m.Status.CurrentSource().State != "" {
		return
	}
	report := v1alpha1.SourceReport{Attempt: handle.Number, State: v1alpha1.SourceHandedOver, CleanedUp: true}
	if err := callHook(ctx, handle, m, pod); err != nil {
		report.State = v1alpha1.SourceRefused
		report.Problems = []v1alpha1.Problem{*v1alpha1.ProblemOf(err, v1alpha1.ReasonHandoffRefused)}
	}
	attempt.Publish(ctx, handle, report)
}

func callHook(ctx context.Context, handle attempt.Handle, m *v1alpha1.PodMigration, pod *corev1.Pod) error {
	hook, err := v1alpha1.ParseHook(pod.Annotations[v1alpha1.AnnotationHandoff])
	if err != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "%s: %v", v1alpha1.AnnotationHandoff, err)
	}
	address, err := netip.ParseAddr(pod.Status.PodIP)
	if err != nil {
		return err
	}
	if m.Status.Phase != v1alpha1.PhaseHandingOff || m.Status.Deadline == nil {
		return orders.GivenUp()
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := make(chan struct{})
	go func() {
		handle.Await(ctx, func(m *v1alpha1.PodMigration) bool { return m.Status.Phase != v1alpha1.PhaseHandingOff })
		close(stop)
	}()
	callLimit := wholeCall
	if m.Spec.AfterDeletion {
		callLimit = briefCall // A silent hook must leave the pod its grace period.
	}
	return Call(ctx, hook, address, Request{
		Migration: m.Name,
		Peer:      Peer{Name: m.Status.TargetPod, IP: m.Status.HandoffPeerIP},
		Deadline:  m.Status.Deadline.Time,
	}, callLimit, stop)
}
