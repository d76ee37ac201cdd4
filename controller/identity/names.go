package identity

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// KeepDNSName has the name that a headless Service gives a pod go on resolving while no pod has it, for as long as
// owner lasts. It copies the pod's endpoints, and only if their addresses will lead to the replacement.
func KeepDNSName(ctx context.Context, api client.Client, m *v1alpha1.PodMigration, pod *corev1.Pod, owner metav1.OwnerReference) error {
	plan := m.Status.Ledger.Addresses
	if pod.Spec.Subdomain == "" || !m.Status.Sequential || !plan.Pinned && !plan.Passing && !slices.Contains(plan.Kept, pod.Status.PodIP) {
		return nil
	}
	labels := map[string]string{discoveryv1.LabelServiceName: pod.Spec.Subdomain, corev1.IsHeadlessService: ""}
	var list discoveryv1.EndpointSliceList
	if err := api.List(ctx, &list, client.InNamespace(pod.Namespace), client.MatchingLabels(labels)); err != nil {
		return err
	}
	labels[discoveryv1.LabelManagedBy] = v1alpha1.GroupVersion.Group
	for _, slice := range list.Items {
		i := slices.IndexFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return e.TargetRef != nil && e.TargetRef.UID == pod.UID })
		if i < 0 {
			continue
		}
		own := slice.Endpoints[i]
		err := api.Create(ctx, &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Namespace: pod.Namespace, GenerateName: pod.Spec.Subdomain + "-drover-", Labels: labels, OwnerReferences: []metav1.OwnerReference{owner}},
			AddressType: slice.AddressType, Ports: slice.Ports,
			Endpoints: []discoveryv1.Endpoint{{Addresses: own.Addresses, Hostname: own.Hostname, Conditions: own.Conditions}},
		})
		if err != nil {
			return err
		}
	}
	return nil
}
