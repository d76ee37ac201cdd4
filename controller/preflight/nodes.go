package preflight

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/version"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// Cluster holds the nodes and what their agents publish, by name. Its objects
// are shared and must not be changed.
type Cluster struct {
	Nodes  map[string]*corev1.Node
	Agents map[string]*v1alpha1.MigrationNode
	// Drains names, by node, a NodeDrain that is under way or about to be.
	Drains map[string]string
	// Attachments is needed only to place a pod that has claims.
	Attachments Attachments
}

// NewCluster keeps pointers into the lists.
func NewCluster(nodes []corev1.Node, agents []v1alpha1.MigrationNode, drains []v1alpha1.NodeDrain, now time.Time) Cluster {
	cluster := Cluster{Nodes: map[string]*corev1.Node{}, Agents: map[string]*v1alpha1.MigrationNode{}, Drains: map[string]string{}}
	for i := range drains {
		if d := &drains[i]; d.Imminent(now) {
			cluster.Drains[d.Spec.NodeName] = d.Name
		}
	}
	for i := range nodes {
		cluster.Nodes[nodes[i].Name] = &nodes[i]
	}
	for i := range agents {
		cluster.Agents[agents[i].Name] = &agents[i]
	}
	return cluster
}

// leavingTaints are what autoscalers and termination handlers put on a node that is about to go.
var leavingTaints = []string{
	"ToBeDeletedByClusterAutoscaler",
	"karpenter.sh/disrupted",
	"aws-node-termination-handler/spot-itn",
	"cloud.google.com/impending-node-termination",
}

// Leaving says why pods are leaving the named node, or are about to. Otherwise it is empty.
func (c Cluster) Leaving(name string) string {
	switch node := c.Nodes[name]; {
	case node == nil:
	case node.Spec.Unschedulable:
		return "is cordoned"
	case c.Drains[name] != "":
		return "is about to be drained by NodeDrain " + c.Drains[name]
	case node.DeletionTimestamp != nil:
		return "is being deleted"
	default:
		for _, taint := range node.Spec.Taints {
			if slices.Contains(leavingTaints, taint.Key) {
				return "has the taint " + taint.Key
			}
		}
	}
	return ""
}

// Target returns why the named node cannot take a pod from the source node in any way.
func (c Cluster) Target(name, source string) *v1alpha1.Problem {
	node := c.Nodes[name]
	switch {
	case name == source:
		return v1alpha1.Problemf(v1alpha1.ReasonTargetIsSource, "The pod already runs on node %s", name)
	case node == nil:
		return v1alpha1.Problemf(v1alpha1.ReasonTargetNotFound, "There is no node %s", name)
	case c.Leaving(name) != "":
		return v1alpha1.Problemf(v1alpha1.ReasonTargetUnschedulable, "Node %s %s", name, c.Leaving(name))
	case !c.Ready(name):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetUnschedulable, "Node %s is not ready", name)
	}
	return nil
}

// Ready reports whether the named node exists and is ready.
func (c Cluster) Ready(name string) bool { return NodeReady(c.Nodes[name]) }

// NodeReady is false for nil.
func NodeReady(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Status.Conditions, func(condition corev1.NodeCondition) bool {
		return condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue
	})
}

// OutOfService reports whether the node was deleted or declared shut down.
func (c Cluster) OutOfService(name string) bool {
	node := c.Nodes[name]
	return node == nil || slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Key == corev1.TaintNodeOutOfService
	})
}

// Capable returns why the named node cannot take part in a live move.
func (c Cluster) Capable(name string) *v1alpha1.Problem {
	agent := c.Agents[name]
	if agent == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonNodeNotCapable, "Node %s has no Drover agent", name)
	}
	if meta.IsStatusConditionTrue(agent.Status.Conditions, v1alpha1.ConditionReady) {
		return nil
	}
	if ready := meta.FindStatusCondition(agent.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Message != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonNodeNotCapable, "Node %s has not passed its self-test: %s", name, ready.Message)
	}
	return v1alpha1.Problemf(v1alpha1.ReasonNodeNotCapable, "Node %s has not passed its self-test", name)
}

