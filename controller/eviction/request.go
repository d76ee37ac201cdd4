// Package eviction decides what becomes of a pod that is asked to leave its node. It does no I/O.
package eviction

import (
	"math"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// undoMargin is how long a move that is given up needs to let go of its pod.
	undoMargin = 5 * time.Second
	maxTimeout = 24 * time.Hour
)

// notices is how long a node has left when it gets a termination handler's taint.
var notices = map[string]time.Duration{
	"aws-node-termination-handler/spot-itn":       2 * time.Minute,
	"cloud.google.com/impending-node-termination": 30 * time.Second,
}

// Bare reports whether no controller would recreate the pod.
func Bare(pod *corev1.Pod) bool { return metav1.GetControllerOfNoCopy(pod) == nil }

// Spec returns the move that the pod asks for when it has to leave.
func Spec(pod *corev1.Pod) v1alpha1.PodMigrationSpec {
	keepName, err := strconv.ParseBool(strings.TrimSpace(pod.Annotations[v1alpha1.AnnotationKeepName]))
	spec := v1alpha1.PodMigrationSpec{PodName: pod.Name, Strategy: v1alpha1.StrategyAuto, KeepName: Bare(pod) && (keepName || err != nil)}
	spec.StepDown = pod.Labels[v1alpha1.LabelLeaderGroup] != ""
	switch policy := v1alpha1.EvictionPolicyOf(pod); {
	case policy == v1alpha1.OnEvictionHandoff:
		spec.Strategy = v1alpha1.StrategyHandoff
	case policy == v1alpha1.OnEvictionBlock && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff):
		spec.Strategy = v1alpha1.StrategyLive // A handoff without a hook would lose its state too.
	}
	return spec
}

// Allow gives a move the time from now until deadline, and at least a second.
func Allow(spec *v1alpha1.PodMigrationSpec, now, deadline time.Time) {
	spec.Deadline = new(metav1.NewTime(deadline))
	spec.TimeoutSeconds = int32(math.Ceil(min(max(deadline.Sub(now), time.Second), maxTimeout).Seconds()))
}

// Cutoff returns when a move must give way to an eviction, if the node is lost at end.
// It leaves the pod its grace period, but no more than half of the notice.
func Cutoff(pod *corev1.Pod, start, end time.Time) time.Time {
	grace := time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0)) * time.Second
	return end.Add(-min(grace+undoMargin, max(end.Sub(start)/2, 0)))
}

// NodeEnd returns when the node will be lost, by its taints and its drains, or else zero.
func NodeEnd(node *corev1.Node, drains []v1alpha1.NodeDrain, now time.Time) (end time.Time) {
	note := func(t time.Time) {
		if end.IsZero() || t.Before(end) {
			end = t
		}
	}
	for _, taint := range node.Spec.Taints {
		if notice, known := notices[taint.Key]; known {
			note(ptr.Deref(taint.TimeAdded, metav1.NewTime(now)).Add(notice))
		}
	}
	for i := range drains {
		if spec := &drains[i].Spec; spec.NodeName == node.Name && spec.Deadline != nil && !spec.DryRun && !drains[i].Status.Phase.Final() {
			note(spec.Deadline.Time)
		}
	}
	return end
}
