package source

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// linger is how long the old address goes on forwarding after the pod was
	// deleted. kube-proxy takes up to a second to drop an endpoint.
	linger = 2 * time.Second
	// maxLinger bounds that while connections keep coming, as they do from a proxy that is behind.
	maxLinger = 20 * time.Second

	teardownPollInterval = 100 * time.Millisecond
)

// retirement ends the frozen copy of a pod that has moved.
type retirement struct {
	*books
	pod     Pod
	network Network
}

// retire ends the frozen copy once the pod is deleted and its traffic has gone
// elsewhere. The fence stays until the kubelet has let go of the pod.
func (r retirement) retire(ctx context.Context) error {
	err := r.Cluster.Await(ctx, func() bool {
		object := r.Cached(r.record.Pod)
		return object == nil || object.DeletionTimestamp != nil && r.replacementServes()
	})
	if err != nil {
		return err
	}
	opened, lastOpened := r.network.Opened(), time.Now()
	_ = wait.PollUntilContextTimeout(ctx, teardownPollInterval, maxLinger, true, func(ctx context.Context) (bool, error) {
		if now := r.network.Opened(); now != opened {
			opened, lastOpened = now, time.Now()
		}
		return time.Since(lastOpened) >= linger || r.pod.SandboxEnded(ctx), nil
	})
	lingered := !r.pod.SandboxEnded(ctx)
	if r.network.Close(); lingered {
		if err := r.network.ResetForwarded(); err != nil {
			log.FromContext(ctx).Error(err, "Failed to reset the connections that went through the old address")
		}
	}
	return r.endFrozenCopy(ctx)
}

// replacementServes is implied by the pod's deletion, except for a stock-runtime pod.
func (r retirement) replacementServes() bool {
	m := r.Current()
	return r.record.Engine == v1alpha1.EngineCRIU || m == nil || m.Status.Retiring()
}

// vacate ends the frozen copy as soon as its pod is deleted: the pause lasts until the pod is gone.
func (r retirement) vacate(ctx context.Context) error {
	release := r.pod.WatchDisks(r.disks())
	if err := r.Cluster.Await(ctx, r.podDeleted); err != nil {
		return err
	}
	r.network.Close()
	var releasing sync.WaitGroup
	defer releasing.Wait()
	releasing.Go(func() {
		if err := release(ctx); err != nil {
			log.FromContext(ctx).Error(err, "The disks are detached only after the kubelet's next report")
		}
	})
	return r.endFrozenCopy(ctx)
}

func (r retirement) disks() []v1alpha1.Disk {
	if m := r.Latest(); m != nil {
		return m.Status.Ledger.Disks
	}
	return nil
}

func (r retirement) endFrozenCopy(ctx context.Context) error {
	attaches, err := r.pod.Kill(ctx)
	if err != nil {
		return err
	}
	if r.report.EndedSessions += attaches; attaches > 0 {
		if err := r.AmendEndedSessions(ctx, r.report.EndedSessions); err != nil {
			log.FromContext(ctx).Error(err, "Failed to report the attaches that were ended")
		}
	}
	ended := func(ctx context.Context) (bool, error) { return r.pod.SandboxEnded(ctx), nil }
	if err := wait.PollUntilContextCancel(ctx, teardownPollInterval, true, ended); err != nil {
		return err
	}
	return errors.Join(r.network.Undivert(), r.pod.Unfence())
}
