package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// endpointsOf goes by address, since the stand-in for a sequential move's pod names none.
func endpointsOf(s *Space) sets.Set[string] {
	addresses := sets.New[string]()
	var list discoveryv1.EndpointSliceList
	require.NoError(s, API.List(s.Context(), &list, client.InNamespace(s.Namespace)))
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			addresses.Insert(endpoint.Addresses...)
		}
	}
	return addresses
}

func TestAParkedPodIsInNoServiceThatPublishesUnreadyPods(t *testing.T) {
	Long(t)
	for name, keepName := range map[string]bool{"copy": false, "placeholder": true} {
		t.Run(name, func(t *testing.T) {
			s := NewSpace(t)
			pod := s.Start(WithoutInterim(SubjectPod("member")))
			s.Create(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "members"}, Spec: corev1.ServiceSpec{
				Selector: pod.Labels, PublishNotReadyAddresses: true, Ports: []corev1.ServicePort{{Port: SubjectPort}},
			}})
			stall := StallAt(t, Node1, AfterDump)
			how := Live(pod, Node2.Name)
			how.KeepName = &keepName
			m := s.Begin(how)
			stall.AwaitReached()

			// The endpoints' controller has seen the parked pod by the time that it has seen a later one.
			later := StockPodOn("later", Node3)
			later.Labels = pod.Labels
			later = s.Start(later)
			Eventually(t, func() error {
				return Expect(endpointsOf(s).Has(later.Status.PodIP), "the later pod is no endpoint")
			})
			assert.Equal(t, sets.New(pod.Status.PodIP, later.Status.PodIP), endpointsOf(s))

			stall.Lift()
			_, moved := s.Succeeded(m, v1alpha1.StrategyLive)
			assert.Equal(t, pod.Labels, moved.Labels)
			assert.NotContains(t, moved.Annotations, v1alpha1.AnnotationWithheld)
		})
	}
}
