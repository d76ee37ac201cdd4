package v1alpha1

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// FieldPodUID is that by which KeptAddresses can be listed.
const FieldPodUID = "spec.podUID"

// PassingAddressLifetime is how long an address that a pod had between two moves goes on working.
const PassingAddressLifetime = 10 * time.Minute

// KeptAddress is an earlier address of a moved pod. Every agent translates it to the present one, and no other pod is
// given either. Only the controller writes it, and it is deleted with its pod.
//
// +kubebuilder:object:root=true
// +kubebuilder:selectablefield:JSONPath=.spec.podUID
// +kubebuilder:printcolumn:name=Pod,type=string,JSONPath=.metadata.ownerReferences[0].name
// +kubebuilder:printcolumn:name=To,type=string,JSONPath=.spec.to
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.spec.node
// +kubebuilder:printcolumn:name=Until,type=string,JSONPath=.spec.until
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type KeptAddress struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec KeptAddressSpec `json:"spec"`
}

// KeptAddressList is a list of KeptAddresses.
//
// +kubebuilder:object:root=true
type KeptAddressList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []KeptAddress `json:"items"`
}

// KeptAddressSpec says where an address leads.
type KeptAddressSpec struct {
	// Address is the one that is kept.
	Address string `json:"address"`
	// FormerPodUID is the pod that the CNI gave it to.
	FormerPodUID types.UID `json:"formerPodUID"`
	// PodUID is the pod that has the program now, or had it last.
	PodUID types.UID `json:"podUID"`
	// To is that pod's address, and Node its node. Both are empty while the program runs nowhere.
	// +optional
	To string `json:"to,omitempty"`
	// +optional
	Node string `json:"node,omitempty"`
	// Passing means that the program never knew the address, which is kept only for a while after the move: Until then.
	// +optional
	Passing bool `json:"passing,omitempty"`
	// +optional
	Until *metav1.Time `json:"until,omitempty"`
}

// KeptAddressName returns the name of an address's object.
func KeptAddressName(address netip.Addr) string {
	return strings.ReplaceAll(address.StringExpanded(), ":", "-")
}

// InMove reports whether a PodMigration looks after the address.
func (k *KeptAddress) InMove() bool {
	return slices.ContainsFunc(k.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Kind == "PodMigration" })
}

// PodRanges returns those from which the node's pods get their addresses, if Kubernetes has given it any.
func PodRanges(node *corev1.Node) (ranges []netip.Prefix) {
	for _, text := range node.Spec.PodCIDRs {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			ranges = append(ranges, prefix)
		}
	}
	return ranges
}

// AddressPlan is what a live move does with the pod's addresses.
type AddressPlan struct {
	// Kept are those that the program knows. They work for as long as its pod lasts.
	// +kubebuilder:validation:MaxItems=16
	// +listType=atomic
	// +optional
	Kept []string `json:"kept,omitempty"`
	// Passing means that its other present addresses go on working for ten minutes.
	// +optional
	Passing bool `json:"passing,omitempty"`
	// Pinned means that the CNI will give the replacement the very same addresses. They are only kept silent in the pause.
	// +optional
	Pinned bool `json:"pinned,omitempty"`
}

// CalicoPin is the annotation by which a pod asks Calico's IPAM for addresses, as a JSON list.
const CalicoPin = "cni.projectcalico.org/ipAddrs"

// AddressPins are the annotations by which a pod asks Calico or Kube-OVN for an address of its own choice.
var AddressPins = []string{CalicoPin, "cni.projectcalico.org/ipAddrsNoIpam", "ovn.kubernetes.io/ip_address"}

// PinsAddress reports whether any replacement of the pod will ask its CNI for the very same address.
func PinsAddress(pod *corev1.Pod) bool {
	// Kube-OVN writes its annotation on every pod that does not have it, and hands that address out again.
	return !metav1.HasAnnotation(pod.ObjectMeta, AnnotationKeptPin) && slices.ContainsFunc(AddressPins, func(pin string) bool { return pod.Annotations[pin] != "" })
}
