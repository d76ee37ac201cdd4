package replacement

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestAPodOutstaysEveryLimitAndIsThenAsItWas(t *testing.T) {
	limited := func(key string, seconds int64) corev1.Toleration {
		return corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: &seconds}
	}
	defaults := []corev1.Toleration{limited(corev1.TaintNodeNotReady, 300), limited(corev1.TaintNodeUnreachable, 300)}
	for name, tolerations := range map[string][]corev1.Toleration{
		"defaults":       defaults,
		"any taint":      {limited("", 600)},
		"for ever":       {{Operator: corev1.TolerationOpExists}},
		"out of service": append([]corev1.Toleration{limited(corev1.TaintNodeOutOfService, 5)}, defaults...),
	} {
		before := &corev1.Pod{Spec: corev1.PodSpec{Tolerations: tolerations}}
		pod, limits := before.DeepCopy(), TolerationLimits(before)

		Tolerate(pod, limits, v1alpha1.LossTaints...)
		assert.Empty(t, TolerationLimits(pod), name)

		Tolerate(pod, limits)
		assert.Equal(t, limits, TolerationLimits(pod), name)
		assert.Equal(t, Sum(before), Sum(pod), name)
	}
}
