package agent

import (
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/memory"
)

// Config holds an agent's settings.
type Config struct {
	NodeName   string
	Kubeconfig string
	// Port is where other agents reach this one, at the node's InternalIP.
	Port           uint16
	MetricsAddress string

	// StateDir holds the key and the journal.
	StateDir string
	// StagingDir holds checkpoints in transit.
	StagingDir string

	// GuardArgs make this program call Guard with the same settings. Without them there is no guard.
	GuardArgs []string

	ContainerdSocket string
	ContainerdState  string
	KubeletRoot      string

	// Tracking, if set, is the only way to find written pages that the self-test tries.
	Tracking memory.Tracking

	// Limits are published, for the controller to queue by. Zero means no limit.
	Limits v1alpha1.MigrationLimits
}
