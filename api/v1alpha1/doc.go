// Package v1alpha1 defines the drover.dev resources, the annotations that go
// with them and the reasons that they report.
//
// +kubebuilder:object:generate=true
// +groupName=drover.dev
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is the API group and version of every resource here.
var GroupVersion = schema.GroupVersion{Group: "drover.dev", Version: "v1alpha1"}

// AddToScheme registers the resources.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &PodMigration{}, &PodMigrationList{}, &MigrationNode{}, &MigrationNodeList{}, &NodeDrain{}, &NodeDrainList{},
		&LeaderGroup{}, &LeaderGroupList{}, &KeptAddress{}, &KeptAddressList{}, &KeptRangeSet{}, &KeptRangeSetList{}, &PodSnapshot{}, &PodSnapshotList{},
		&MigrationPolicy{}, &MigrationPolicyList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}
