package journal

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/network"
	"drover.dev/drover/transfer"
)

// Key is an attempt's ID as it is stored. It also names the attempt's folders.
type Key struct {
	Migration types.UID `json:"migration"`
	Number    int32     `json:"number"`
	// Within tells the source of a move within one node from its target.
	Within bool `json:"within,omitempty"`
}

func (k Key) String() string {
	if k.Within {
		return fmt.Sprintf("%s-%d-source", k.Migration, k.Number)
	}
	return fmt.Sprintf("%s-%d", k.Migration, k.Number)
}

// Record holds all that is needed to finish an attempt without the API server
// or containerd.
// It is the source's or the target's, so just one state is set.
type Record struct {
	Version int `json:"version"`
	Attempt Key `json:"attempt"`
	// Migration is the PodMigration's name, in the pod's namespace.
	Migration string        `json:"migration"`
	Pod       Pod           `json:"pod"`
	Peer      transfer.Peer `json:"peer"`

	Source commit.SourceState `json:"source,omitempty"`
	Target commit.TargetState `json:"target,omitempty"`
	// Problem is why the attempt was undone or aborted, or what a resumed pod lost.
	Problem *v1alpha1.Problem `json:"problem,omitempty"`

	// Failover is set if the target restores the checkpoint that it held as a standby.
	Failover *v1alpha1.Failover `json:"failover,omitempty"`
	// CleanedUp means that the pod must not be touched again: it may by now be in
	// another migration.
	CleanedUp bool `json:"cleanedUp,omitempty"`

	// The rest is the source's. The target of a restore from a stored checkpoint has FrozenAt too.
	Engine v1alpha1.Engine `json:"engine,omitempty"`
	// Resumable means that the target will hold a copy to resume, and not store a checkpoint.
	Resumable bool `json:"resumable,omitempty"`
	// Store is set if the pod goes to the snapshot store, and to no node.
	Store *v1alpha1.StoreAccess `json:"store,omitempty"`
	// Deleted means that a stock-runtime pod has been deleted for the commit. It reaches the disk only with the next state.
	Deleted bool `json:"deleted,omitempty"`
	// ForwardTo holds the replacement's addresses.
	ForwardTo   []netip.Addr               `json:"forwardTo,omitempty"`
	Connections *v1alpha1.ConnectionReport `json:"connections,omitempty"`
	FrozenAt    time.Time                  `json:"frozenAt,omitzero"`
	ResumedAt   time.Time                  `json:"resumedAt,omitzero"`
}

// Pod is this node's pod of an attempt. Until a replacement has a sandbox, only
// its names are set.
type Pod struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`

	Sandbox    bundle.Bundle `json:"sandbox,omitempty"`
	NetNS      string        `json:"netns,omitempty"`
	Addresses  []netip.Addr  `json:"addresses,omitempty"`
	Containers []Container   `json:"containers,omitempty"`
	// EmptyDirs holds each emptyDir's folder, by volume name.
	EmptyDirs map[string]string `json:"emptyDirs,omitempty"`
}

// Container is a running or parked container.
type Container struct {
	Name    string        `json:"name"`
	ImageID string        `json:"imageID"`
	Bundle  bundle.Bundle `json:"bundle"`
	Log     string        `json:"log,omitempty"`
}

// Checkpoint returns the pod as package checkpoint knows it.
func (p Pod) Checkpoint() checkpoint.Pod {
	pod := checkpoint.Pod{Namespace: p.Namespace, Name: p.Name, Sandbox: p.Sandbox, EmptyDirs: p.EmptyDirs}
	for _, c := range p.Containers {
		pod.Containers = append(pod.Containers, checkpoint.Container{Name: c.Name, Bundle: c.Bundle, Log: c.Log})
	}
	return pod
}

// Network returns the pod as package network knows it.
func (p Pod) Network() network.Pod {
	return network.Pod{UID: string(p.UID), NetNS: p.NetNS, Addrs: p.Addresses}
}

// FirstMissing names a wanted container that the pod does not run, if there is one.
func (p Pod) FirstMissing(wanted ...corev1.Container) string {
	for _, container := range wanted {
		if !slices.ContainsFunc(p.Containers, func(c Container) bool { return c.Name == container.Name }) {
			return container.Name
		}
	}
	return ""
}
