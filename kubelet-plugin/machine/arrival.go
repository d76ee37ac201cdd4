package machine

import (
	"context"
	"errors"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/lock"
	"drover.dev/drover/network/responder"
	"drover.dev/drover/network/setup"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// arrival implements target.Network.
type arrival struct {
	id        attempt.ID
	dir       folder
	keeper    *connections.Keeper
	responder *responder.Responder
	// lock and flows are nil until the replacement is parked, and after a restart.
	lock  *lock.Lock
	flows *connections.Arrival

	// installer remembers earlier calls of Adopt.
	installing sync.Mutex
	installer  setup.Installer
}

func (a *arrival) Shield(pod journal.Pod) (err error) {
	if a.lock, err = lock.Prepare(pod.Network()); err != nil {
		return err
	}
	return errors.Join(a.lock.Engage(), a.responder.Divert(pod.Network()))
}

func (a *arrival) Expect(m *v1alpha1.PodMigration, record journal.Record) (err error) {
	a.flows, err = a.keeper.Expect(a.id, m, record.Peer.Key, record.Pod.Network(), string(a.dir))
	return err
}

func (a *arrival) Adopt(object *corev1.Pod, pod journal.Pod, request *agentv1.BeginRequest) error {
	worn, wornErr := attempt.DecodeAddresses(request.GetWornAddresses())
	bound, err := attempt.DecodeAddresses(request.GetBoundAddresses())
	wear := func() error { return address.Wear(pod.Network(), worn) }
	if err = errors.Join(err, wornErr); err == nil {
		err = wear()
	}
	if err == nil {
		err = address.Adopt(pod.Network(), bound, setup.HasFirewall)
	}
	if err != nil {
		return v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)
	}
	return a.acceptSetup(object, pod, request.GetNetworkSetup(), wear)
}

func (a *arrival) Inherit(ctx context.Context, stored attempt.Connections) error {
	return a.flows.Inherit(ctx, stored)
}

func (a *arrival) Open(ctx context.Context, pod journal.Pod) error {
	if a.flows == nil {
		a.keeper.Recover(ctx, a.id, pod.Network(), string(a.dir))
		return a.RemoveLock(pod)
	}
	a.flows.Switch(ctx)
	return a.lock.Release(a.flows.Unheard()...)
}

func (a *arrival) Report() (*v1alpha1.ConnectionReport, bool) {
	if a.flows == nil {
		return nil, false
	}
	return a.flows.Report(), true
}

func (a *arrival) Undivert(pod journal.Pod) error { return a.responder.Undivert(pod.Network()) }

func (a *arrival) ForgetLock() (err error) {
	if a.lock != nil {
		err, a.lock = a.lock.Close(), nil
	}
	return err
}

func (a *arrival) RemoveLock(pod journal.Pod) error { return lock.Remove(pod.Network()) }

func (a *arrival) Close(ctx context.Context, before func()) {
	if a.flows != nil {
		before()
		a.flows.Close(ctx)
	}
}
