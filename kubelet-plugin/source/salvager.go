package source

import (
	"context"
	"errors"
	"io"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/attempt"
)

// salvager looks after a pod on the stock runtime, which is deleted just before "go". If the target then aborts, a
// thawed pod would only terminate. So its checkpoint is stored, and the move goes on as a sequential one.
type salvager struct {
	*books
	Leaving
	// object is nil after a restart.
	object *corev1.Pod
	// mayHaveDeleted means that the deletion has been asked for, or may have been before a restart.
	mayHaveDeleted bool
}

func (s *salvager) deletePod(ctx context.Context) error {
	pod := s.record.Pod
	s.mayHaveDeleted = true
	err := s.Cluster.API().Delete(ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}},
		client.Preconditions{UID: &pod.UID}, client.GracePeriodSeconds(v1alpha1.CommitGraceSeconds))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// deletedForCommit asks even after a deletion that worked: the pod's owner may have been first.
func (s *salvager) deletedForCommit(ctx context.Context) (bool, error) {
	if !s.mayHaveDeleted {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
	defer cancel()
	pod, object := s.record.Pod, &corev1.Pod{}
	switch err := s.Cluster.API().Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name}, object); {
	case object.UID == pod.UID && !v1alpha1.OnlyHoldsToken(object):
		return v1alpha1.DeletedForCommit(object), nil
	case client.IgnoreNotFound(err) == nil:
		return s.Disk.Sealed(), nil
	case s.record.Deleted:
		return true, nil
	default:
		return false, err
	}
}

// salvage stores the frozen pod's checkpoint on this node, unless that is done. It needs nothing from before a restart.
func (s *salvager) salvage(ctx context.Context) error {
	if s.Disk.Sealed() {
		return nil
	}
	if s.object == nil {
		if err := s.Cluster.Await(ctx, func() bool { return true }); err != nil {
			return err
		}
		if s.object = s.Cached(s.record.Pod); s.object == nil {
			return errors.New("the pod is gone")
		}
	}
	if name := s.Pod.MissingContainer(); name != "" {
		return errors.New("container " + name + " has ended")
	}
	spool, err := s.Disk.NewSpool()
	if err != nil {
		return err
	}
	nowhere := func(_ context.Context, _ state.Part, write func(io.Writer) error) error {
		return write(io.Discard)
	}
	if err := s.redeliver(ctx, spool.Tee(nowhere)); err != nil {
		return errors.Join(err, s.Disk.RemoveSpool())
	}
	return spool.Seal()
}

func (s *salvager) redeliver(ctx context.Context, sink state.Sink) error {
	images, imagesErr := s.Pod.Images(ctx, s.object)
	introduction, setupErr := s.Network.Describe(ctx, s.object)
	flows, flowsErr := s.Network.Connections()
	if err := errors.Join(imagesErr, setupErr, flowsErr); err != nil {
		return err
	}
	if err := s.Pod.Redeliver(ctx, s.object, sink); err != nil {
		return err
	}
	return s.summary(images, introduction, flows).Send(ctx, sink)
}
