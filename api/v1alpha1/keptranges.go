package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// KeptRangeSetName is that of the only KeptRangeSet.
const KeptRangeSetName = "cluster"

// AnnotationAddressesReserved has the UID of its Node once the agent has reserved every kept address there. Until
// then the Node can be given no pod range that overlaps the KeptRangeSet.
const AnnotationAddressesReserved = "drover.dev/addresses-reserved"

// KeptRangeSet sums up the KeptAddresses for the admission policy that keeps them from new nodes. Only the controller writes it.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
type KeptRangeSet struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// Ranges has a /26 or a /112 around each kept address.
	// +listType=atomic
	// +optional
	Ranges []string `json:"ranges,omitempty"`
}

// KeptRangeSetList is a list of KeptRangeSets.
//
// +kubebuilder:object:root=true
type KeptRangeSetList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []KeptRangeSet `json:"items"`
}
