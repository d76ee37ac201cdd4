package identity

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestAPodHasAStandInWhereNoOtherWouldAnswer(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "moving"}, Spec: corev1.PodSpec{Subdomain: "named"}}
	slice := func(service string, headless bool, of types.UID, ready bool) discoveryv1.EndpointSlice {
		labels := map[string]string{discoveryv1.LabelServiceName: service}
		if headless {
			labels[corev1.IsHeadlessService] = ""
		}
		return discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Ports:      []discoveryv1.EndpointPort{{Protocol: new(corev1.ProtocolTCP)}, {Protocol: new(corev1.ProtocolUDP)}},
			Endpoints:  []discoveryv1.Endpoint{{TargetRef: &corev1.ObjectReference{UID: of}, Conditions: discoveryv1.EndpointConditions{Ready: &ready}}},
		}
	}
	type standIn struct {
		ready bool
		ports int
	}

	got := map[string]standIn{}
	for _, made := range standIns(pod, []discoveryv1.EndpointSlice{
		slice("named", true, "moving", true), slice("named", true, "other", true), slice("headless", true, "moving", true),
		slice("alone", false, "moving", true), slice("alone", false, "other", false),
		slice("shared", false, "moving", true), slice("shared", false, "other", true),
		slice("unready", false, "moving", false), slice("foreign", false, "other", true),
	}) {
		got[made.Labels[discoveryv1.LabelServiceName]] = standIn{isReady(made.Endpoints[0]), len(made.Ports)}
	}

	assert.Equal(t, map[string]standIn{"named": {true, 2}, "alone": {false, 1}}, got)
}
