// Package packing finds the nodes that can be emptied into the others. It does no I/O.
//
// It is greedy. It takes the nodes that have least to send first, and a node's largest pods first, and gives each the
// fullest node that would have it. A node that takes a pod stays.
package packing

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"

	podresource "k8s.io/component-helpers/resource"

	"drover.dev/drover/controller/preflight"
)

// World is the cluster as it is.
type World struct {
	Cluster    preflight.Cluster
	Pods       []corev1.Pod
	Volumes    []corev1.PersistentVolume
	Migrations []v1alpha1.PodMigration
}

// Plan has the nodes in the order in which they were tried.
type Plan struct {
	Nodes []Node `json:"nodes"`
}

// Node is what would become of one.
type Node struct {
	Name         string `json:"name"`
	CanBeEmptied bool   `json:"canBeEmptied"`
	// Why says why it cannot.
	Why string `json:"why,omitempty"`
	// Pods leaves out those that belong to the node.
	Pods []v1alpha1.DrainedPod `json:"pods,omitempty"`
}

type packer struct {
	cluster preflight.Cluster
	byUID   map[types.UID]*corev1.Pod
	volumes map[types.NamespacedName]*corev1.PersistentVolume
	// onNode and inNamespace have the pods where the plan has put them so far.
	onNode, inNamespace map[string][]*corev1.Pod
	// standbys has the node of each pod's standby, which already takes the room there.
	standbys        map[types.UID]string
	emptied, taking map[string]bool
}

