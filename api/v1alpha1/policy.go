package v1alpha1

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"drover.dev/drover/api/allow"
)

// MigrationPolicy gives defaults to every move of the pods that it selects. A pod's own labels and annotations win over
// it, and so do the fields of a PodMigration. Of several that select a pod only the oldest counts, and then the first by name.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:shortName=mpol
// +kubebuilder:printcolumn:name=Strategy,type=string,JSONPath=.spec.strategy
// +kubebuilder:printcolumn:name=Max-Pause,type=string,JSONPath=.spec.maxPause
// +kubebuilder:printcolumn:name=On-Eviction,type=string,JSONPath=.spec.onEviction
// +kubebuilder:printcolumn:name=Standby,type=string,JSONPath=.spec.standby
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type MigrationPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec MigrationPolicySpec `json:"spec"`
}

// MigrationPolicyList is a list of MigrationPolicies.
//
// +kubebuilder:object:root=true
type MigrationPolicyList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []MigrationPolicy `json:"items"`
}

// MigrationPolicySpec says which pods move how.
type MigrationPolicySpec struct {
	// Selector picks pods of the policy's namespace. An empty one picks all.
	Selector metav1.LabelSelector `json:"selector"`

	Defaults `json:",inline"`
}

// Defaults is what a policy gives.
type Defaults struct {
	Terms `json:",inline"`

	// OnEviction stands for the label drover.dev/on-eviction: migrate, handoff, block or evict.
	// +kubebuilder:validation:Enum=migrate;handoff;block;evict
	// +optional
	OnEviction EvictionPolicy `json:"onEviction,omitempty"`

	// EvictionTimeout stands for the annotation drover.dev/eviction-timeout.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) >= duration('1s') && duration(self) <= duration('24h')",message="must be a duration from 1s to 24h"
	// +optional
	EvictionTimeout *metav1.Duration `json:"evictionTimeout,omitempty"`

	// Allow stands for the annotation drover.dev/allow.
	// +kubebuilder:validation:MaxItems=32
	// +listType=set
	// +optional
	Allow []allow.Word `json:"allow,omitempty"`

	// Standby stands for the annotation drover.dev/standby.
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self in ['warm', 'none'] || self.matches('^([0-9.]+(ms|s|m|h))+$') && duration(self) >= duration('2s') && duration(self) <= duration('1h')",message="must be warm, none, or a period from 2s to 1h"
	// +optional
	Standby StandbyMode `json:"standby,omitempty"`
}

// Terms are what a move keeps to. A PodMigration's spec has them, and a policy gives those that it leaves out.
type Terms struct {
	// Strategy is Auto (live, else a handoff if the pod is safe to restart), Live (live or fail) or Handoff. The default is Auto.
	// +optional
	Strategy Strategy `json:"strategy,omitempty"`

	// Connections is Keep (carry every connection that can be, and reset the
	// others) or Reset. It applies to a live move, and the default is Keep.
	// +optional
	Connections ConnectionPolicy `json:"connections,omitempty"`

	// MaxPause is the longest pause to accept in a live move, such as 500ms. A
	// pod whose pause is predicted to be longer is not frozen, except to get its name back.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="duration(self) > duration('0s')",message="must be a positive duration, such as 500ms"
	// +optional
	MaxPause *metav1.Duration `json:"maxPause,omitempty"`

	// AllowSlowdown lets Drover lower the CPU limit of a pod that writes too
	// fast for MaxPause, until it is frozen or the attempt ends.
	// +optional
	AllowSlowdown *bool `json:"allowSlowdown,omitempty"`

	// VerifyMemory compares every page inside the pause, and fails the attempt if
	// the kernel's tracking has missed a write. The pause then grows with the pod.
	// +optional
	VerifyMemory *bool `json:"verifyMemory,omitempty"`
}

// AppliedPolicy is a MigrationPolicy as it was when a migration began.
type AppliedPolicy struct {
	Name     string `json:"name"`
	Defaults `json:",inline"`
}

// PolicyFor returns the one of these that counts for the pod, or nil.
func PolicyFor(pod *corev1.Pod, policies []MigrationPolicy) *AppliedPolicy {
	var selecting []*MigrationPolicy
	for i := range policies {
		policy := &policies[i]
		if policy.Namespace != pod.Namespace {
			continue
		}
		if selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.Selector); err == nil && selector.Matches(labels.Set(pod.Labels)) {
			selecting = append(selecting, policy)
		}
	}
	if selecting == nil {
		return nil
	}
	oldest := slices.MinFunc(selecting, func(a, b *MigrationPolicy) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	return &AppliedPolicy{Name: oldest.Name, Defaults: *oldest.Spec.Defaults.DeepCopy()}
}

// Govern returns the pod as it is to be judged: with the label and the annotations that the policy stands for, where it has
// none of its own. Nothing may be made from the result. Either may be nil.
func (p *AppliedPolicy) Govern(pod *corev1.Pod) *corev1.Pod {
	if p == nil || pod == nil {
		return pod
	}
	pod = pod.DeepCopy()
	if p.OnEviction != "" && !metav1.HasLabel(pod.ObjectMeta, LabelOnEviction) {
		metav1.SetMetaDataLabel(&pod.ObjectMeta, LabelOnEviction, string(p.OnEviction))
	}
	var words []string
	for _, word := range p.Allow {
		words = append(words, string(word))
	}
	given := map[string]string{allow.Annotation: strings.Join(words, ","), AnnotationStandby: string(p.Standby)}
	if p.EvictionTimeout != nil {
		given[AnnotationEvictionTimeout] = p.EvictionTimeout.Duration.String()
	}
	for key, value := range given {
		if value != "" && !metav1.HasAnnotation(pod.ObjectMeta, key) {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
		}
	}
	return pod
}

// Terms returns those in force, with a strategy and a policy for connections.
func (m *PodMigration) Terms() Terms {
	if call := m.Status.Ledger.Standby.Call; call != nil {
		return call.Terms
	} else if m.Renames() {
		return m.Spec.Terms // The first move has settled them.
	}
	own, given := m.Spec.Terms, cmp.Or(m.Status.Policy, &AppliedPolicy{}).Terms
	if spec := &m.Spec; spec.Store == StoreSnapshot || spec.Store == StoreSuspend || spec.FromSnapshot != "" || spec.Standby != "" {
		given.Strategy = StrategyLive // Nothing else can do what is asked.
	}
	return Terms{
		Strategy: cmp.Or(own.Strategy, given.Strategy, StrategyAuto), Connections: cmp.Or(own.Connections, given.Connections, ConnectionsKeep),
		MaxPause: cmp.Or(own.MaxPause, given.MaxPause), AllowSlowdown: cmp.Or(own.AllowSlowdown, given.AllowSlowdown),
		VerifyMemory: cmp.Or(own.VerifyMemory, given.VerifyMemory),
	}
}
