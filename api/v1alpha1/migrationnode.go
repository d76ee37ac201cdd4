package v1alpha1

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ConditionReady is True on a MigrationNode whose agent has proved the node
// with a real dump and restore. Otherwise its message says what failed.
const ConditionReady = "Ready"

// TaintNotReady keeps pods off a Node until its agent has prepared it. The controller removes it then.
const TaintNotReady = "drover.dev/not-ready"

// IsNotReadyTaint reports whether a taint is that one.
func IsNotReadyTaint(taint corev1.Taint) bool { return taint.Key == TaintNotReady }

// Feature is something that only some nodes can do.
type Feature string

// FeatureFacade is keeping what the kernel tells a moved pod, such as the inode numbers of its open files.
const FeatureFacade Feature = "Facade"

// SecurityModule is what labels a node's processes.
type SecurityModule string

// The security modules that CRIU tells apart.
const (
	SecurityModuleNone     SecurityModule = "None"
	SecurityModuleAppArmor SecurityModule = "AppArmor"
	SecurityModuleSELinux  SecurityModule = "SELinux"
)

// MigrationNode is what a node's agent publishes about it. It has the node's
// name, and only that node may write it.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name=Address,type=string,JSONPath=.status.address
// +kubebuilder:printcolumn:name=Agent,type=string,JSONPath=.status.agentVersion
// +kubebuilder:printcolumn:name=CRIU,type=string,JSONPath=.status.criuVersion
// +kubebuilder:printcolumn:name=Kernel,type=string,JSONPath=.status.kernelVersion
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`,priority=1
type MigrationNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +optional
	Status MigrationNodeStatus `json:"status,omitzero"`
}

// MigrationNodeList is a list of MigrationNodes.
//
// +kubebuilder:object:root=true
type MigrationNodeList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []MigrationNode `json:"items"`
}

// MigrationNodeStatus describes a node and its agent.
type MigrationNodeStatus struct {
	// Address is the host and port at which other agents reach this one.
	Address string `json:"address"`
	// PublicKey is the agent's Ed25519 key. Peers accept no other.
	PublicKey []byte `json:"publicKey"`
	// SealingKey is the X25519 key to which the keys of snapshots are sealed for it.
	// +optional
	SealingKey []byte `json:"sealingKey,omitempty"`
	// Networks are the prefixes that hold the addresses of the node and its pods.
	// Other agents ask this one about connections with them.
	// +listType=atomic
	// +optional
	Networks []string `json:"networks,omitempty"`
	// HostLocalNetwork is the name under which the IPAM plugin host-local keeps the node's leases in its usual folder.
	// A node that has no CNI configuration yet reserves kept addresses under the same.
	// +kubebuilder:validation:Pattern=`^[a-zA-Z0-9][a-zA-Z0-9_.-]*$`
	// +optional
	HostLocalNetwork string `json:"hostLocalNetwork,omitempty"`
	// Prepared asks the controller to remove the Node's taint drover.dev/not-ready.
	// +optional
	Prepared bool `json:"prepared,omitempty"`

	// +optional
	AgentVersion string `json:"agentVersion,omitempty"`
	// Protocol says which agents this one can talk to: those with the same.
	// +optional
	Protocol Protocol `json:"protocol,omitzero"`
	// Features names what this node can do, and not every node can.
	// +listType=atomic
	// +optional
	Features []Feature `json:"features,omitempty"`
	// Architecture is named as in Go, such as amd64.
	// +optional
	Architecture string `json:"architecture,omitempty"`
	// KernelVersion is the kernel's release, as uname prints it.
	// +optional
	KernelVersion string `json:"kernelVersion,omitempty"`
	// CRIUVersion is MAJOR.MINOR.PATCH.
	// +optional
	CRIUVersion string `json:"criuVersion,omitempty"`
	// CgroupVersion is 1 or 2.
	// +optional
	CgroupVersion int32 `json:"cgroupVersion,omitempty"`
	// +optional
	PageSize int32 `json:"pageSize,omitempty"`
	// Tracking is the way to find written pages that passed the self-test: the best, unless the agent's --tracking names one.
	// +optional
	Tracking Tracking `json:"tracking,omitempty"`
	// CPUFeatures are the instruction set extensions that a program can use, sorted.
	// +listType=atomic
	// +optional
	CPUFeatures []string `json:"cpuFeatures,omitempty"`
	// PossibleCPUs is above the number of any CPU that the node can have.
	// +optional
	PossibleCPUs int32 `json:"possibleCPUs,omitempty"`
	// XSaveBytes is the size of the area in which an amd64 CPU saves its registers.
	// +optional
	XSaveBytes int32 `json:"xsaveBytes,omitempty"`
	// SVEVectorBytes is the length of the SVE registers that a program gets on arm64.
	// +optional
	SVEVectorBytes int32 `json:"sveVectorBytes,omitempty"`
	// SecurityModule is SELinux, AppArmor or None.
	// +optional
	SecurityModule SecurityModule `json:"securityModule,omitempty"`

	// FreeDiskBytes is the room for staged state, above the kubelet's eviction threshold. It is republished when it has
	// changed by a tenth, and checked again before any state is sent.
	// +optional
	FreeDiskBytes int64 `json:"freeDiskBytes,omitempty"`
	// FreeMemoryBytes is the memory available above that threshold, kept up in the same way.
	// +optional
	FreeMemoryBytes int64 `json:"freeMemoryBytes,omitempty"`
	// Limits are the agent's settings. One that is absent or 0 is no limit.
	// +optional
	Limits MigrationLimits `json:"limits,omitzero"`

	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// MigrationLimits bound the live moves of one node. Zero means no limit.
type MigrationLimits struct {
	// Outgoing is how many pods may move from the node at once.
	// +optional
	Outgoing int32 `json:"outgoing,omitempty"`
	// Incoming is how many pods may move to the node at once.
	// +optional
	Incoming int32 `json:"incoming,omitempty"`
	// Bandwidth is what the node sends in pre-copy and to the store, in bytes a second.
	// +optional
	Bandwidth int64 `json:"bandwidth,omitempty"`
	// StandbyBandwidth is the part of Bandwidth which feeds standbys.
	// +optional
	StandbyBandwidth int64 `json:"standbyBandwidth,omitempty"`
	// StagingBytes is the space that the arriving pods may take together.
	// +optional
	StagingBytes int64 `json:"stagingBytes,omitempty"`
}

// ProtocolVersion is raised by each change to what agents send each other.
const ProtocolVersion = 10

// Protocol says which other agents an agent can talk to: those with the same.
type Protocol struct {
	Version int32 `json:"version"`
}

// OwnProtocol is that of this release.
func OwnProtocol() Protocol { return Protocol{Version: ProtocolVersion} }

// Reliance is something in a pod that stays right only on a node with a certain feature.
type Reliance struct {
	Feature Feature `json:"feature"`
	// Message names the process and the object.
	Message string `json:"message"`
}

// UnmetReliances returns a clause about this node for each reliance whose feature it lacks.
func (s *MigrationNodeStatus) UnmetReliances(reliances []Reliance) (clauses []string) {
	for _, reliance := range reliances {
		if !slices.Contains(s.Features, reliance.Feature) {
			clauses = append(clauses, "lacks the feature "+string(reliance.Feature)+": "+reliance.Message)
		}
	}
	return clauses
}
