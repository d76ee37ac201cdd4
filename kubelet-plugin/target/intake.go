package target

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/status"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/guard"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// purpose is what an intake is open for.
type purpose int

const (
	forNothing purpose = iota
	forRestoring
	forStoring
)

// intake takes a pod's state, and restores or stores it.
type intake struct {
	*decision
	holder  *holder
	standby *standby

	// receiving is shared by the streams, and taken to restore from staging or to change it. It comes before turn.
	receiving attempt.Lock
	purpose   purpose
	// arrivedAt is when all of the pod's state had. It is zero after a restart.
	arrivedAt time.Time
}

// open also says that the replacement is parked.
func (in *intake) open(ctx context.Context, purpose purpose) (err error) {
	release := in.receiving.Take()
	if purpose == forStoring {
		err = in.Staging.OpenSpool()
	} else {
		err = in.Staging.Open(in.snapshot().Pod)
	}
	if err == nil {
		in.purpose = purpose
	}
	if release(); err == nil {
		in.report(ctx, v1alpha1.TargetParked)
	}
	return err
}

// close waits for the streams.
func (in *intake) close() {
	defer in.receiving.Take()()
	in.purpose = forNothing
}

// accepting returns an error unless the replacement can take state. The caller holds in.receiving.
func (in *intake) accepting() error {
	if record := in.snapshot(); record.Problem != nil {
		return record.Problem
	} else if record.Target != commit.TargetWaiting || in.purpose == forNothing || in.standby.taking.Err() != nil {
		return errors.New("the replacement is not parked")
	}
	return nil
}

func (in *intake) Begin(_ context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	defer in.receiving.Share()()
	if err := in.accepting(); err != nil {
		return nil, err
	}
	return &agentv1.BeginResponse{Addresses: attempt.EncodeAddresses(in.snapshot().Pod.Addresses)}, in.adopt(request)
}

func (in *intake) adopt(request *agentv1.BeginRequest) error {
	pod := in.snapshot().Pod
	object := in.Cached(pod)
	if object == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the replacement is gone")
	}
	return in.Network.Adopt(object, pod, request)
}

func (in *intake) Receive(ctx context.Context, part *agentv1.Part, r io.Reader) error {
	defer in.receiving.Share()()
	if err := in.accepting(); err != nil {
		return err
	}
	return in.Staging.Receive(ctx, attempt.DecodePart(part), r)
}

// Launch may leave a restore alone, which then starts inside the pause. That of a standby with a checkpoint does, since
// the latest passes are in its backlog.
func (in *intake) Launch(ctx context.Context, stdio map[string][]byte) error {
	in.standby.stopPreloading()
	defer in.receiving.Take()()
	if err := in.accepting(); err != nil || in.purpose == forStoring || in.standby.periodic {
		return err
	}
	if err := in.Staging.ReadyMounts(); err != nil {
		// The files have changed since they were surveyed. The last pass will agree with itself.
		log.FromContext(in.lifetime).Info("The restore starts inside the pause", "cause", err)
		return nil
	}
	if err := in.Containers.Launch(ctx, in.snapshot().Pod, stdio); err != nil {
		return restoreFailed(err)
	}
	return nil
}

func restoreFailed(err error) *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonRestoreFailed, "%s", status.Convert(err).Message())
}

func (in *intake) Restore(context.Context) error {
	defer in.receiving.Take()()
	if err := in.accepting(); err != nil {
		return err
	}
	if in.standby.periodic {
		in.standby.takenAt = time.Time{}
		if _, err := in.Staging.ApplyBacklog(in.undecided); err != nil {
			return err
		}
	}
	return in.complete()
}

// complete restores or seals a whole pod. The caller has taken in.receiving.
func (in *intake) complete() error {
	if in.purpose == forRestoring {
		in.restore()
	} else if err := in.Staging.Seal(); err != nil {
		return err
	} else {
		in.step(commit.Sealed, nil)
	}
	return in.problem()
}

func (in *intake) restore() {
	in.standby.stopPreloading()
	pod := in.snapshot().Pod
	in.arrivedAt = time.Now()
	in.step(commit.Arrived, nil)
	// The source has the same limit, but may be gone.
	limit := attempt.StepPatience
	if m := in.Latest(); m != nil && m.Status.StoreAccess != nil {
		limit = attempt.CRIUPatience(v1alpha1.SourceReport{MemoryBytes: m.Status.StoreAccess.MemoryBytes})
	} else if m != nil && m.Status.Source != nil {
		limit = attempt.CRIUPatience(*m.Status.Source)
	}
	defer in.host.Watchdog.Watch(guard.Step{Name: "restore", Limit: limit, GiveUp: func() {
		in.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonRestoreFailed, "the restore did not end within %s", limit))
	}})()
	if err := in.Staging.WithOpenFiles(in.lifetime, func() error { return in.Containers.Restore(in.undecided, pod) }); err != nil {
		in.step(commit.TargetGivesUp, restoreFailed(err))
		return
	}
	in.step(commit.Restored, nil)
	time.AfterFunc(goPatience, func() {
		if in.undecided.Err() == nil {
			in.holder.keep()
		}
	})
}
