package v1alpha1

// Reason names why a migration failed, or why it was not live.
type Reason string

// Recourse is what the controller does next about a reason.
type Recourse string

const (
	// RecourseNone fails the migration.
	RecourseNone Recourse = "Fail"
	// RecourseHandoff hands the pod off under Auto, and fails under Live.
	RecourseHandoff Recourse = "Handoff"
	// RecourseRetry tries again a few times, and then acts as RecourseHandoff.
	RecourseRetry Recourse = "Retry"
	// RecourseWait keeps the migration in a queue. Such a reason goes when its turn comes.
	RecourseWait Recourse = "Wait"
)

// ReasonInfo explains a reason.
//
// +kubebuilder:object:generate=false
type ReasonInfo struct {
	Reason   Reason
	Recourse Recourse
	Meaning  string
	Advice   string
}

// Info explains the reason. One from a newer release is known only to fail.
func (r Reason) Info() ReasonInfo {
	for _, info := range Reasons() {
		if info.Reason == r {
			return info
		}
	}
	return ReasonInfo{Reason: r, Recourse: RecourseNone}
}

// Reasons that end a migration, whatever its strategy.
const (
	ReasonPodNotFound         Reason = "PodNotFound"
	ReasonPodMoved            Reason = "PodMoved"
	ReasonStandbyDismissed    Reason = "StandbyDismissed"
	ReasonPodNotRunning       Reason = "PodNotRunning"
	ReasonAlreadyMigrating    Reason = "AlreadyMigrating"
	ReasonStaticPod           Reason = "StaticPod"
	ReasonDaemonSetPod        Reason = "DaemonSetPod"
	ReasonUnsupportedOwner    Reason = "UnsupportedOwner"
	ReasonUnsupportedVolume   Reason = "UnsupportedVolume"
	ReasonTargetNotFound      Reason = "TargetNotFound"
	ReasonTargetIsSource      Reason = "TargetIsSource"
	ReasonTargetUnschedulable Reason = "TargetUnschedulable"
	ReasonTargetFull          Reason = "TargetFull"
	ReasonReplacementRejected Reason = "ReplacementRejected"
	ReasonQuotaExceeded       Reason = "QuotaExceeded"
	ReasonImageUnavailable    Reason = "ImageUnavailable"
	ReasonInvalidAnnotation   Reason = "InvalidAnnotation"
	ReasonPodStopped          Reason = "PodStopped"
	ReasonMoveDeclined        Reason = "MoveDeclined"
	ReasonDependentNotKept    Reason = "DependentNotKept"
	ReasonHandoffRefused      Reason = "HandoffRefused"
	ReasonReplacementNotReady Reason = "ReplacementNotReady"
	ReasonCancelled           Reason = "Cancelled"
	ReasonDeadlineExceeded    Reason = "DeadlineExceeded"
	ReasonTargetLost          Reason = "TargetLost"
	ReasonRolloutPending      Reason = "RolloutPending"
	ReasonSpreadViolated      Reason = "SpreadViolated"
	ReasonDisruptionBudget    Reason = "DisruptionBudget"
	ReasonNotReserved         Reason = "NotReserved"
	ReasonCheckpointLost      Reason = "CheckpointLost"
	ReasonUnconfirmed         Reason = "Unconfirmed"
	ReasonNameNotKept         Reason = "NameNotKept"
	ReasonStoreFailed         Reason = "StoreFailed"
	ReasonSnapshotInvalid     Reason = "SnapshotInvalid"
	ReasonNoSuccessor         Reason = "NoSuccessor"
	ReasonStepDownFailed      Reason = "StepDownFailed"
)

// Reasons why a pod cannot move live. Under Auto it is handed off.
const (
	ReasonNodeNotCapable       Reason = "NodeNotCapable"
	ReasonIncompatibleNode     Reason = "IncompatibleNode"
	ReasonInsufficientSpace    Reason = "InsufficientSpace"
	ReasonPauseTooLong         Reason = "PauseTooLong"
	ReasonAdmissionChangedPod  Reason = "AdmissionChangedPod"
	ReasonImageMismatch        Reason = "ImageMismatch"
	ReasonUnsupportedRuntime   Reason = "UnsupportedRuntime"
	ReasonNeedsDroverRuntime   Reason = "NeedsDroverRuntime"
	ReasonHostNamespace        Reason = "HostNamespace"
	ReasonUnsupportedNamespace Reason = "UnsupportedNamespace"
	ReasonHostPort             Reason = "HostPort"
	ReasonHostPath             Reason = "HostPath"
	ReasonDevice               Reason = "Device"
	ReasonTerminal             Reason = "Terminal"
	ReasonUnsupportedFile      Reason = "UnsupportedFile"
	ReasonUnsupportedSocket    Reason = "UnsupportedSocket"
	ReasonUnsupportedProcess   Reason = "UnsupportedProcess"
	ReasonMemoryLimit          Reason = "MemoryLimit"
	ReasonTooLarge             Reason = "TooLarge"
	ReasonSysVIPC              Reason = "SysVIPC"
	ReasonOwnNetworkSetup      Reason = "OwnNetworkSetup"
	ReasonAddressNotKept       Reason = "AddressNotKept"
	ReasonUnsupportedHostname  Reason = "UnsupportedHostname"
)

// Faults that may pass. The attempt is undone and tried again.
const (
	ReasonDumpFailed        Reason = "DumpFailed"
	ReasonRestoreFailed     Reason = "RestoreFailed"
	ReasonTransferFailed    Reason = "TransferFailed"
	ReasonReplacementLost   Reason = "ReplacementLost"
	ReasonContainerFinished Reason = "ContainerFinished"
	ReasonAgentRestarted    Reason = "AgentRestarted"
	ReasonNodeError         Reason = "NodeError"
)

// Reasons why a move waits for its turn.
const (
	ReasonSourceBusy     Reason = "SourceBusy"
	ReasonTargetBusy     Reason = "TargetBusy"
	ReasonClusterBusy    Reason = "ClusterBusy"
	ReasonBudgetBusy     Reason = "BudgetBusy"
	ReasonRateLimited    Reason = "RateLimited"
	ReasonCoolingDown    Reason = "CoolingDown"
	ReasonFollowersFirst Reason = "FollowersFirst"
	ReasonSteppingDown   Reason = "SteppingDown"
)
