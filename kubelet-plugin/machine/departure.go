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
	"drover.dev/drover/kubelet-plugin/addresses"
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
	addresses *addresses.Keeper
	responder *responder.Responder
	// Both are nil before they are needed, and after a restart.
	lock *lock.Lock
	*connections.Departure
}

func (d *departure) Describe(ctx context.Context, object *corev1.Pod) (*agentv1.BeginRequest, error) {
	setup, err := encodeSetup(object, d.pod)
	if err != nil {
		return nil, err
	}
	worn, wornErr := d.toWear(ctx, object)
	used, err := flows.UsedAddresses(d.pod.Network(), d.pod.Checkpoint().SocketAddresses)
	return &agentv1.BeginRequest{NetworkSetup: setup, BoundAddresses: attempt.EncodeAddresses(used), WornAddresses: attempt.EncodeAddresses(worn)}, errors.Join(err, wornErr)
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
	d.Departure = d.keeper.Depart(d.id, policy, d.pod, d.lock, link)
	return d.Departure.Rehearse(ctx)
}

func (d *departure) Lock(ctx context.Context) error {
	err := d.lock.Engage()
	if err == nil {
		d.BeginOffer(ctx)
	}
	return err
}

func (d *departure) Connections() (attempt.Connections, error) {
	return d.keeper.Store(d.id, d.pod)
}

func (d *departure) Unlock() error {
	if d.lock == nil {
		return lock.Remove(d.pod.Network())
	}
	if d.Departure != nil {
		d.Departure.Close()
	}
	return d.lock.Release()
}

func (d *departure) ForgetClosed() error { return flows.ForgetClosed(d.pod.Network()) }

func (d *departure) Forward(ctx context.Context, to []netip.Addr) (*v1alpha1.ConnectionReport, error) {
	if d.Departure == nil {
		return nil, lock.Forward(d.pod.Network(), to)
	}
	return d.Departure.Forward(ctx, to)
}

func (d *departure) Abandon(to []netip.Addr) error {
	if d.lock == nil {
		return lock.Forward(d.pod.Network(), to)
	}
	return errors.Join(d.lock.Acknowledge(), d.lock.Forward(to))
}

func (d *departure) ResetForwarded() error { return lock.ResetForwarded(d.pod.Network()) }

func (d *departure) Close() {
	if d.Departure != nil {
		d.Departure.Close()
	}
	if d.lock != nil {
		_ = d.lock.Close()
		d.lock = nil
	}
}
