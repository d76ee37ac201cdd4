package replacement

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// NodeLabel returns the value of LabelNode on the named node.
func NodeLabel(node string) string {
	if len(node) <= validation.LabelValueMaxLength {
		return node
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%.46s-%x", node, sum[:8])
}

// place narrows each of the pod's own node affinity terms, and drops what the
// move to the source node added. Without a target it names only nodes to avoid,
// and by a label of Drover's, as Karpenter provisions neither for matchFields
// nor for kubernetes.io/hostname.
func place(spec *corev1.PodSpec, source, target string, avoid []string) {
	if target != "" {
		avoid = nil
	}
	away := awayFrom(append([]string{source}, avoid...))
	unplace(spec, source)
	spec.Affinity = cmp.Or(spec.Affinity, &corev1.Affinity{})
	spec.Affinity.NodeAffinity = cmp.Or(spec.Affinity.NodeAffinity, &corev1.NodeAffinity{})
	affinity := spec.Affinity.NodeAffinity
	if affinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		affinity.RequiredDuringSchedulingIgnoredDuringExecution = &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{}}}
	} else {
		// An empty term matches no node, and would match most once narrowed.
		required := affinity.RequiredDuringSchedulingIgnoredDuringExecution
		required.NodeSelectorTerms = slices.DeleteFunc(required.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
			return len(term.MatchExpressions)+len(term.MatchFields) == 0
		})
	}

	terms := requiredTerms(spec)
	for i := range terms {
		term := &terms[i]
		term.MatchExpressions = append(term.MatchExpressions, away)
		// A term's last field is then always Drover's, so that unplace never takes one of the pod's own.
		if target != "" {
			term.MatchFields = append(term.MatchFields, byName(corev1.NodeSelectorOpIn, target))
		} else if len(term.MatchFields) > 0 {
			term.MatchFields = append(term.MatchFields, byName(corev1.NodeSelectorOpNotIn, source))
		}
	}
}

func awayFrom(nodes []string) corev1.NodeSelectorRequirement {
	labels := sets.New[string]()
	for _, node := range nodes {
		labels.Insert(NodeLabel(node))
	}
	return corev1.NodeSelectorRequirement{Key: v1alpha1.LabelNode, Operator: corev1.NodeSelectorOpNotIn, Values: sets.List(labels)}
}

// PreferOthers has the scheduler give a replacement one of those nodes only for want of another.
func PreferOthers(pod *corev1.Pod, nodes []string) {
	const strongest = 100
	if affinity := pod.Spec.Affinity.NodeAffinity; len(nodes) > 0 {
		affinity.PreferredDuringSchedulingIgnoredDuringExecution = append(affinity.PreferredDuringSchedulingIgnoredDuringExecution,
			corev1.PreferredSchedulingTerm{Weight: strongest, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{awayFrom(nodes)}}})
	}
}

// AdmitTemplates lets a replacement fit cluster-autoscaler's picture of a new node, which is a copy of an
// existing one with all its labels but the host name. Each term gets a twin that only such a copy of an avoided node
// matches, if that node is of the source's zone and kind: a new one like the others might be of no more use than they are.
//
// Karpenter ignores a pod that selects by host name in any term, so this is not for its clusters.
func AdmitTemplates(pod *corev1.Pod, source string, nodes map[string]*corev1.Node) {
	copied := corev1.NodeSelectorRequirement{Key: v1alpha1.LabelNode, Operator: corev1.NodeSelectorOpIn}
	renamed := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpNotIn}
	away := sets.New(avoided(pod)...)
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		if host := nodes[name].Labels[corev1.LabelHostname]; host != "" && away.Has(NodeLabel(name)) && alike(nodes[name], nodes[source]) {
			copied.Values, renamed.Values = append(copied.Values, NodeLabel(name)), append(renamed.Values, host)
		}
	}
	if copied.Values == nil {
		return
	}
	required := pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	for _, term := range required.NodeSelectorTerms {
		twin := term.DeepCopy()
		twin.MatchExpressions = append(slices.DeleteFunc(twin.MatchExpressions, isAway), copied, renamed)
		required.NodeSelectorTerms = append(required.NodeSelectorTerms, *twin)
	}
}

func alike(node, source *corev1.Node) bool {
	return source != nil && !slices.ContainsFunc([]string{corev1.LabelTopologyZone, corev1.LabelInstanceTypeStable, corev1.LabelArchStable},
		func(key string) bool { return node.Labels[key] != source.Labels[key] })
}

// isTwin takes a term of a replacement, whose own all say which nodes to avoid.
func isTwin(term corev1.NodeSelectorTerm) bool {
	return !slices.ContainsFunc(term.MatchExpressions, isAway) &&
		slices.ContainsFunc(term.MatchExpressions, func(requirement corev1.NodeSelectorRequirement) bool { return requirement.Key == v1alpha1.LabelNode })
}

