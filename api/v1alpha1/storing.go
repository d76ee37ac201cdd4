package v1alpha1

// StoreMode is a way to use the snapshot store.
// +kubebuilder:validation:Enum=Snapshot;Suspend;SuspendIfNoRoom
type StoreMode string

const (
	// StoreSnapshot stores the pod, and lets it run on.
	StoreSnapshot StoreMode = "Snapshot"
	// StoreSuspend stores the pod and ends it, until it is asked to resume.
	StoreSuspend StoreMode = "Suspend"
	// StoreSuspendIfNoRoom moves the pod. If no node takes it, it is suspended until one does.
	StoreSuspendIfNoRoom StoreMode = "SuspendIfNoRoom"
)

// SuspensionGate is the scheduling gate of a suspended pod. Removing it resumes the pod.
const SuspensionGate = "drover.dev/suspended"

// StoreAccess lets one node write or read one snapshot.
type StoreAccess struct {
	// URL is the store's.
	URL string `json:"url"`
	// Lineage is the prefix in the store of the pod's snapshots, and ID the name of this one.
	Lineage string `json:"lineage"`
	ID      string `json:"id"`
	// BaseID names an earlier one to share with.
	// +optional
	BaseID string `json:"baseID,omitempty"`
	// SealedKeys has its key and that of any base, for one node's agent alone.
	SealedKeys []byte `json:"sealedKeys"`
	// MemoryBytes is what a restore needs.
	// +optional
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
}

// Storing is the ledger's part for a pod that goes to the store, or comes from it.
type Storing struct {
	// Mode is Snapshot or Suspend if the attempts store the pod.
	// +optional
	Mode StoreMode `json:"mode,omitempty"`
	// InsteadOfHandoff means that nodes have room and are unfit. The pod is handed off if it cannot be stored.
	// +optional
	InsteadOfHandoff bool `json:"insteadOfHandoff,omitempty"`
	// Verified means that the controller has found the whole snapshot in the store.
	// +optional
	Verified bool `json:"verified,omitempty"`
	// ReadPacks is how far it has got with a snapshot for which a pod is to be given up.
	// +optional
	ReadPacks int32 `json:"readPacks,omitempty"`
	// Failures counts the restores that have failed in a row, and Setback is why the latest has.
	// +optional
	Failures int32 `json:"failures,omitempty"`
	// +optional
	Setback *Problem `json:"setback,omitempty"`
	// Faults counts the failures for which neither the node nor the store was to blame.
	// +optional
	Faults int32 `json:"faults,omitempty"`
	// HoldsBinding has the admission policy refuse the pod a node while it is Suspended. Its owner has it then, and
	// would take a kubelet's rejection for the program's end.
	// +optional
	HoldsBinding bool `json:"holdsBinding,omitempty"`
	// TriedNodes have lately been given a restore, so that the scheduler is asked for another.
	// +optional
	TriedNodes []string `json:"triedNodes,omitempty"`
}

// FromStore reports whether the pod's state is to be restored from a snapshot.
func (s *PodMigrationStatus) FromStore() bool { return s.Snapshot != "" && s.Checkpoint != nil }

// InStore reports whether the old pod has gone too, and none has taken over yet. That may last for days.
func (s *PodMigrationStatus) InStore() bool {
	vacating := s.Ledger.Step == StepVacating && s.Ledger.Sequence.Tries == 1
	return s.FromStore() && !vacating && s.Phase != PhaseFinishing && !s.Phase.Final()
}

// ConnectionPolicy is the one in force, unless the pod is stored: no peer waits for that.
func (m *PodMigration) ConnectionPolicy() ConnectionPolicy {
	if m.Status.Snapshot != "" {
		return ConnectionsReset
	} else if m.StandsBy() {
		return ConnectionsKeep // Its move may yet ask for less.
	}
	return m.Terms().Connections
}

// NoStore is the problem of a cluster that has none.
func NoStore() *Problem { return Problemf(ReasonStoreFailed, "The controller has no snapshot store") }
