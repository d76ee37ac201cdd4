package identity

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// KeepEndpoints stands in for the pod of a sequential move in its Services, for as long as owner lasts. Its DNS name
// goes on resolving, and new connections wait where they would be refused. That needs addresses that will lead to the replacement.
func KeepEndpoints(ctx context.Context, api client.Client, m *v1alpha1.PodMigration, pod *corev1.Pod, owner metav1.OwnerReference) error {
	plan := m.Status.Ledger.Addresses
	if !m.Status.Sequential || !plan.Pinned && !plan.Passing && !slices.Contains(plan.Kept, pod.Status.PodIP) {
		return nil
	}
	var list discoveryv1.EndpointSliceList
	if err := api.List(ctx, &list, client.InNamespace(pod.Namespace), client.HasLabels{discoveryv1.LabelServiceName}); err != nil {
		return err
	}
	for _, slice := range standIns(pod, list.Items) {
		slice.OwnerReferences = []metav1.OwnerReference{owner}
		if err := api.Create(ctx, slice); err != nil {
			return err
		}
	}
	return nil
}

func standIns(pod *corev1.Pod, all []discoveryv1.EndpointSlice) (made []*discoveryv1.EndpointSlice) {
	for _, slice := range all {
		i := slices.IndexFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return isOf(e, pod) })
		if i < 0 {
			continue
		}
		own, service := slice.Endpoints[i], slice.Labels[discoveryv1.LabelServiceName]
		standIn := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, GenerateName: service + "-drover-", Labels: map[string]string{
				discoveryv1.LabelServiceName: service, discoveryv1.LabelManagedBy: v1alpha1.GroupVersion.Group,
			}},
			AddressType: slice.AddressType, Ports: slice.Ports,
			Endpoints: []discoveryv1.Endpoint{{Addresses: own.Addresses, Hostname: own.Hostname, Conditions: own.Conditions}},
		}
		switch headless := metav1.HasLabel(slice.ObjectMeta, corev1.IsHeadlessService); {
		case headless && service == pod.Spec.Subdomain:
			standIn.Labels[corev1.IsHeadlessService] = ""
		case !headless && isReady(own) && !othersServe(service, pod, all):
			// A proxy uses such an endpoint only while the Service has no ready one.
			standIn.Endpoints[0].Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
			standIn.Ports = slices.DeleteFunc(slices.Clone(slice.Ports), func(port discoveryv1.EndpointPort) bool {
				return ptr.Deref(port.Protocol, corev1.ProtocolTCP) != corev1.ProtocolTCP
			})
		default:
			continue
		}
		made = append(made, standIn)
	}
	return made
}

// othersServe reports whether another pod takes the Service's connections meanwhile. A stand-in could
// then do only harm: of two endpoints with one address, a proxy goes by either.
func othersServe(service string, pod *corev1.Pod, all []discoveryv1.EndpointSlice) bool {
	return slices.ContainsFunc(all, func(slice discoveryv1.EndpointSlice) bool {
		return slice.Labels[discoveryv1.LabelServiceName] == service &&
			slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return isReady(e) && !isOf(e, pod) })
	})
}

func isOf(e discoveryv1.Endpoint, pod *corev1.Pod) bool {
	return e.TargetRef != nil && e.TargetRef.UID == pod.UID
}

func isReady(e discoveryv1.Endpoint) bool { return ptr.Deref(e.Conditions.Ready, true) }
