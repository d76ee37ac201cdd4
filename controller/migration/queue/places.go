package queue

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"drover.dev/drover/api/v1alpha1"
)

// pool is a set of places, named by the reason of a wait for one. A namespace narrows it to those that it has.
type pool struct {
	busy            v1alpha1.Reason
	node, namespace string
}

func sourcePool(m *migration) pool {
	return pool{busy: v1alpha1.ReasonSourceBusy, node: m.Status.SourceNode}
}

func targetPool(m *migration) pool { return pool{busy: v1alpha1.ReasonTargetBusy, node: target(m)} }

// nodePools leaves out a target that is not known yet.
func nodePools(m *migration) []pool {
	if target(m) == "" {
		return []pool{sourcePool(m)}
	}
	return []pool{sourcePool(m), targetPool(m)}
}

var clusterPool = pool{busy: v1alpha1.ReasonClusterBusy}

func (p pool) of(m *migration) pool {
	p.namespace = m.Namespace
	return p
}

// places counts what is taken by those that are under way or ahead.
type places struct {
	Queue
	firstGate bool
	taken     map[pool]int32
	staged    map[string]int64
}

func (p *places) claim(m *migration, inCluster bool) {
	for _, from := range []pool{sourcePool(m), targetPool(m), clusterPool} {
		if from != clusterPool || inCluster {
			p.taken[from]++
			p.taken[from.of(m)]++
		}
	}
	// At the second gate the target's agent has reserved the space.
	if p.firstGate {
		p.staged[target(m)] += m.Status.CurrentSource().StagedBytes()
	}
}

func (p *places) nodeBusy(m *migration) *v1alpha1.Problem {
	from, to := m.Status.SourceNode, target(m)
	source, target := p.limits(from), p.limits(to)
	switch outgoing, incoming := p.taken[sourcePool(m)], p.taken[targetPool(m)]; {
	case full(outgoing, source.Outgoing):
		return v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "Node %s sends %d at a time (--max-outgoing), with %s", from, source.Outgoing, ahead(outgoing, source.Outgoing))
	case full(incoming, target.Incoming):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Node %s receives %d at a time (--max-incoming), with %s", to, target.Incoming, ahead(incoming, target.Incoming))
	case target.StagingBytes > 0 && p.staged[to] > 0 && p.staged[to]+m.Status.CurrentSource().StagedBytes() > target.StagingBytes:
		return v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Node %s stages %s at a time (--staging-limit), which the migrations ahead need", to, humanize.IBytes(uint64(target.StagingBytes)))
	}
	return nil
}

func (p *places) clusterBusy() *v1alpha1.Problem {
	taken := p.taken[clusterPool]
	if !full(taken, p.ClusterLimit) {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonClusterBusy, "The cluster moves %d at a time (--max-migrations), with %s", p.ClusterLimit, ahead(taken, p.ClusterLimit))
}

// overShare keeps the last of several places for another namespace. Pods that must leave a node which is being
// drained may take all on the nodes, since only an administrator can bring that about.
func (p *places) overShare(m *migration) *v1alpha1.Problem {
	drained := m.Evacuates() && p.Cluster.Leaving(m.Status.SourceNode) != ""
	for _, share := range []struct {
		pool
		limit int32
		flag  string
	}{
		{sourcePool(m), p.limits(m.Status.SourceNode).Outgoing, "--max-outgoing"},
		{targetPool(m), p.limits(target(m)).Incoming, "--max-incoming"},
		{clusterPool, p.ClusterLimit, "--max-migrations"},
	} {
		if share.limit > 1 && p.taken[share.of(m)] >= share.limit-1 && (!drained || share.pool == clusterPool) {
			return v1alpha1.Problemf(share.busy, "The last of %d places (%s) is kept for other namespaces than %s", share.limit, share.flag, m.Namespace)
		}
	}
	return nil
}

func full(taken, limit int32) bool { return limit > 0 && taken >= limit }

// ahead is vague far back in a queue, whose statuses would else all be rewritten at each step.
func ahead(taken, limit int32) string {
	const exactPlaces = 10
	if taken-limit > exactPlaces {
		return fmt.Sprintf("more than %d ahead of this one", limit+exactPlaces)
	}
	return fmt.Sprintf("%d ahead of this one", taken)
}
