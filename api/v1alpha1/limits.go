package v1alpha1

// MigrationLimits bound the live moves of one node. Zero means no limit.
type MigrationLimits struct {
	// Outgoing is how many pods may move from the node at once.
	// +optional
	Outgoing int32 `json:"outgoing,omitempty"`
	// Incoming is how many pods may move to the node at once.
	// +optional
	Incoming int32 `json:"incoming,omitempty"`
	// Bandwidth is what the node sends in pre-copy, in bytes a second.
	// +optional
	Bandwidth int64 `json:"bandwidth,omitempty"`
	// StagingBytes is the space that the arriving pods may take together.
	// +optional
	StagingBytes int64 `json:"stagingBytes,omitempty"`
}

// StagedBytes is the space that the pod is expected to take on its target.
func (r SourceReport) StagedBytes() int64 { return r.MemoryBytes + r.FileBytes }
