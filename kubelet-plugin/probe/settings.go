package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

const (
	shortest, longestPeriod, longestTimeout = 200 * time.Millisecond, time.Hour, 30 * time.Second
	maxThreshold                            = 100
)

type settings struct {
	hook            v1alpha1.Hook
	address         netip.Addr
	period, timeout time.Duration
	threshold       int
}

// settingsOf reads those of a pod that runs, and has the annotation.
func settingsOf(pod *corev1.Pod) (s settings, err error) {
	s = settings{threshold: 3}
	if pod.Spec.HostNetwork {
		return s, errors.New("a pod on its node's network has no address of its own to probe")
	}
	if s.address, err = netip.ParseAddr(pod.Status.PodIP); err != nil {
		return s, err
	}
	if s.hook, err = v1alpha1.ParseHook(pod.Annotations[v1alpha1.AnnotationConditionProbe]); err != nil {
		return s, malformed(v1alpha1.AnnotationConditionProbe, err)
	}
	if s.period, err = v1alpha1.DurationOr(pod, v1alpha1.AnnotationProbePeriod, 2*time.Second, shortest, longestPeriod); err != nil {
		return s, malformed(v1alpha1.AnnotationProbePeriod, err)
	}
	if s.timeout, err = v1alpha1.DurationOr(pod, v1alpha1.AnnotationProbeTimeout, time.Second, shortest, longestTimeout); err != nil {
		return s, malformed(v1alpha1.AnnotationProbeTimeout, err)
	}
	if text, set := pod.Annotations[v1alpha1.AnnotationProbeFailureThreshold]; set {
		if s.threshold, err = strconv.Atoi(strings.TrimSpace(text)); err != nil || s.threshold < 1 || s.threshold > maxThreshold {
			return s, malformed(v1alpha1.AnnotationProbeFailureThreshold, fmt.Errorf("%.40q is not a number from 1 to %d", text, maxThreshold))
		}
	}
	return s, nil
}

func malformed(annotation string, err error) error {
	return fmt.Errorf("the annotation %s is malformed: %w", annotation, err)
}
