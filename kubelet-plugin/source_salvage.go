package agent

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/commit"
)

// The Kubelet engine deletes the old pod just before it says "go". If the target then aborts, a thawed
// pod would only terminate. So its checkpoint is stored, and the move goes on as a sequential one.

// afterAbort returns the event that the target's abort comes to.
func (s *source) afterAbort(ctx context.Context) commit.SourceEvent {
	deleted, err := s.deletedForCommit(ctx)
	if err != nil {
		log.FromContext(ctx).Error(errors.Join(err, s.salvage(ctx)), "The old pod may have been deleted; it stays frozen until that is known")
		time.Sleep(time.Second)
		return commit.NoAnswer
	} else if !deleted {
		return commit.HeardAborted
	}
	if err := s.salvage(ctx); err != nil {
		s.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped,
			"the old pod was deleted for a commit that failed (%v), and its checkpoint could not be stored: %v", s.record.Problem, err)
		return commit.HeardAborted
	}
	s.record.Deleted = true
	return commit.Salvaged
}

// deletedForCommit asks even after a deletion that worked: the pod's owner may have been first.
func (s *source) deletedForCommit(ctx context.Context) (bool, error) {
	if !s.mayHaveDeleted {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, verdictTimeout)
	defer cancel()
	pod, object := s.record.Pod, &corev1.Pod{}
	switch err := s.cluster.Client.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name}, object); {
	case object.UID == pod.UID:
		return v1alpha1.DeletedForCommit(object), nil
	case client.IgnoreNotFound(err) == nil:
		return s.salvaged(), nil
	case s.record.Deleted:
		return true, nil
	default:
		return false, err
	}
}

func (s *source) salvaged() bool {
	_, err := checkpoint.OpenSpool(s.spoolDir(s.record.Attempt))
	return err == nil
}

// salvage stores the frozen pod's checkpoint on this node, unless that is done. It needs nothing from before a restart.
func (s *source) salvage(ctx context.Context) error {
	if s.salvaged() {
		return nil
	}
	pod, dir := s.record.Pod, s.spoolDir(s.record.Attempt)
	if s.setup.object == nil {
		if err := s.cluster.Await(ctx, func() bool { return true }); err != nil {
			return err
		}
		if s.setup.object = s.cluster.Pod(pod.Namespace, pod.Name, pod.UID); s.setup.object == nil {
			return errors.New("the pod is gone")
		}
	}
	if name := s.endedContainer(); name != "" {
		return errors.New("container " + name + " has ended")
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	spool, err := checkpoint.NewSpool(dir)
	if err != nil {
		return err
	}
	sink := spool.Tee(func(_ context.Context, _ checkpoint.Part, write func(io.Writer) error) error {
		return write(io.Discard)
	})
	stored, err := s.summariseFrozen(ctx)
	if err == nil {
		err = s.kubeletEngine().Redeliver(ctx, sourcePod(s.setup.object, pod), s.stagingDir(s.record.Attempt), sink)
	}
	if err == nil {
		err = stored.send(ctx, sink)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	return spool.Seal()
}

func (s *source) summariseFrozen(ctx context.Context) (summary, error) {
	pod := s.record.Pod
	images, imagesErr := s.runtime.Images(ctx, s.setup.object, pod)
	bound, boundErr := boundAddresses(pod.Network())
	setup, setupErr := s.encodeSetup()
	flows, flowsErr := s.keeper.Store(pod.Network())
	return summary{Images: images, BoundAddresses: bound, NetworkSetup: setup, Connections: flows, FrozenAt: s.record.FrozenAt},
		errors.Join(imagesErr, boundErr, setupErr, flowsErr)
}
