package preflight

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// Room is a node that the scheduler would accept for a copy of a pod, or why there is none.
type Room struct {
	Node string
	Lack *v1alpha1.Problem
}

// FindRoom applies the default scheduler's filters to the candidates, in order, until one passes. neighbours are
// as for Place, and podsOn returns the pods that a node has or is promised.
func (c Cluster) FindRoom(pod *corev1.Pod, candidates []string, neighbours []corev1.Pod, podsOn func(node string) ([]corev1.Pod, error)) (Room, error) {
	p := placer{Cluster: c, pod: replacement.AsAsked(pod), neighbours: staying(pod, neighbours)}
	affinities, misfits := p.affinities(), map[string][]string{}
	for _, name := range candidates {
		why := cmp.Or(p.unsuitable(name), affinities(c.Nodes[name]))
		if why == "" {
			residents, err := podsOn(name)
			if err != nil {
				return Room{}, err
			}
			why = p.crowdedOut(c.Nodes[name], residents)
		}
		if why == "" {
			return Room{Node: name}, nil
		}
		misfits[why] = append(misfits[why], name)
	}
	var parts []string
	for _, why := range slices.Sorted(maps.Keys(misfits)) {
		if nodes := misfits[why]; len(nodes) == 1 {
			parts = append(parts, nodes[0]+" "+why)
		} else {
			parts = append(parts, fmt.Sprintf("each of %d nodes %s", len(nodes), why))
		}
	}
	return Room{Lack: v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node would take the replacement now: %s", cmp.Or(strings.Join(parts, "; "), "none is left to choose from"))}, nil
}

// Admits reports whether the named node's kubelet would take the pod beside its residents.
func (c Cluster) Admits(node string, pod *corev1.Pod, residents []corev1.Pod) bool {
	pod = pod.DeepCopy()
	pod.Spec.PreemptionPolicy = new(corev1.PreemptNever)
	return c.Nodes[node] != nil && placer{Cluster: c, pod: pod}.crowdedOut(c.Nodes[node], residents) == ""
}

func (p placer) unsuitable(name string) string {
	switch node := p.Nodes[name]; {
	case !p.Ready(name):
		return "is not ready"
	case p.Leaving(name) != "":
		return p.Leaving(name)
	case !p.suits(node):
		return "does not match the pod's node affinity"
	case !p.tolerates(node):
		return "has a taint that the pod does not tolerate"
	}
	return ""
}

// affinities returns why the pod's required terms about the pods of its namespace rule a node out.
func (p placer) affinities() func(*corev1.Node) string {
	type rule struct {
		key     string
		domains map[string]int32
		wanted  bool
	}
	var rules []rule
	attracting, repelling := requiredPodTerms(p.pod)
	for i, term := range slices.Concat(attracting, repelling) {
		wanted := i < len(attracting)
		domains := p.count(term.LabelSelector, term.TopologyKey, func(*corev1.Node) bool { return true })
		if own, has := p.Nodes[p.pod.Spec.NodeName]; has && wanted && selects(term.LabelSelector, p.pod) {
			domains[own.Labels[term.TopologyKey]]++
		}
		if len(term.Namespaces) == 0 && term.NamespaceSelector == nil {
			rules = append(rules, rule{term.TopologyKey, domains, wanted})
		}
	}
	return func(node *corev1.Node) string {
		if slices.ContainsFunc(rules, func(r rule) bool { return r.domains[node.Labels[r.key]] > 0 != r.wanted }) {
			return "is ruled out by the pod's affinity or anti-affinity to others"
		}
		return ""
	}
}

func requiredPodTerms(pod *corev1.Pod) (attracting, repelling []corev1.PodAffinityTerm) {
	affinity := ptr.Deref(pod.Spec.Affinity, corev1.Affinity{})
	return ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution,
		ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution
}

// crowdedOut leaves out the residents that the pod would preempt.
func (p placer) crowdedOut(node *corev1.Node, residents []corev1.Pod) string {
	preempts := ptr.Deref(p.pod.Spec.PreemptionPolicy, corev1.PreemptLowerPriority) != corev1.PreemptNever
	wanted, ports, free := requests(p.pod), hostPorts(p.pod), node.Status.Allocatable.DeepCopy()
	for i := range residents {
		resident := &residents[i]
		if Finished(resident) || preempts && scheduling.PodPriority(resident) < scheduling.PodPriority(p.pod) {
			continue
		}
		if slices.ContainsFunc(hostPorts(resident), func(port corev1.ContainerPort) bool { return slices.Contains(ports, port) }) {
			return "has one of the pod's host ports in use"
		}
		for name, quantity := range requests(resident) {
			if left, has := free[name]; has {
				left.Sub(quantity)
				free[name] = left
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if quantity := wanted[name]; !quantity.IsZero() && quantity.Cmp(free[name]) > 0 {
			return "has too little room for " + string(name)
		}
	}
	return ""
}

func requests(pod *corev1.Pod) corev1.ResourceList {
	list := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	list[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return list
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for _, container := range replacement.LongRunning(&pod.Spec) {
		for _, port := range container.Ports {
			if port.HostPort != 0 {
				ports = append(ports, corev1.ContainerPort{HostPort: port.HostPort, Protocol: port.Protocol})
			}
		}
	}
	return ports
}
