package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/controller/preflight"
)

const (
	safeToEvict       = "cluster-autoscaler.kubernetes.io/safe-to-evict"
	safeLocalVolumes  = safeToEvict + "-local-volumes"
	scaleDownDisabled = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
	doNotDisrupt      = "karpenter.sh/do-not-disrupt"
)

// Obstacle is something that keeps an autoscaler from evicting a pod at all, so that Drover is never asked to move it.
type Obstacle struct {
	Message string `json:"message"`
	Advice  string `json:"advice"`
}

// hasAutoscaler knows Karpenter by its resources, and cluster-autoscaler by the status that it publishes.
func hasAutoscaler(ctx context.Context, api client.Client) bool {
	_, err := api.RESTMapper().RESTMapping(schema.GroupKind{Group: "karpenter.sh", Kind: "NodePool"})
	return err == nil || api.Get(ctx, client.ObjectKey{Namespace: metav1.NamespaceSystem, Name: "cluster-autoscaler-status"}, &corev1.ConfigMap{}) == nil
}

// addObstacles fills in those of each pod's forecast. It leaves out what the user may not read.
func addObstacles(ctx context.Context, api client.Client, pods []corev1.Pod, forecasts []Forecast) error {
	budgets, nodes := map[string]*policyv1.PodDisruptionBudgetList{}, map[string]*corev1.Node{"": {}}
	for i := range pods {
		pod, node := &pods[i], pods[i].Spec.NodeName
		if budgets[pod.Namespace] == nil {
			budgets[pod.Namespace] = &policyv1.PodDisruptionBudgetList{}
			if err := api.List(ctx, budgets[pod.Namespace], client.InNamespace(pod.Namespace)); err != nil && !apierrors.IsForbidden(err) {
				return err
			}
		}
		if nodes[node] == nil {
			nodes[node] = &corev1.Node{}
			if err := api.Get(ctx, client.ObjectKey{Name: node}, nodes[node]); client.IgnoreNotFound(err) != nil && !apierrors.IsForbidden(err) {
				return err
			}
		}
		forecasts[i].Autoscalers = obstacles(pod, nodes[node], preflight.BudgetsOf(pod, budgets[pod.Namespace].Items))
	}
	return nil
}

func obstacles(pod *corev1.Pod, node *corev1.Node, budgets []policyv1.PodDisruptionBudget) (found []Obstacle) {
	if preflight.OfItsNode(pod) {
		return nil
	}
	addf := func(advice, format string, args ...any) {
		found = append(found, Obstacle{fmt.Sprintf(format, args...), advice})
	}
	const remove, annotate = "Remove the annotation.", "Annotate the pod with " + safeToEvict + "=true."
	for _, key := range []string{scaleDownDisabled, doNotDisrupt} {
		if node.Annotations[key] == "true" {
			addf(remove, "Node %s has %s", node.Name, key)
		}
	}
	if pod.Annotations[doNotDisrupt] == "true" {
		addf(remove, "Karpenter leaves a pod that has %s", doNotDisrupt)
	}
	if problem := preflight.Disruption(pod, budgets); problem != nil {
		addf("Let the budget allow one disruption.", "Neither Karpenter nor cluster-autoscaler tries to evict while %s", problem.Message)
	}
	if len(budgets) > 1 {
		addf("Let one budget select the pod.", "No eviction passes %d PodDisruptionBudgets", len(budgets))
	}
	switch pod.Annotations[safeToEvict] {
	case "true":
		return found
	case "false":
		addf(remove, "cluster-autoscaler leaves a pod that has %s=false", safeToEvict)
	}
	if preflight.Bare(pod) {
		addf(annotate, "cluster-autoscaler leaves a pod that has no controller")
	}
	if pod.Namespace == metav1.NamespaceSystem && len(budgets) == 0 {
		addf(annotate, "cluster-autoscaler leaves a pod of kube-system that has no PodDisruptionBudget")
	}
	for _, volume := range pod.Spec.Volumes {
		local := volume.HostPath != nil || volume.EmptyDir != nil && volume.EmptyDir.Medium != corev1.StorageMediumMemory
		if local && !slices.Contains(strings.Split(pod.Annotations[safeLocalVolumes], ","), volume.Name) {
			addf(annotate, "cluster-autoscaler leaves a pod that has local storage, as volume %s is", volume.Name)
		}
	}
	return found
}
