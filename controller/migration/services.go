package migration

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// serviceLabels returns the labels to take off a pod so that it leaves its
// Services, or only those that send traffic to pods which are not ready. It picks none of kept.
func serviceLabels(ctx context.Context, api client.Reader, pod *corev1.Pod, onlyHeedless bool, kept ...string) (map[string]string, error) {
	var services corev1.ServiceList
	var policies networkingv1.NetworkPolicyList
	if err := errors.Join(api.List(ctx, &services, client.InNamespace(pod.Namespace)), api.List(ctx, &policies)); err != nil {
		return nil, err
	}
	services.Items = slices.DeleteFunc(services.Items, func(s corev1.Service) bool { return onlyHeedless && !s.Spec.PublishNotReadyAddresses })
	return labelsToLeave(pod, services.Items, policies.Items, kept...), nil
}

// withholdLabels comes before the replacement has an address. A placeholder needs no label once it has its node. A pod
// keeps those that the cluster's policies require, which is better than that it cannot move.
func withholdLabels(ctx context.Context, api client.Client, pod *corev1.Pod, placeholder bool) error {
	withhold := func(labels map[string]string) error {
		// Any change to a pod that is starting can cost it a second of its kubelet's.
		if len(labels) == 0 || metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationWithheld) {
			return nil
		}
		return patchPod(ctx, api, pod, func(pod *corev1.Pod) { replacement.Withhold(pod, labels) })
	}
	if placeholder {
		if err := withhold(replacement.OwnersLabels(pod)); replacement.Rejection(err) == nil {
			return err
		}
	}
	labels, err := serviceLabels(ctx, api, pod, true)
	if err != nil {
		return err
	}
	if err = withhold(labels); replacement.Rejection(err) != nil {
		log.FromContext(ctx).Error(err, "The parked pod stays in the Services that publish pods which are not ready")
		return nil
	}
	return err
}

// labelsToLeave picks one label of each Service that selects the pod. It picks
// none by which a network policy may select the pod; from a Service that has no
// other, the pod leaves only as it is deleted.
func labelsToLeave(pod *corev1.Pod, services []corev1.Service, policies []networkingv1.NetworkPolicy, kept ...string) map[string]string {
	guarded := policyKeys(pod.Namespace, policies).Insert(kept...)
	picked := map[string]string{}
	for _, service := range services {
		selector := service.Spec.Selector
		if !labels.SelectorFromSet(selector).Matches(labels.Set(pod.Labels)) {
			continue
		}
		keys := slices.Sorted(maps.Keys(selector))
		if i := slices.IndexFunc(keys, func(key string) bool { return !guarded.Has(key) }); i >= 0 {
			picked[keys[i]] = selector[keys[i]]
		}
	}
	return picked
}

func policyKeys(namespace string, policies []networkingv1.NetworkPolicy) sets.Set[string] {
	keys := sets.New[string]()
	add := func(selector *metav1.LabelSelector) { keys.Insert(replacement.SelectorKeys(selector)...) }
	for _, policy := range policies {
		local := policy.Namespace == namespace
		if local {
			add(&policy.Spec.PodSelector)
		}
		var peers []networkingv1.NetworkPolicyPeer
		for _, rule := range policy.Spec.Ingress {
			peers = append(peers, rule.From...)
		}
		for _, rule := range policy.Spec.Egress {
			peers = append(peers, rule.To...)
		}
		for _, peer := range peers {
			if peer.PodSelector != nil && (local || peer.NamespaceSelector != nil) {
				add(peer.PodSelector)
			}
		}
	}
	return keys
}
