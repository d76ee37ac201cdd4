package source

import (
	"context"
	"io"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/internal/errclass"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
	"drover.dev/drover/transfer/store"
)

// Machine is the node that a pod leaves.
type Machine interface {
	// Preflight inspects a migration's pod, and changes nothing.
	Preflight(context.Context, attempt.Handle, *v1alpha1.PodMigration) v1alpha1.SourceReport
	// Find finds that pod, with all its containers running, and the engine that can capture it.
	Find(context.Context, *v1alpha1.PodMigration) (*corev1.Pod, journal.Pod, v1alpha1.Engine, error)
	// Leave does nothing yet.
	Leave(journal.Record) Leaving
	// Dial does not wait for an answer. For a record with Store set, it returns a Depot.
	Dial(journal.Record) (Peer, error)
}

// Leaving is what one attempt has of its node. All that undoes or ends a move works after a restart too.
type Leaving struct {
	Pod     Pod
	Network Network
	Disk    Disk
}

// Pod is the old pod's containers.
type Pod interface {
	// Fence keeps the kubelet from starting them again, also after a reboot.
	Fence() error
	Unfence() error
	Fenced() bool
	// Hold has the shim answer the pod's probes and hooks, until Release. If that is brief, other execs wait for it.
	Hold(ctx context.Context, object *corev1.Pod, brief bool) error
	Release(context.Context) error

	// Announce returns once the program's hook has agreed to the move, if it has one.
	Announce(context.Context, *v1alpha1.PodMigration, *corev1.Pod) error
	// Inspect looks at what can change from one moment to the next.
	Inspect(context.Context, *corev1.Pod) (preflight.Findings, error)
	// EndSessions ends and counts its execs and ephemeral containers.
	EndSessions(context.Context, *corev1.Pod) (int32, error)
	// NoteAttaches lets Kill count them.
	NoteAttaches(context.Context)
	Images(context.Context, *corev1.Pod) (map[string]string, error)

	// Capture sets aside the space that the measured pod needs on this node. Close the result.
	Capture(ctx context.Context, m *v1alpha1.PodMigration, object *corev1.Pod, measured v1alpha1.SourceReport, to state.Sink) (Capture, error)
	// Redeliver delivers once more what was captured of a pod on the stock runtime.
	Redeliver(context.Context, *corev1.Pod, state.Sink) error
	// Thaw undoes any part of a capture.
	Thaw(context.Context) error
	// Kill ends the frozen containers, and counts the attaches that end with them.
	Kill(context.Context) (attaches int32, err error)

	// WatchDisks takes those of the pod. Release tells Kubernetes of each as soon as the kubelet has unmounted it.
	WatchDisks([]v1alpha1.Disk) (release func(context.Context) error)

	// MissingContainer names one that cannot be found, if there is one.
	MissingContainer() string
	// Gone reports whether every container is known to have ended, as after a reboot.
	Gone() bool
	// SandboxEnded reports whether the kubelet has let go of the pod.
	SandboxEnded(context.Context) bool
}

// Capture is a checkpoint.Capture, with what else is done to its pod meanwhile.
type Capture interface {
	// Pace returns the node's way to find written pages, and the pause of its self-test. It measures that anew if asked.
	Pace(ctx context.Context, anew bool) (memory.Tracking, time.Duration)
	Census() checkpoint.Census
	Precopy(context.Context) error
	Tally() memory.Tally
	SlowDown(millicores int64) error
	// Flush writes back the volumes that the target will mount.
	Flush(context.Context) error
	Prepare(context.Context) error
	Launchable() (stdio map[string][]byte)
	Freeze(context.Context) error
	Dump(context.Context) error
	// InspectFrozen may run beside Deliver.
	InspectFrozen() (preflight.Findings, error)
	Deliver(context.Context) error
	Settle() error
	// These three are for a standby.
	Rewind(context.Context) error
	Restart(context.Context) error
	VerifyMemory()
	Close()
}