// Needs is what a live move asks of its target.
type Needs struct {
	// Source has no name if the pod comes from the store.
	Source *v1alpha1.MigrationNode
	Origin replacement.Origin
	// MemoryBytes and FileBytes are zero until the source agent has measured them.
	MemoryBytes, FileBytes int64
	// Reliances are likewise empty until it has looked.
	Reliances []v1alpha1.Reliance
}

// Needs returns what a live move of the pod asks, or why its own node rules one out.
func (c Cluster) Needs(pod *corev1.Pod, measured v1alpha1.SourceReport) (Needs, *v1alpha1.Problem) {
	if problem := c.Capable(pod.Spec.NodeName); problem != nil {
		return Needs{}, problem
	}
	source := c.Agents[pod.Spec.NodeName]
	origin, problem := replacement.OriginOf(pod, source)
	return Needs{Source: source, Origin: origin, MemoryBytes: measured.MemoryBytes, FileBytes: measured.FileBytes, Reliances: measured.Reliances}, problem
}

// NeedsOfStored returns what the restore of a snapshot asks.
func NeedsOfStored(stored v1alpha1.SnapshotNeeds, origin replacement.Origin) Needs {
	source := &v1alpha1.MigrationNode{Status: v1alpha1.MigrationNodeStatus{
		Protocol: v1alpha1.OwnProtocol(), Architecture: stored.Architecture, PageSize: stored.PageSize, CgroupVersion: stored.CgroupVersion, SecurityModule: stored.SecurityModule,
	}}
	return Needs{Source: source, Origin: origin, MemoryBytes: stored.MemoryBytes, FileBytes: stored.FileBytes, Reliances: stored.Reliances}
}

// Twice returns those of a pod that moves once more on its target.
func (n Needs) Twice() Needs {
	n.MemoryBytes, n.FileBytes = 2*n.MemoryBytes, 2*n.FileBytes
	return n
}

// Compatible returns why the named node does not meet the needs.
func (c Cluster) Compatible(name string, needs Needs) *v1alpha1.Problem {
	if problem := c.Capable(name); problem != nil {
		return problem
	}
	target := &c.Agents[name].Status
	if differences := needs.differences(name, target); differences != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "Node %s %s", name, strings.Join(differences, ", and "))
	}
	staged := needs.MemoryBytes + needs.FileBytes
	if target.FreeDiskBytes < staged {
		return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "Node %s has %d MiB of free disk above its kubelet's eviction threshold, and the pod needs %d MiB", name, target.FreeDiskBytes>>20, staged>>20)
	}
	if limit := target.Limits.StagingBytes; limit > 0 && limit < staged {
		return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "Node %s has a --staging-limit of %d MiB, and the pod needs %d MiB", name, limit>>20, staged>>20)
	}
	if target.FreeMemoryBytes < needs.MemoryBytes {
		return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "Node %s has %d MiB of free memory above its kubelet's eviction threshold, and the pod needs %d MiB", name, target.FreeMemoryBytes>>20, needs.MemoryBytes>>20)
	}
	return nil
}

