package agent

import (
	"context"
	"strings"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/journal"
)

// probation is how long a pod runs with all its memory before the target says that it has arrived.
const probation = time.Second

// awaitProbation adds to what awaitLoaded has found how each container has failed by then.
// The kubelet may report that only after the migration has ended.
func (a *agent) awaitProbation(ctx context.Context, pod journal.Pod, lost *v1alpha1.Problem) *v1alpha1.Problem {
	select {
	case <-time.After(probation):
	case <-ctx.Done():
	}
	if object := a.cluster.Pod(pod.Namespace, pod.Name, pod.UID); object != nil && object.DeletionTimestamp != nil {
		return lost
	}
	var ends []string
	for _, c := range pod.Checkpoint().Containers {
		if !c.Ending() {
			continue
		}
		if code, reason, err := a.runtime.Exit(ctx, c.Bundle); err == nil && code != 0 {
			ends = append(ends, v1alpha1.ContainerEnd(c.Name, code, reason))
		}
	}
	if ends == nil {
		return lost
	}
	if lost != nil {
		ends = append(ends, lost.Message)
	}
	return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "right after the pod resumed on %s, %s", a.config.NodeName, strings.Join(ends, "; "))
}