// Pack takes a finished dry run for each node that may be emptied. It changes the world's pods.
func Pack(world World, dryRuns []*v1alpha1.NodeDrain) *Plan {
	p := packer{
		cluster: world.Cluster, byUID: map[types.UID]*corev1.Pod{}, volumes: map[types.NamespacedName]*corev1.PersistentVolume{},
		onNode: map[string][]*corev1.Pod{}, inNamespace: map[string][]*corev1.Pod{}, emptied: map[string]bool{}, taking: map[string]bool{},
		standbys: map[types.UID]string{},
	}
	for _, m := range world.Migrations {
		if m.StandsBy() && m.Status.Phase == v1alpha1.PhaseStandby {
			p.standbys[m.Status.SourcePodUID] = m.Status.TargetNode
		}
	}
	for i := range world.Pods {
		pod := &world.Pods[i]
		p.byUID[pod.UID], p.onNode[pod.Spec.NodeName], p.inNamespace[pod.Namespace] = pod, append(p.onNode[pod.Spec.NodeName], pod), append(p.inNamespace[pod.Namespace], pod)
	}
	for i, volume := range world.Volumes {
		if claim := volume.Spec.ClaimRef; claim != nil {
			p.volumes[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = &world.Volumes[i]
		}
	}
	plan := &Plan{}
	for _, drain := range dryRuns {
		plan.Nodes = append(plan.Nodes, Node{Name: drain.Spec.NodeName, Pods: slices.DeleteFunc(slices.Clone(drain.Status.Pods), func(e v1alpha1.DrainedPod) bool {
			return e.Outcome == v1alpha1.OutcomeSkipped || p.byUID[e.UID] == nil || preflight.Finished(p.byUID[e.UID]) || p.byUID[e.UID].DeletionTimestamp != nil
		})})
	}
	slices.SortStableFunc(plan.Nodes, func(a, b Node) int {
		return cmp.Or(cmp.Compare(a.restarts(), b.restarts()), cmp.Compare(len(a.Pods), len(b.Pods)), cmp.Compare(a.bytes(), b.bytes()))
	})
	for i := range plan.Nodes {
		p.empty(&plan.Nodes[i])
	}
	return plan
}

// restarts counts the pods that would not keep their state.
func (n Node) restarts() (count int) {
	for _, pod := range n.Pods {
		if pod.Outcome != v1alpha1.OutcomeMoved {
			count++
		}
	}
	return count
}

func (n Node) bytes() (sum int64) {
	for _, pod := range n.Pods {
		sum += pod.Bytes
	}
	return sum
}

// empty places all of a node's pods, or none.
func (p packer) empty(node *Node) {
	if p.taking[node.Name] {
		node.Why, node.Pods = "It takes pods of the nodes that are emptied.", nil
		return
	}
	slices.SortStableFunc(node.Pods, func(a, b v1alpha1.DrainedPod) int { return cmp.Compare(weight(p.byUID[b.UID]), weight(p.byUID[a.UID])) })
	blocked := 0
	for i := range node.Pods {
		if !p.place(&node.Pods[i]) {
			blocked++
		}
	}
	node.CanBeEmptied = blocked == 0
	p.emptied[node.Name] = node.CanBeEmptied
	for _, entry := range node.Pods {
		if entry.TargetNode != "" && node.CanBeEmptied {
			p.taking[entry.TargetNode] = true
		} else if entry.TargetNode != "" {
			p.move(p.byUID[entry.UID], node.Name)
		}
	}
	if !node.CanBeEmptied {
		node.Why = fmt.Sprintf("Of its %d pods, %d cannot leave.", len(node.Pods), blocked)
	}
}

// place reports whether the pod can leave, and otherwise notes why not.
func (p packer) place(entry *v1alpha1.DrainedPod) bool {
	pod := p.byUID[entry.UID]
	if entry.TargetNode, entry.TargetPod, entry.Migration = "", "", ""; entry.Outcome == v1alpha1.OutcomeBlocked || entry.Outcome == v1alpha1.OutcomeLost {
		return false
	}
	if node := p.standbys[pod.UID]; node != "" && !p.emptied[node] && entry.Outcome == v1alpha1.OutcomeMoved {
		entry.TargetNode = node
		return true
	}
	pod.Spec.PreemptionPolicy = new(corev1.PreemptNever) // Room that another pod must die for is none.
	candidates := slices.Sorted(maps.Keys(p.cluster.Nodes))
	if needs, problem := p.cluster.Needs(pod, v1alpha1.SourceReport{MemoryBytes: entry.Bytes}); problem == nil && entry.Outcome == v1alpha1.OutcomeMoved {
		candidates = p.cluster.Census(needs).Fit
	}
	var neighbours []corev1.Pod
	if preflight.NeedsNeighbours(pod) {
		neighbours = values(p.inNamespace[pod.Namespace])
	}
	barred := p.cluster.Place(pod, "", p.volumesOf(pod), neighbours).Barred
	candidates = slices.DeleteFunc(candidates, func(name string) bool { return name == pod.Spec.NodeName || p.emptied[name] || barred[name] != nil })
	slices.SortStableFunc(candidates, func(a, b string) int { return cmp.Compare(len(p.onNode[b]), len(p.onNode[a])) })
	room, _ := p.cluster.FindRoom(pod, candidates, neighbours, func(node string) ([]corev1.Pod, error) { return values(p.onNode[node]), nil })
	if room.Lack != nil {
		entry.Outcome, entry.Reason, entry.Message = v1alpha1.OutcomeBlocked, room.Lack.Reason, room.Lack.Sentence()
		return false
	}
	entry.TargetNode = room.Node
	p.move(pod, room.Node)
	return true
}

func (p packer) move(pod *corev1.Pod, to string) {
	*pod = *replacement.AsAsked(pod)
	p.onNode[pod.Spec.NodeName] = slices.DeleteFunc(p.onNode[pod.Spec.NodeName], func(other *corev1.Pod) bool { return other == pod })
	pod.Spec.NodeName, p.onNode[to] = to, append(p.onNode[to], pod)
}

func (p packer) volumesOf(pod *corev1.Pod) map[string]*corev1.PersistentVolume {
	bound := map[string]*corev1.PersistentVolume{}
	for _, volume := range pod.Spec.Volumes {
		if claim := volume.PersistentVolumeClaim; claim != nil {
			bound[claim.ClaimName] = p.volumes[types.NamespacedName{Namespace: pod.Namespace, Name: claim.ClaimName}]
		}
	}
	return bound
}

// weight takes a core for as scarce as 4 GiB.
func weight(pod *corev1.Pod) int64 {
	const bytesPerMillicore = 4 << 20
	requests := podresource.PodRequests(pod, podresource.PodResourcesOptions{})
	return requests.Memory().Value() + requests.Cpu().MilliValue()*bytesPerMillicore
}

func values(pods []*corev1.Pod) (copies []corev1.Pod) {
	for _, pod := range pods {
		copies = append(copies, *pod)
	}
	return copies
}
