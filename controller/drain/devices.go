package drain

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/resource"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

func requests(pod *corev1.Pod, name corev1.ResourceName) bool {
	_, has := resource.PodRequests(pod, resource.PodResourcesOptions{})[name]
	return has
}

// claimants returns World.Claimants. The class may also be named as the resource that stands for it.
func claimants(ctx context.Context, api client.Reader, drain *v1alpha1.NodeDrain, pods []corev1.Pod) (sets.Set[types.UID], error) {
	class := strings.TrimPrefix(string(drain.Spec.ResourceName), resourcev1.ResourceDeviceClassPrefix)
	found := sets.New[types.UID]()
	for _, pod := range pods {
		if strings.Contains(class, "/") || slices.ContainsFunc(drain.Status.Pods, func(e entry) bool { return e.UID == pod.UID }) {
			continue
		}
		for _, name := range claimNames(&pod) {
			var claim resourcev1.ResourceClaim
			if err := api.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: name}, &claim); client.IgnoreNotFound(err) != nil && !meta.IsNoMatchError(err) {
				return nil, err
			}
			if hasClass(&claim, class) {
				found.Insert(pod.UID)
			}
		}
	}
	return found, nil
}

// claimNames includes the claims that were made for the pod, from a template or for an extended resource.
func claimNames(pod *corev1.Pod) (names []string) {
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.ResourceClaimName != nil {
			names = append(names, *claim.ResourceClaimName)
		}
	}
	for _, made := range pod.Status.ResourceClaimStatuses {
		if made.ResourceClaimName != nil {
			names = append(names, *made.ResourceClaimName)
		}
	}
	if made := pod.Status.ExtendedResourceClaimStatus; made != nil {
		names = append(names, made.ResourceClaimName)
	}
	return names
}

// hasClass counts, of a request's alternatives, only the one that was allocated.
func hasClass(claim *resourcev1.ResourceClaim, class string) bool {
	allocated := cmp.Or(claim.Status.Allocation, &resourcev1.AllocationResult{}).Devices.Results
	for _, request := range claim.Spec.Devices.Requests {
		if request.Exactly != nil && request.Exactly.DeviceClassName == class {
			return true
		}
		for _, alternative := range request.FirstAvailable {
			if alternative.DeviceClassName == class && slices.ContainsFunc(allocated, func(device resourcev1.DeviceRequestAllocationResult) bool {
				return device.Request == request.Name+"/"+alternative.Name
			}) {
				return true
			}
		}
	}
	return false
}
