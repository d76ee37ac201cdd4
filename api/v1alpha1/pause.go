package v1alpha1

// Tracking is how a node finds the pages that a pod has written: Userfaultfd, SoftDirty or Hashing.
type Tracking string

// PauseReport tells how a live move's pause came about.
type PauseReport struct {
	// Tracking is how written pages were found. It is Hashing if the kernel vouched for none,
	// as in a pod whose processes are all small.
	// +optional
	Tracking Tracking `json:"tracking,omitempty"`
	// DirtyBytesPerSecond is how fast the pod changed its memory and files before the last round.
	// +optional
	DirtyBytesPerSecond int64 `json:"dirtyBytesPerSecond,omitempty"`
	// LinkBytesPerSecond is how fast the pre-copy went.
	// +optional
	LinkBytesPerSecond int64 `json:"linkBytesPerSecond,omitempty"`
	// PredictedMilliseconds is the pause that was expected after the last round. In a dry run it is the least pause.
	// +optional
	PredictedMilliseconds int64 `json:"predictedMilliseconds,omitempty"`
	// SlowedToMillicores is the lowest CPU limit under which the pod's containers were put, if any.
	// +optional
	SlowedToMillicores int64 `json:"slowedToMillicores,omitempty"`
	// Steps are the parts of the pause, in order.
	// +kubebuilder:validation:MaxItems=32
	// +listType=atomic
	// +optional
	Steps []PauseStep `json:"steps,omitempty"`
}

// PauseStep is one part of the pause.
type PauseStep struct {
	Name         string `json:"name"`
	Microseconds int64  `json:"microseconds"`
}
