package attempt

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// CallTimeout bounds one try at telling someone something while a pod may be frozen.
	CallTimeout = 5 * time.Second
	// StepPatience bounds a step of the pause whose work does not grow with the pod.
	StepPatience = time.Minute
	// slowestCRIURate is in bytes a second.
	slowestCRIURate = 50 << 20
)

// CRIUPatience bounds a step whose work does, such as a dump or a restore.
func CRIUPatience(measured v1alpha1.SourceReport) time.Duration {
	return StepPatience + time.Duration(measured.MemoryBytes/slowestCRIURate)*time.Second
}

// Retry is for a step that an agent may not give up on. It calls it until it succeeds or ctx ends, and logs each failure.
func Retry(ctx context.Context, what string, step func() error) error {
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Steps: 6}
	return backoff.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) {
		err := step()
		if err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Failed to "+what+"; trying again")
		}
		return err == nil, nil
	})
}

// Every calls step in the background, now and after each interval, until ctx ends or stop returns.
func Every(ctx context.Context, interval time.Duration, step func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { wait.UntilWithContext(ctx, step, interval) })
	return func() { cancel(); running.Wait() }
}

// headStart covers a resumed pod's first page faults, and the relay of the packets that were held for it.
const headStart = 50 * time.Millisecond

// YieldToResumedPod comes before the report that a pod has moved. That report sets the API server,
// the controller and both kubelets to work, on cores that the pod needs before its clients get an answer.
func YieldToResumedPod(ctx context.Context) {
	select {
	case <-time.After(headStart):
	case <-ctx.Done():
	}
}
