package source

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
)

// untilObjection ends a context when the attempt should be given up. The deadline
// holds even while the API server is away.
func untilObjection(ctx context.Context, h attempt.Handle, deadline *metav1.Time) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for {
			problem := awaitObjection(ctx, h, deadline)
			// That of an evacuation is put off while it makes progress.
			if latest := h.Latest(); problem == nil && ctx.Err() == nil && latest != nil && deadline.Before(latest.Status.Deadline) {
				deadline = latest.Status.Deadline
				continue
			}
			cancel(cmp.Or(problem, v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "the pod was still being copied")))
			return
		}
	}()
	return ctx, cancel
}

// awaitObjection returns nil at the deadline, if there is one.
func awaitObjection(ctx context.Context, h attempt.Handle, deadline *metav1.Time) (problem *v1alpha1.Problem) {
	if deadline != nil {
		var release context.CancelFunc
		ctx, release = context.WithDeadline(ctx, deadline.Time)
		defer release()
	}
	_ = h.Cluster.Await(ctx, func() bool { problem = objection(h); return problem != nil })
	return problem
}

func objection(h attempt.Handle) *v1alpha1.Problem {
	m := h.Latest()
	var pod *corev1.Pod
	if m != nil {
		pod = h.Cluster.Pod(m.Namespace, m.Spec.PodName, m.Status.SourcePodUID)
	}
	return orders.SourceObjection(m, h.Number, pod)
}

// objectionTo judges what has been found since the controller did.
func objectionTo(findings preflight.Findings, target *v1alpha1.MigrationNode) error {
	if len(findings.Problems) > 0 {
		return &findings.Problems[0]
	}
	if unmet := target.Status.UnmetReliances(Reliances(findings)); len(unmet) > 0 {
		return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "node %s %s", target.Name, strings.Join(unmet, ", and "))
	}
	return nil
}

// ContainerEnd returns otherwise, unless the named container may have done its work and the rest can move without it.
func ContainerEnd(object *corev1.Pod, name string, pod journal.Pod, otherwise *v1alpha1.Problem) *v1alpha1.Problem {
	goesOn := slices.ContainsFunc(object.Spec.Containers, func(c corev1.Container) bool {
		return c.Name != name && pod.FirstMissing(c) == ""
	})
	if goesOn && replacement.MayFinish(object, name) {
		return v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "container %s has finished", name)
	}
	return otherwise
}

// Reliances returns what the findings ask of a target.
func Reliances(findings preflight.Findings) []v1alpha1.Reliance {
	if findings.FacadeReliance == "" {
		return nil
	}
	return []v1alpha1.Reliance{{Feature: v1alpha1.FeatureFacade, Message: v1alpha1.Problemf("", "%s", findings.FacadeReliance).Message}}
}
