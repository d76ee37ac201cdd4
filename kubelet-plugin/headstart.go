package agent

import (
	"context"
	"time"
)

// headStart covers a resumed pod's first page faults, and the relay of the packets that were held for it.
const headStart = 50 * time.Millisecond

// yieldToResumedPod comes before the report that a pod has moved. That report sets the API server,
// the controller and both kubelets to work, on cores that the pod needs before its clients get an answer.
func yieldToResumedPod(ctx context.Context) {
	select {
	case <-time.After(headStart):
	case <-ctx.Done():
	}
}
