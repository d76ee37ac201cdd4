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
	s = settings{period: 2 * time.Second, timeout: time.Second, threshold: 3}
	if pod.Spec.HostNetwork {
		return s, errors.New("a pod on its node's network has no address of its own to probe")
	}
	if s.address, err = netip.ParseAddr(pod.Status.PodIP); err != nil {
		return s, err
	}
	for _, setting := range []struct {
		annotation string
		parse      func(string) error
	}{
		{v1alpha1.AnnotationConditionProbe, func(text string) (err error) { s.hook, err = v1alpha1.ParseHook(text); return err }},
		{v1alpha1.AnnotationProbePeriod, func(text string) (err error) {
			s.period, err = v1alpha1.ParseDuration(text, shortest, longestPeriod)
			return err
		}},
		{v1alpha1.AnnotationProbeTimeout, func(text string) (err error) {
			s.timeout, err = v1alpha1.ParseDuration(text, shortest, longestTimeout)
			return err
		}},
		{v1alpha1.AnnotationProbeFailureThreshold, func(text string) (err error) {
			if s.threshold, err = strconv.Atoi(strings.TrimSpace(text)); err != nil || s.threshold < 1 || s.threshold > maxThreshold {
				return fmt.Errorf("%.40q is not a number from 1 to %d", text, maxThreshold)
			}
			return nil
		}},
	} {
		if text, set := pod.Annotations[setting.annotation]; set {
			if err := setting.parse(text); err != nil {
				return s, fmt.Errorf("the annotation %s is malformed: %w", setting.annotation, err)
			}
		}
	}
	return s, nil
}