// Network is the old pod's traffic.
type Network interface {
	// Reserve returns once no other pod can be given the addresses that are to be kept.
	Reserve(context.Context, v1alpha1.AddressPlan) error
	// PlanAddresses does again what preflight has.
	PlanAddresses(context.Context, *v1alpha1.PodMigration, *corev1.Pod) (v1alpha1.AddressPlan, error)
	// CallsAPI reports whether the pod is a client of the API server.
	CallsAPI() (bool, error)
	// Describe returns what the replacement's network needs.
	Describe(context.Context, *corev1.Pod) (*agentv1.BeginRequest, error)
	// Outdated reports whether the pod has changed its own set-up since, and fails if it cannot be carried now.
	Outdated(*corev1.Pod, *agentv1.BeginRequest) (bool, error)
	// Divert has the kubelet's probes answered in the pod's place.
	Divert() error
	Undivert() error
	PrepareLock() error
	// Rehearse finds the peers, and returns when it is this pod's turn among them.
	Rehearse(context.Context, v1alpha1.ConnectionPolicy, grpc.ClientConnInterface) error
	// Drain holds new connections back.
	Drain(context.Context) error
	// Lock holds all traffic, and offers the connections to the target in the background.
	Lock(context.Context) error
	AwaitOffer() (*v1alpha1.ConnectionReport, error)
	// Offered returns the connections of that offer, and Connections those that the locked pod has now.
	Offered() (attempt.Connections, error)
	Connections() (attempt.Connections, error)
	Unlock() error
	// ForgetClosed removes what earlier locks have left of connections that have ended since.
	ForgetClosed() error

	// Forward carries the connections over, and points new ones at the replacement. It may have nothing to report.
	Forward(ctx context.Context, to []netip.Addr) (*v1alpha1.ConnectionReport, error)
	// Abandon is Forward to a placeholder, or to nowhere. It resets the connections that will not be carried.
	Abandon(to []netip.Addr) error
	// Opened counts the connections that have come since Forward.
	Opened() int64
	ResetForwarded() error
	// Close lets go of the pod's namespace, and leaves its rules as they are.
	Close()
}

// Disk is the attempt's folder.
type Disk interface {
	// NewSpool replaces the node's own copy of the checkpoint with an empty one.
	NewSpool() (Spool, error)
	// Sealed reports whether there is a whole one.
	Sealed() bool
	RemoveSpool() error
	// RemoveArchives removes what the Kubelet engine has left elsewhere.
	RemoveArchives() error
	Remove() error
}

// Spool is a spool.Spool.
type Spool interface {
	Tee(state.Sink) state.Sink
	Seal() error
	Bloated() bool
	Unchanged() store.Unchanged
}

// Peer is a transfer.Client.
type Peer interface {
	Begin(context.Context, *agentv1.BeginRequest) (*agentv1.BeginResponse, error)
	Send(context.Context, *agentv1.Part, func(io.Writer) error) error
	Launch(ctx context.Context, stdio map[string][]byte) error
	BeginPause()
	Restore(context.Context) error
	Ask(context.Context) (verdict transfer.Verdict, decided bool, err error)
	Commit(context.Context) (transfer.Verdict, error)
	Abort(context.Context, *errclass.Error) (transfer.Verdict, error)
	SentBytes() int64
	Resumptions() int32
	Conn() grpc.ClientConnInterface
	Close() error
}

// StandbyPeer is any Peer that is a node.
type StandbyPeer interface {
	Peer
	// Trickle turns the node's limit for standbys on or off.
	Trickle(bool)
	EndPause(ctx context.Context, sent int64) error
	Mark(ctx context.Context, checkpoint bool) error
	Pulse(context.Context) error
}

// Depot is the snapshot store, as the peer of a pod that goes to no node. Its state is sent only to the node's own spool.
type Depot interface {
	Peer
	// Upload stores what the spool has so far.
	Upload(ctx context.Context, unchanged store.Unchanged, inPause bool) error
	// Seal makes a snapshot of the latest upload.
	Seal(context.Context) error
	UploadedBytes() int64
	// ReadBytes grows while an upload finds nothing new, too.
	ReadBytes() int64
}
