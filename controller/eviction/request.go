// Package eviction decides what becomes of a pod that is asked to leave its node. It does no I/O.
package eviction

import (
	"fmt"
	"math"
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

	stallSetting = "the controller's --eviction-stall"
)

// notices is how long a node has left when it gets a termination handler's taint.
var notices = map[string]time.Duration{
	"aws-node-termination-handler/spot-itn":       2 * time.Minute,
	"cloud.google.com/impending-node-termination": 30 * time.Second,
}

// Deadline is a time, and the setting that it comes from. The zero value is none.
type Deadline struct {
	At      time.Time
	Setting string
}

func (d Deadline) orEarlier(other Deadline) Deadline {
	if !other.At.IsZero() && (d.At.IsZero() || other.At.Before(d.At)) {
		return other
	}
	return d
}

// Spec returns the move that the pod asks for when it has to leave. It names a strategy only if the pod does, or its
// policy's onEviction: the pod comes as that governs it.
func Spec(pod *corev1.Pod) v1alpha1.PodMigrationSpec {
	spec := v1alpha1.PodMigrationSpec{PodName: pod.Name}
	spec.StepDown = pod.Labels[v1alpha1.LabelLeaderGroup] != ""
	switch policy := v1alpha1.EvictionPolicyOf(pod); {
	case policy == v1alpha1.OnEvictionHandoff:
		spec.Strategy = v1alpha1.StrategyHandoff
	case policy == v1alpha1.OnEvictionBlock && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff):
		spec.Strategy = v1alpha1.StrategyLive // A handoff without a hook would lose its state too.
	case policy != v1alpha1.OnEvictionBlock:
		spec.Store = v1alpha1.StoreSuspendIfNoRoom
	}
	return spec
}

// Limit makes m an evacuation that lasts until the deadline, or without one until it has stalled for that long.
func Limit(m *v1alpha1.PodMigration, now time.Time, deadline Deadline, stall time.Duration) {
	setting := stallSetting
	if !deadline.At.IsZero() {
		m.Spec.Deadline, stall, setting = new(metav1.NewTime(deadline.At)), deadline.At.Sub(now), deadline.Setting
	}
	m.Spec.Evacuate, m.Spec.TimeoutSeconds = true, int32(math.Ceil(min(max(stall, time.Second), maxTimeout).Seconds()))
	metav1.SetMetaDataAnnotation(&m.ObjectMeta, v1alpha1.AnnotationLimitedBy, setting)
}

// Cutoff returns when a move must give way to an eviction, if the node is lost at end.
// It leaves the pod its grace period, but no more than half of the notice.
func Cutoff(pod *corev1.Pod, start, end time.Time) time.Time {
	grace := time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0)) * time.Second
	return end.Add(-min(grace+undoMargin, max(end.Sub(start)/2, 0)))
}

// DrainSetting names a NodeDrain's deadline.
func DrainSetting(drain string) string { return fmt.Sprintf("spec.deadline of NodeDrain %s", drain) }

// NodeEnd returns when the node will be lost, by its taints and its drains.
func NodeEnd(node *corev1.Node, drains []v1alpha1.NodeDrain, now time.Time) (end Deadline) {
	for _, taint := range node.Spec.Taints {
		if notice, known := notices[taint.Key]; known {
			end = end.orEarlier(Deadline{ptr.Deref(taint.TimeAdded, metav1.NewTime(now)).Add(notice), "the node's taint " + taint.Key})
		}
	}
	for i := range drains {
		if spec := &drains[i].Spec; spec.NodeName == node.Name && spec.Deadline != nil && !spec.DryRun && !drains[i].Status.Phase.Final() {
			end = end.orEarlier(Deadline{spec.Deadline.Time, DrainSetting(drains[i].Name)})
		}
	}
	return end
}
