package machine

import (
	"bytes"
	"context"
	"errors"
	"net/netip"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/lock"
	"drover.dev/drover/network/responder"
	"drover.dev/drover/network/setup"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// departure implements source.Network.
type departure struct {
	id        attempt.ID
	pod       journal.Pod
	keeper    *connections.Keeper
	responder *responder.Responder
	// lock and flows are nil before they are needed, and after a restart.
	lock  *lock.Lock
	flows *connections.Departure
}

func (d *departure) Describe(object *corev1.Pod) (*agentv1.BeginRequest, error) {
	setup, err := encodeSetup(object, d.pod)
	if err != nil {
		return nil, err
	}
	used, err := flows.UsedAddresses(d.pod.Network())
	return &agentv1.BeginRequest{NetworkSetup: setup, BoundAddresses: attempt.EncodeAddresses(used)}, err
}

// Outdated costs nothing unless a running container may change the network.
func (d *departure) Outdated(object *corev1.Pod, sent *agentv1.BeginRequest) (bool, error) {
	if powersOf(replacement.LongRunning(&object.Spec)...) == (setup.Powers{}) {
		return false, nil
	}
	if encoded, err := encodeSetup(object, d.pod); err != nil || bytes.Equal(encoded, sent.GetNetworkSetup()) {
		return false, err
	}
	unportable, err := unportableNetwork(object, d.pod)
	return true, errors.Join(err, ownSetupProblem(unportable))
}

func (d *departure) Divert() error { return d.responder.Divert(d.pod.Network()) }

func (d *departure) Undivert() error { return d.responder.Undivert(d.pod.Network()) }

func (d *departure) PrepareLock() (err error) {
	d.lock, err = lock.Prepare(d.pod.Network())
	return err
}

func (d *departure) Rehearse(ctx context.Context, policy v1alpha1.ConnectionPolicy, link grpc.ClientConnInterface) error {
	d.flows = d.keeper.Depart(d.id, policy, d.pod.Network(), d.lock, link)
	return d.flows.Rehearse(ctx)
}

func (d *departure) Drain(ctx context.Context) error { return d.flows.Drain(ctx) }

func (d *departure) Lock(ctx context.Context) error {
	err := d.lock.Engage()
	if err == nil {
		d.flows.BeginOffer(ctx)
	}
	return err
}

func (d *departure) AwaitOffer() (*v1alpha1.ConnectionReport, error) {
	err := d.flows.AwaitOffer()
	return d.flows.Report(), err
}

func (d *departure) Offered() (attempt.Connections, error) { return d.flows.Store() }

func (d *departure) Connections() (attempt.Connections, error) {
	return d.keeper.Store(d.pod.Network())
}

func (d *departure) Unlock() error {
	if d.lock == nil {
		return lock.Remove(d.pod.Network())
	}
	if d.flows != nil {
		d.flows.Close()
	}
	return d.lock.Release()
}

func (d *departure) Forward(ctx context.Context, to []netip.Addr) (*v1alpha1.ConnectionReport, error) {
	if d.flows == nil {
		return nil, lock.Forward(d.pod.Network(), to)
	}
	err := d.flows.Forward(ctx, to)
	return d.flows.Report(), err
}

func (d *departure) Abandon(to []netip.Addr) error {
	if d.lock == nil {
		return lock.Forward(d.pod.Network(), to)
	}
	return d.lock.Forward(to)
}

func (d *departure) Opened() int64 { return d.flows.Opened() }

func (d *departure) ResetForwarded() error { return lock.ResetForwarded(d.pod.Network()) }

func (d *departure) Close() {
	if d.flows != nil {
		d.flows.Close()
	}
	if d.lock != nil {
		_ = d.lock.Close()
		d.lock = nil
	}
}
