package replacement

import (
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// TolerationLimits returns the seconds after which Kubernetes removes the pod from a node that is lost or declared off.
func TolerationLimits(pod *corev1.Pod) v1alpha1.TolerationLimits {
	limits := v1alpha1.TolerationLimits{}
	for _, taint := range v1alpha1.LossTaints {
		if own := tolerationOf(pod, taint); own != nil && own.TolerationSeconds != nil {
			limits[taint] = *own.TolerationSeconds
		} else if own == nil && taint == corev1.TaintNodeOutOfService {
			limits[taint] = 0
		}
	}
	return limits
}

// Tolerate gives the pod's tolerations their limits, but lifts those of the named taints. Kubernetes lets a
// toleration be added and its limit be changed; one that must go again gets the limit 0.
func Tolerate(pod *corev1.Pod, limits v1alpha1.TolerationLimits, forEver ...string) {
	for taint, limit := range limits {
		if own := tolerationOf(pod, taint); own != nil {
			own.TolerationSeconds = &limit
		}
	}
	for _, taint := range forEver {
		if own := tolerationOf(pod, taint); own != nil {
			own.TolerationSeconds = nil
		} else if _, limited := limits[taint]; limited {
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute})
		}
	}
}

// tolerationOf returns the first that matches, which is the one that Kubernetes goes by.
func tolerationOf(pod *corev1.Pod, taint string) *corev1.Toleration {
	for i := range pod.Spec.Tolerations {
		if own := &pod.Spec.Tolerations[i]; (own.Key == taint || own.Key == "") && (own.Effect == corev1.TaintEffectNoExecute || own.Effect == "") {
			return own
		}
	}
	return nil
}

// isWithdrawn reports whether Tolerate has added a toleration, and taken it back.
func isWithdrawn(toleration corev1.Toleration) bool {
	return toleration.Key == corev1.TaintNodeOutOfService && toleration.TolerationSeconds != nil && *toleration.TolerationSeconds == 0
}