func (n Needs) differences(name string, target *v1alpha1.MigrationNodeStatus) (found []string) {
	addf := func(format string, args ...any) { found = append(found, fmt.Sprintf(format, args...)) }
	source := &n.Source.Status
	if target.Architecture != source.Architecture {
		addf("is %s, not %s", target.Architecture, source.Architecture)
		return found
	}
	if target.Protocol != source.Protocol && n.Source.Name == "" {
		addf("has agent %s, which is of another release than the controller", target.AgentVersion)
	} else if target.Protocol != source.Protocol {
		older := n.Source.Name
		if target.Protocol.Version < source.Protocol.Version {
			older = name
		}
		addf("has agent %s, which cannot talk to agent %s on %s (upgrade %s)", target.AgentVersion, source.AgentVersion, n.Source.Name, older)
	}
	if target.PageSize != source.PageSize {
		addf("has pages of %d bytes, not %d", target.PageSize, source.PageSize)
	}
	if target.CgroupVersion != source.CgroupVersion {
		addf("has cgroup v%d, not v%d", target.CgroupVersion, source.CgroupVersion)
	}
	if older(target.CRIUVersion, n.Origin.CRIUVersion, version.ParseGeneric) {
		addf("has CRIU %s, older than %s on %s", target.CRIUVersion, n.Origin.CRIUVersion, n.Origin.Node)
	}
	if older(target.KernelVersion, n.Origin.KernelVersion, version.ParseMajorMinor) {
		addf("has kernel %s, older than %s on %s", target.KernelVersion, n.Origin.KernelVersion, n.Origin.Node)
	}
	if missing := n.Origin.MissingFeatures(target.CPUFeatures); len(missing) > 0 {
		addf("lacks the CPU features %s of %s, where the pod started", strings.Join(missing, " "), n.Origin.Node)
	}
	if n.Origin.OutgrownBy(target.XSaveBytes) {
		addf("saves its registers in %d bytes, for which a program from %s has kept %d", target.XSaveBytes, n.Origin.Node, n.Origin.XSaveBytes)
	}
	if known := n.Origin.SVEVectorBytes; known != 0 && target.SVEVectorBytes != 0 && target.SVEVectorBytes != known {
		addf("has SVE vectors of %d bytes, not the %d of %s, where the pod started", target.SVEVectorBytes, known, n.Origin.Node)
	}
	// CRIU cannot drop a label, and leaves a process that had none with its own.
	if source.SecurityModule != "" && target.SecurityModule != "" && target.SecurityModule != source.SecurityModule {
		addf("has the security module %s, not %s", target.SecurityModule, source.SecurityModule)
	}
	return append(found, target.UnmetReliances(n.Reliances)...)
}

// older counts a version that cannot be read as older than any other.
func older(have, want string, parse func(string) (*version.Version, error)) bool {
	if have == want {
		return false
	}
	haveVersion, haveErr := parse(have)
	wantVersion, wantErr := parse(want)
	return haveErr != nil || wantErr != nil || haveVersion.LessThan(wantVersion)
}

// Census sorts the nodes other than the source by whether they meet some needs.
type Census struct {
	// Fit and Unfit are sorted names.
	Fit, Unfit []string
	// Problems says what is wrong with each of Unfit.
	Problems []v1alpha1.Problem
}

// Census judges every node but the source.
func (c Cluster) Census(needs Needs) (census Census) {
	for _, name := range slices.Sorted(maps.Keys(c.Nodes)) {
		if name == needs.Source.Name {
			continue
		}
		if problem := c.Compatible(name, needs); problem != nil {
			census.Unfit = append(census.Unfit, name)
			census.Problems = append(census.Problems, *problem)
		} else {
			census.Fit = append(census.Fit, name)
		}
	}
	return census
}

// Shortage returns why no node is fit, or nil if one is. It names the node that came closest.
func (c Census) Shortage() *v1alpha1.Problem {
	if len(c.Fit) > 0 {
		return nil
	}
	for _, reason := range []v1alpha1.Reason{v1alpha1.ReasonInsufficientSpace, v1alpha1.ReasonIncompatibleNode, v1alpha1.ReasonNodeNotCapable} {
		if i := slices.IndexFunc(c.Problems, func(problem v1alpha1.Problem) bool { return problem.Reason == reason }); i >= 0 {
			return v1alpha1.Problemf(reason, "No other node can take the pod live. %s", c.Problems[i].Message)
		}
	}
	return v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The cluster has no other node")
}
