package v1alpha1

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

const (
	// AnnotationKeepName lets a bare pod get a new name, if it is "false".
	AnnotationKeepName = "drover.dev/keep-name"

	// AnnotationKeepAddress overrides, with "true" or "false", whether a pod's address goes on working after a live move.
	AnnotationKeepAddress = "drover.dev/keep-address"

	// AnnotationKeepLogs has the replacement's logs begin with the old pod's, if it is "true".
	AnnotationKeepLogs = "drover.dev/keep-logs"

	// AnnotationBeforeMove names, as "PORT/PATH", the hook that may delay or decline a live move.
	AnnotationBeforeMove = "drover.dev/before-move"

	// AnnotationAfterMove names the one that is told of it.
	AnnotationAfterMove = "drover.dev/after-move"

	// TokenFinalizer keeps the object of a pod that has moved, and so its service account token, for a minute.
	TokenFinalizer = "drover.dev/token"
)

// OnlyHoldsToken reports whether the pod has gone from its node, and TokenFinalizer alone keeps its object.
func OnlyHoldsToken(pod *corev1.Pod) bool {
	return pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0 && slices.Equal(pod.Finalizers, []string{TokenFinalizer})
}
