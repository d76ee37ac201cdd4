package preflight

import (
	"cmp"
	"maps"
	"slices"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// Placement is what the scheduler cannot tell from a replacement. It sees the old
// pod, which will go, and no claim of a placeholder's.
type Placement struct {
	// Barred says, by node, why the pod must not end up there.
	Barred map[string]*v1alpha1.Problem
	// Unattachable holds those of them that are about its volumes.
	Unattachable map[string]*v1alpha1.Problem
	// Hopeless is set if the pod's own constraints bar every other node.
	Hopeless *v1alpha1.Problem
	// Crowded is a topology key, if the pod can move only within its own domain
	// of that, where its anti-affinity allows no second copy.
	Crowded string
}

// NeedsNeighbours reports whether Place and FindRoom need the other pods of the namespace.
func NeedsNeighbours(pod *corev1.Pod) bool {
	attracting, repelling := requiredPodTerms(pod)
	return len(pod.Spec.TopologySpreadConstraints)+len(attracting)+len(repelling) > 0
}

// Place judges the nodes for a pod that leaves its own. target may be empty. bound is as for Volumes.
func (c Cluster) Place(pod *corev1.Pod, target string, bound map[string]*corev1.PersistentVolume, neighbours []corev1.Pod) Placement {
	source := pod.Spec.NodeName
	p := placer{Cluster: c, pod: replacement.AsAsked(pod), neighbours: staying(pod, neighbours)}
	placement := Placement{Barred: map[string]*v1alpha1.Problem{}, Unattachable: map[string]*v1alpha1.Problem{}}
	spread := p.spreadViolations()
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(c.Nodes)), func(name string) bool { return name == source })
	var open []string
	for _, name := range others {
		if problem := c.unattachable(bound, name); problem != nil {
			placement.Unattachable[name] = problem
		}
		if problem := cmp.Or(placement.Unattachable[name], spread[name]); problem != nil {
			placement.Barred[name], placement.Hopeless = problem, cmp.Or(placement.Hopeless, problem)
		}
	}
	if len(placement.Barred) < len(others) {
		placement.Hopeless = nil
	}
	for _, name := range others {
		// The scheduler keeps most pods off a cordoned node by itself, and only while it is cordoned.
		if why := c.Leaving(name); why != "" && (!c.Nodes[name].Spec.Unschedulable || p.toleratesCordon()) {
			placement.Barred[name] = v1alpha1.Problemf(v1alpha1.ReasonTargetUnschedulable, "Node %s %s", name, why)
		} else if why == "" && placement.Barred[name] == nil && p.suits(c.Nodes[name]) && p.tolerates(c.Nodes[name]) && (target == "" || name == target) {
			open = append(open, name)
		}
	}
	p.confine(&placement, source, open)
	return placement
}

type placer struct {
	Cluster
	pod        *corev1.Pod
	neighbours []corev1.Pod
}

// staying leaves out the pod, the replacement that is made for it, and pods that end.
func staying(pod *corev1.Pod, neighbours []corev1.Pod) []corev1.Pod {
	return slices.DeleteFunc(slices.Clone(neighbours), func(other corev1.Pod) bool {
		return other.UID == pod.UID || other.DeletionTimestamp != nil || Finished(&other)
	})
}

func (p placer) suits(node *corev1.Node) bool {
	matches, _ := nodeaffinity.GetRequiredNodeAffinity(p.pod).Match(node) // The API server has validated it.
	return matches
}

func (p placer) tolerates(node *corev1.Node) bool {
	_, found := scheduling.FindMatchingUntoleratedTaint(logr.Discard(), node.Spec.Taints, p.pod.Spec.Tolerations,
		func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }, true)
	return !found
}

func (p placer) toleratesCordon() bool {
	return p.tolerates(&corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}}}})
}

// count returns how many matching neighbours each domain of the given nodes has.
func (p placer) count(selector *metav1.LabelSelector, key string, counts func(*corev1.Node) bool) map[string]int32 {
	domains, domainOf := map[string]int32{}, map[string]string{}
	for name, node := range p.Nodes {
		if domain, has := node.Labels[key]; has && counts(node) {
			domains[domain], domainOf[name] = 0, domain
		}
	}
	for i := range p.neighbours {
		if domain, counted := domainOf[p.neighbours[i].Spec.NodeName]; counted && selects(selector, &p.neighbours[i]) {
			domains[domain]++
		}
	}
	return domains
}

// spreadViolations applies the hard constraints as the scheduler would if the pod were gone.
func (p placer) spreadViolations() map[string]*v1alpha1.Problem {
	violations := map[string]*v1alpha1.Problem{}
	for _, constraint := range p.pod.Spec.TopologySpreadConstraints {
		if constraint.WhenUnsatisfiable != corev1.DoNotSchedule || !selects(constraint.LabelSelector, p.pod) {
			continue
		}
		domains := p.count(constraint.LabelSelector, constraint.TopologyKey, func(node *corev1.Node) bool {
			return (ptr.Deref(constraint.NodeAffinityPolicy, "") == corev1.NodeInclusionPolicyIgnore || p.suits(node)) &&
				(ptr.Deref(constraint.NodeTaintsPolicy, "") != corev1.NodeInclusionPolicyHonor || p.tolerates(node))
		})
		var fewest int32
		if len(domains) >= int(ptr.Deref(constraint.MinDomains, 1)) {
			fewest = slices.Min(slices.Collect(maps.Values(domains)))
		}
		for name, node := range p.Nodes {
			if skew := domains[node.Labels[constraint.TopologyKey]] + 1 - fewest; skew > constraint.MaxSkew {
				violations[name] = v1alpha1.Problemf(v1alpha1.ReasonSpreadViolated, "On node %s the skew over %s would be %d, and at most %d is allowed",
					name, constraint.TopologyKey, skew, constraint.MaxSkew)
			}
		}
	}
	return violations
}

// confine sets Crowded if only the pod itself keeps its replacement off the open nodes
// that could take it. It then bars all others, as the placeholder has no anti-affinity.
func (p placer) confine(placement *Placement, source string, open []string) {
	if p.Nodes[source] == nil {
		return
	}
	key, shared := "", map[string]bool{}
	_, repelling := requiredPodTerms(p.pod)
	for _, term := range repelling {
		if !selects(term.LabelSelector, p.pod) {
			continue // It does not repel a copy of the pod.
		}
		taken := p.count(term.LabelSelector, term.TopologyKey, func(*corev1.Node) bool { return true })
		open = slices.DeleteFunc(open, func(name string) bool { return taken[p.Nodes[name].Labels[term.TopologyKey]] > 0 })
		for _, name := range open {
			if own, has := p.Nodes[source].Labels[term.TopologyKey]; has && p.Nodes[name].Labels[term.TopologyKey] == own {
				key, shared[name] = term.TopologyKey, true
			}
		}
	}
	if len(open) == 0 || slices.ContainsFunc(open, func(name string) bool { return !shared[name] }) {
		return
	}
	placement.Crowded = key
	for name := range p.Nodes {
		if name != source && placement.Barred[name] == nil && !slices.Contains(open, name) {
			placement.Barred[name] = v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The pod's affinity, or its taints, rule out node %s", name)
		}
	}
}
