package target

import (
	"context"
	"io"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// Machine is the node that a pod comes to.
type Machine interface {
	// Arrive does nothing yet.
	Arrive(attempt.ID) Arriving
}

// Arriving is what one attempt has of its node. All that resumes, discards or cleans up works after a restart too.
type Arriving struct {
	Containers Containers
	Network    Network
	Staging    Staging
}

// Containers are the replacement's.
type Containers interface {
	// Find says how the pod runs now.
	Find(context.Context, *corev1.Pod) (journal.Pod, error)
	Images(context.Context, *corev1.Pod, journal.Pod) (map[string]string, error)
	// Suit fails if they have been given CPUs or labels with which the source's programs cannot run.
	Suit(*corev1.Pod, journal.Pod, v1alpha1.SourceReport) error
	// Yield has the copy to them give way to the node's pods.
	Yield(context.Context, journal.Pod)
	// Launch starts runc and CRIU ahead of Restore.
	Launch(ctx context.Context, pod journal.Pod, stdio map[string][]byte) error
	// Restore leaves them frozen.
	Restore(context.Context, journal.Pod) error
	Frozen(journal.Pod) bool
	Resume(context.Context, journal.Pod) error
	Discard(context.Context, journal.Pod) error
	// AwaitLoaded waits until they have all their memory, and says if one was lost before that.
	AwaitLoaded(context.Context, journal.Pod) (lost *v1alpha1.Problem, err error)
	// Failures says how each has failed that has.
	Failures(context.Context, journal.Pod) []string
}

// Network is the replacement's traffic.
type Network interface {
	// Shield locks the sandbox, and answers the kubelet in its place.
	Shield(journal.Pod) error
	// Expect gets ready for the source's connections. Close must follow.
	Expect(*v1alpha1.PodMigration, journal.Record) error
	// Adopt gives the replacement the old pod's addresses and set-up.
	Adopt(*corev1.Pod, journal.Pod, *agentv1.BeginRequest) error
	// Inherit takes the place of the source's offer of connections.
	Inherit(context.Context, attempt.Connections) error
	// Open switches the connections over, and unlocks.
	Open(context.Context, journal.Pod) error
	// Report says what became of the connections. It knows nothing after a restart.
	Report() (report *v1alpha1.ConnectionReport, known bool)
	Undivert(journal.Pod) error
	// ForgetLock lets go of the pod's namespace, and leaves its rules as they are.
	ForgetLock() error
	RemoveLock(journal.Pod) error
	// Close calls before, and then ends the calls of the source, if any were expected.
	Close(ctx context.Context, before func())
}

// Staging is where the pod's state waits.
type Staging interface {
	// Reserve sets space aside, and calls waiting if it must wait for that.
	Reserve(ctx context.Context, m *v1alpha1.PodMigration, waiting func()) error
	// Open has Receive give the state to a pod, and OpenSpool has it stored instead.
	Open(journal.Pod) error
	OpenSpool() error
	Receive(context.Context, state.Part, io.Reader) error
	// OpenBacklog has Receive keep passes apart from what it has, until ApplyBacklog. That returns the latest summary.
	OpenBacklog() error
	ApplyBacklog(context.Context) (attempt.Summary, error)
	// Seal makes a whole spool durable.
	Seal() error
	// Download makes a snapshot this attempt's sealed spool. It reserves its own space.
	Download(ctx context.Context, access v1alpha1.StoreAccess, waiting func()) error
	// OpenStored opens what an attempt has sealed, and Replay receives all of it.
	OpenStored(attempt int32) (attempt.Summary, error)
	Replay(context.Context) error
	// Preload reads the pod's memory back from the disk, until ctx ends. It may run beside all else.
	Preload(context.Context, journal.Pod) error
	// ReadyMounts needs one whole pass.
	ReadyMounts() error
	// WithOpenFiles calls restore while all that the processes had open is in place.
	WithOpenFiles(ctx context.Context, restore func() error) error
	// KeepSpare saves the page files of an interim pod from Remove, until its next move takes them or DropSpare is called.
	KeepSpare() error
	DropSpare() error
	Dir() string
	Remove() error
	// Free gives back the space of what was removed, which is slow.
	Free()
}