// unplace takes back what place, PreferOthers and AdmitTemplates added for a move to the given node.
func unplace(spec *corev1.PodSpec, node string) {
	terms := requiredTerms(spec)
	if len(terms) > 0 && slices.ContainsFunc(terms[0].MatchExpressions, isAway) {
		affinity := spec.Affinity.NodeAffinity
		terms = slices.DeleteFunc(terms, isTwin)
		affinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms = terms
		affinity.PreferredDuringSchedulingIgnoredDuringExecution = slices.DeleteFunc(affinity.PreferredDuringSchedulingIgnoredDuringExecution,
			func(term corev1.PreferredSchedulingTerm) bool {
				return slices.ContainsFunc(term.Preference.MatchExpressions, isAway)
			})
	}
	for i := range terms {
		term := &terms[i]
		away := slices.IndexFunc(term.MatchExpressions, isAway)
		if away < 0 {
			continue
		}
		if last := len(term.MatchFields) - 1; last >= 0 && isAdded(term.MatchFields[last], node, term.MatchExpressions[away].Values) {
			term.MatchFields = term.MatchFields[:last]
		}
		term.MatchExpressions = slices.DeleteFunc(term.MatchExpressions, isAway)
		if len(term.MatchExpressions)+len(term.MatchFields) == 0 {
			spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution = nil // The pod had none of its own.
		}
	}
}

// AsAsked returns the pod without the node affinity that its last move gave it.
func AsAsked(pod *corev1.Pod) *corev1.Pod {
	pod = pod.DeepCopy()
	unplace(&pod.Spec, pod.Spec.NodeName)
	return pod
}

// Avoids reports whether a move told the scheduler to keep the pod off the node.
func Avoids(pod *corev1.Pod, node string) bool {
	return slices.Contains(avoided(pod), NodeLabel(node))
}

// IsReplacement reports whether a migration made the pod.
func IsReplacement(pod *corev1.Pod) bool { return len(avoided(pod)) > 0 }

func avoided(pod *corev1.Pod) []string {
	for _, term := range requiredTerms(&pod.Spec) {
		if i := slices.IndexFunc(term.MatchExpressions, isAway); i >= 0 {
			return term.MatchExpressions[i].Values
		}
	}
	return nil
}

func requiredTerms(spec *corev1.PodSpec) []corev1.NodeSelectorTerm {
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil || spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return nil
	}
	return spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
}

func isAway(requirement corev1.NodeSelectorRequirement) bool {
	return requirement.Key == v1alpha1.LabelNode && requirement.Operator == corev1.NodeSelectorOpNotIn
}

func byName(operator corev1.NodeSelectorOperator, node string) corev1.NodeSelectorRequirement {
	return corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: operator, Values: []string{node}}
}

// isAdded takes a field, which has one value.
func isAdded(field corev1.NodeSelectorRequirement, target string, avoided []string) bool {
	if field.Operator == corev1.NodeSelectorOpIn {
		return field.Values[0] == target
	}
	return slices.Contains(avoided, NodeLabel(field.Values[0]))
}

// settleLabelKeys drops matchLabelKeys, which the API server has merged into the
// selectors and would reject the second time. Older servers do not merge those
// of spread constraints, which therefore stay.
func settleLabelKeys(pod *corev1.Pod) {
	for i := range pod.Spec.TopologySpreadConstraints {
		constraint := &pod.Spec.TopologySpreadConstraints[i]
		constraint.MatchLabelKeys = slices.DeleteFunc(constraint.MatchLabelKeys, func(key string) bool {
			return constraint.LabelSelector != nil && slices.ContainsFunc(constraint.LabelSelector.MatchExpressions,
				func(requirement metav1.LabelSelectorRequirement) bool { return requirement.Key == key })
		})
	}
	settle := func(required []corev1.PodAffinityTerm, preferred []corev1.WeightedPodAffinityTerm) {
		for i := range required {
			required[i].MatchLabelKeys, required[i].MismatchLabelKeys = nil, nil
		}
		for i := range preferred {
			preferred[i].PodAffinityTerm.MatchLabelKeys, preferred[i].PodAffinityTerm.MismatchLabelKeys = nil, nil
		}
	}
	affinity := ptr.Deref(pod.Spec.Affinity, corev1.Affinity{})
	if near := affinity.PodAffinity; near != nil {
		settle(near.RequiredDuringSchedulingIgnoredDuringExecution, near.PreferredDuringSchedulingIgnoredDuringExecution)
	}
	if apart := affinity.PodAntiAffinity; apart != nil {
		settle(apart.RequiredDuringSchedulingIgnoredDuringExecution, apart.PreferredDuringSchedulingIgnoredDuringExecution)
	}
}
