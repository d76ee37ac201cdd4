package shim

import (
	"context"
	"sync/atomic"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	shimv1 "drover.dev/drover/proto/shim/v1"
)

// handoffWait holds a container's stop signal back, so that a deleted pod still serves
// when its hook is called. The kubelet's SIGKILL at the end of the grace period passes.
type handoffWait struct {
	request *shimv1.AwaitHandoffRequest
	over    atomic.Bool
}

func newHandoffWait(spec *specs.Spec) *handoffWait {
	if _, hasHook := spec.Annotations[shimv1.AnnotationHandoff]; !hasHook {
		return nil
	}
	return &handoffWait{request: &shimv1.AwaitHandoffRequest{
		Namespace: spec.Annotations[annotationPodNamespace], Name: spec.Annotations[annotationPodName], Uid: spec.Annotations[annotationPodUID],
	}}
}

func (w *handoffWait) holdsBack(signal unix.Signal) bool {
	return w != nil && signal != unix.SIGKILL && !w.over.Load()
}

// await does not wait for an agent that is down.
func (w *handoffWait) await(ctx context.Context) {
	defer w.over.Store(true)
	client, err := dialAgent(ctx)
	if err == nil {
		defer func() { _ = client.Close() }()
		_, err = shimv1.NewStopClient(client).AwaitHandoff(ctx, w.request)
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("stop a container without waiting for its pod's handoff")
	}
}
