package v1alpha1

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// The descheduler's convention for evictions in the background.
const (
	// AnnotationEvictsInBackground tells it that a refused eviction of the pod may have begun one.
	AnnotationEvictsInBackground = "descheduler.alpha.kubernetes.io/request-evict-only"
	// AnnotationEvictionInProgress has it count the pod against its limits. Drover's value names the PodMigration.
	AnnotationEvictionInProgress = "descheduler.alpha.kubernetes.io/eviction-in-progress"
)

const (
	// EvictionResponder is Drover's name in a pod's spec.evictionResponders.
	EvictionResponder = "drover.dev/migrate"
	// AnnotationRespondsTo on a PodMigration names the Eviction of lifecycle.k8s.io for which it was made.
	AnnotationRespondsTo = "drover.dev/responds-to"
)

// EvictionPolicy is a value of LabelOnEviction.
type EvictionPolicy string

const (
	// OnEvictionMigrate moves the pod, and evicts it if that fails. It is the default on the Drover runtime.
	OnEvictionMigrate EvictionPolicy = "migrate"
	// OnEvictionHandoff is the same without trying a live move. It is the default for
	// the members of a leader group on other runtimes.
	OnEvictionHandoff EvictionPolicy = "handoff"
	// OnEvictionBlock keeps the pod where it is unless its state can move.
	OnEvictionBlock EvictionPolicy = "block"
	// OnEvictionEvict leaves the eviction alone.
	OnEvictionEvict EvictionPolicy = "evict"
)

// EvictionPolicyOf returns what the pod asks for, or nothing if it does not say.
// A value that it does not know counts as migrate, so "true" opts in.
func EvictionPolicyOf(pod *corev1.Pod) EvictionPolicy {
	text, labelled := pod.Labels[LabelOnEviction]
	switch policy := EvictionPolicy(strings.ToLower(text)); {
	case policy == OnEvictionHandoff, policy == OnEvictionBlock, policy == OnEvictionEvict:
		return policy
	case policy == "false":
		return OnEvictionEvict
	case labelled, pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == RuntimeClass:
		return OnEvictionMigrate
	case pod.Labels[LabelLeaderGroup] != "":
		return OnEvictionHandoff
	}
	return ""
}
