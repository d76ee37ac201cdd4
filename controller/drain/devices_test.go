package drain

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
)

func TestADrainOfADeviceClassTakesThePodsThatClaimIt(t *testing.T) {
	const gpu, nic = "gpu.example.com", "nic.example.com"
	exact := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: "exact"}}
	exact.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: gpu}}}
	either := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: "either"}}
	either.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "any", FirstAvailable: []resourcev1.DeviceSubRequest{{Name: "a", DeviceClassName: gpu}, {Name: "b", DeviceClassName: nic}}}}
	either.Status.Allocation = &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{Results: []resourcev1.DeviceRequestAllocationResult{{Request: "any/b"}}}}
	api := fake.NewClientBuilder().WithObjects(exact, either).Build()

	named, made, extended, second := running("named", ""), running("made", ""), running("extended", ""), running("second", "")
	named.Spec.ResourceClaims = []corev1.PodResourceClaim{{ResourceClaimName: new("gone")}, {ResourceClaimName: &exact.Name}}
	made.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{}, {ResourceClaimName: &exact.Name}}
	extended.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{ResourceClaimName: exact.Name}
	second.Spec.ResourceClaims = []corev1.PodResourceClaim{{ResourceClaimName: &either.Name}}
	pods := []corev1.Pod{named, made, extended, second, running("plain", "")}

	for name, want := range map[corev1.ResourceName][]string{
		gpu: {"extended", "made", "named"}, corev1.ResourceName(resourcev1.ResourceDeviceClassPrefix + nic): {"second"}, "example.com/gpu": nil,
	} {
		drain := &v1alpha1.NodeDrain{Spec: v1alpha1.NodeDrainSpec{ResourceName: name}}
		found, err := claimants(t.Context(), api, drain, pods)
		require.NoError(t, err)
		var taken []string
		for _, e := range Decide(World{Drain: drain, Node: &corev1.Node{}, Pods: pods, Claimants: found}).Status.Pods {
			taken = append(taken, e.Name)
		}
		assert.Equal(t, want, taken, name)
	}
}
