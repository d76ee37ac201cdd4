// Package machine is a real node, as packages source and target need it: containerd, the shims, CRIU, the
// network and the disk. Those packages decide what is done when.
package machine

import (
	"context"
	"net/netip"
	"path/filepath"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups/quiet"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/proc/priority"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/kubelet-plugin/addresses"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/depot"
	"drover.dev/drover/kubelet-plugin/inspections"
	"drover.dev/drover/kubelet-plugin/keptlogs"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/source"
	"drover.dev/drover/kubelet-plugin/target"
	"drover.dev/drover/network/responder"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
)

// Parts are what a Machine is made of.
type Parts struct {
	Name string
	// StagingDir holds a folder for each attempt.
	StagingDir string
	API        client.Client
	Runtime    *node.Runtime
	Kubelet    node.Kubelet
	Identity   *transfer.Identity
	Responder  *responder.Responder
	Keeper     *connections.Keeper
	Addresses  *addresses.Keeper
	Prover     *Prover
	Priority   *priority.Board
	Limits     v1alpha1.MigrationLimits
}

// Machine implements source.Machine and target.Machine.
type Machine struct {
	Parts
	// These enforce the limits over all attempts.
	bandwidth, trickle *transfer.Bandwidth
	space              space
	inspections        *inspections.Queue
	spares             *spares
}

// New does nothing to the node.
func New(parts Parts) *Machine {
	gauge := node.NewGauge(parts.Kubelet, parts.Runtime, parts.StagingDir)
	return &Machine{parts, transfer.NewBandwidth(parts.Limits.Bandwidth), transfer.NewBandwidth(parts.Limits.StandbyBandwidth),
		space{gauge, budget.New(parts.Name, parts.Limits.StagingBytes, gauge)}, inspections.NewQueue(), &spares{stagingDir: parts.StagingDir}}
}

// Leave implements source.Machine.
func (m *Machine) Leave(record journal.Record) source.Leaving {
	dir, arriving := m.folder(record.Attempt), m.folder(journal.Key{Migration: record.Attempt.Migration, Number: record.Attempt.Number})
	return source.Leaving{
		Pod:     &oldPod{pod: record.Pod, engine: record.Engine, engines: m.engine, dir: dir, arriving: arriving, runtime: m.Runtime, kubelet: m.Kubelet, api: m.API, prover: m.Prover, space: m.space, haste: haste{m.Priority, record.Pod}},
		Network: &departure{id: attempt.IDIn(record), pod: record.Pod, keeper: m.Keeper, addresses: m.Addresses, responder: m.Responder},
		Disk:    oldDisk{record.Pod, dir, record.Store != nil},
	}
}

// Dial implements source.Machine.
func (m *Machine) Dial(record journal.Record) (source.Peer, error) {
	if record.Store != nil {
		return &depot.Depot{Access: *record.Store, Identity: m.Identity, Bandwidth: m.bandwidth, Spool: m.folder(record.Attempt).spool()}, nil
	}
	client, err := transfer.Dial(m.Identity, record.Peer, &agentv1.Attempt{MigrationUid: string(record.Attempt.Migration), Number: record.Attempt.Number}, m.bandwidth)
	return link{client, m.trickle}, err
}

// link implements source.StandbyPeer.
type link struct {
	*transfer.Client
	trickle *transfer.Bandwidth
}

func (l link) Trickle(on bool) {
	if on {
		l.Client.Trickle(l.trickle)
	} else {
		l.Client.Trickle(nil)
	}
}

// Arrive implements target.Machine.
func (m *Machine) Arrive(id attempt.ID) target.Arriving {
	folderOf := func(number int32) folder { return m.folder(journal.Key{Migration: id.UID, Number: number}) }
	dir := folderOf(id.Number)
	return target.Arriving{
		Containers: newPod{m.Name, m.Runtime, m.Priority},
		Network:    &arrival{id: id, dir: dir, keeper: m.Keeper, responder: m.Responder},
		Staging:    &staging{node: m.Name, identity: m.Identity, dir: dir, space: m.space, folderOf: folderOf, migration: id.UID, spares: m.spares},
	}
}

// Room returns how much more the node can take.
func (m *Machine) Room(ctx context.Context) (disk, memory int64, err error) {
	return m.space.now(ctx).Room()
}

// KeepLogs keeps CRIU's logs of an attempt beyond its clean-up.
func (m *Machine) KeepLogs(key journal.Key) error {
	return keptlogs.Dir(filepath.Join("/var/log", layout.CRIULogs)).Keep(key.Migration, key.Number, string(m.folder(key)))
}

// folder is an attempt's on either node.
type folder string

func (m *Machine) folder(key journal.Key) folder {
	return folder(filepath.Join(m.StagingDir, key.String()))
}

// logInFullIf keeps all of CRIU's log, which lengthens the pause, for an attempt that follows a failed one.
func (f folder) logInFullIf(retry bool) error {
	if !retry {
		return nil
	}
	return quiet.Exempt(string(f))
}

// spool has a name that no container's folder beside it can have.
func (f folder) spool() string { return filepath.Join(string(f), ".stored") }

func (f folder) backlog() string { return filepath.Join(string(f), ".backlog") }

// space is the node's disk and memory.
type space struct {
	gauge  *node.Gauge
	budget *budget.Budget
}

// now returns the budget, under the kubelet's present thresholds.
func (s space) now(ctx context.Context) *budget.Budget {
	if err := s.gauge.Refresh(ctx); err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Going by the eviction thresholds that were last known")
	}
	return s.budget
}

func (m *Machine) engine(name v1alpha1.Engine, options memory.Options) checkpoint.Engine {
	switch name {
	case v1alpha1.EngineKubelet:
		return m.kubeletEngine()
	case v1alpha1.EngineRunc:
		return checkpoint.RuncEngine{CRIUEngine: checkpoint.CRIUEngine{Memory: options}}
	default:
		return checkpoint.CRIUEngine{Memory: options}
	}
}

func (m *Machine) kubeletEngine() checkpoint.KubeletEngine {
	return checkpoint.KubeletEngine{
		ArchiveDir: m.Kubelet.ArchiveDir(),
		CRIUConfig: criu.RuncConfig,
		Checkpoint: func(ctx context.Context, namespace, pod, container string) (string, error) {
			reading, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
			defer cancel()
			own, address, err := node.Own(reading, m.API, m.Name)
			if err != nil {
				return "", err
			}
			port := uint16(own.Status.DaemonEndpoints.KubeletEndpoint.Port)
			return m.Kubelet.Checkpoint(ctx, netip.AddrPortFrom(address, port), namespace, pod, container)
		},
	}
}
