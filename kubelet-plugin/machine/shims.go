package machine

import (
	"context"
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// callShim makes one call to a pod's shim. method is a method expression of
// shimv1.PodService.
func callShim[Request any](ctx context.Context, pod journal.Pod,
	method func(shimv1.PodService, context.Context, Request) (*emptypb.Empty, error), request Request,
) error {
	client, err := pod.Sandbox.DialShim(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	_, err = method(shimv1.NewPodClient(client), ctx, request)
	return err
}

// tellShim is callShim for steps that a pod which has gone no longer needs.
func tellShim(ctx context.Context, pod journal.Pod, method func(shimv1.PodService, context.Context, *emptypb.Empty) (*emptypb.Empty, error)) error {
	if pod.Sandbox == "" {
		return nil
	}
	err := callShim(ctx, pod, method, &emptypb.Empty{})
	if shimGone(err) {
		return nil
	}
	return err
}

func shimGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED)
}

// awaitLoaded waits until a restored pod has all its memory, and says if it lost
// a container before that.
func awaitLoaded(ctx context.Context, pod journal.Pod) (lost *v1alpha1.Problem, err error) {
	err = callShim(ctx, pod, shimv1.PodService.AwaitLoaded, &emptypb.Empty{})
	if shimGone(err) {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "the pod's shim ended before it had loaded the pod's memory"), nil
	}
	if status.Code(err) == codes.DataLoss {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "%s", status.Convert(err).Message()), nil
	}
	return nil, err
}
