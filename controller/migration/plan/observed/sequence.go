package observed

import (
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// AgainstInterim says why a pod that keeps its name has to move sequentially, as far as is known yet.
func (f *Facts) AgainstInterim() string {
	_, owner := preflight.Controller(f.Source.OwnerReferences)
	agent := f.Cluster.Agents[f.Source.Spec.NodeName]
	switch {
	case f.Ledger.SingleNodeVolume:
		return SingleNodeVolume
	case f.Placement.Crowded != "":
		return Crowded + f.Placement.Crowded
	case f.Ledger.APIClient:
		return "it calls the API server, where it would miss its own pod"
	case f.Ledger.Cramped:
		return "the target has no room for two such pods"
	case owner == preflight.KindJob && f.Status.Engine.OnStockRuntime():
		return "it is a Job's on the stock runtime"
	case agent != nil && agent.Status.Protocol != v1alpha1.OwnProtocol():
		return "its node's agent is of another release"
	}
	return preflight.AgainstInterim(f.Source)
}

// AwaitsName reports whether the replacement is an interim pod that is yet to be left.
func (f *Facts) AwaitsName() bool {
	return f.Status.ViaInterim() && f.Status.TargetPod != f.Migration.Spec.PodName && !f.Ledger.Rename.GivenUp
}

// Cramped reports whether the node lacks the room for an interim pod and the replacement.
func (f *Facts) Cramped(node string) bool {
	needs, problem := f.Needs()
	return f.Status.ViaInterim() && problem == nil && (!f.SecondRoom || f.Cluster.Compatible(node, needs.Twice()) != nil)
}

// Why a move is sequential.
const (
	SameAddress      = "its replacement asks the CNI for the same address"
	SingleNodeVolume = "a volume of its attaches to one node at a time"
	Crowded          = "its own anti-affinity keeps a second pod out of its "
)
