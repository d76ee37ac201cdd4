package target

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// parking has the kubelet build the replacement, with nothing running in it.
type parking struct {
	*decision
	// asked is closed when the shim has asked for its plan, and shielded when
	// the pod's containers may be reported started.
	asked, shielded chan struct{}
	ask             func()
}

func newParking(d *decision) *parking {
	p := &parking{decision: d, asked: make(chan struct{}), shielded: make(chan struct{})}
	p.ask = sync.OnceFunc(func() { close(p.asked) })
	return p
}

// shield lets the shim go on, which the kubelet does not wait long for.
func (p *parking) shield(ctx context.Context) error {
	select {
	case <-p.asked:
	case <-ctx.Done():
		return ctx.Err()
	}
	_, pod, err := p.find(ctx, func(*corev1.Pod) bool { return true })
	if err != nil {
		return err
	}
	if err := p.Network.Shield(pod); err != nil {
		return err
	}
	close(p.shielded)
	return nil
}

// park follows shield. It returns nil once the kubelet has nothing more to do for the replacement, and that suits the source.
func (p *parking) park(ctx context.Context, m *v1alpha1.PodMigration, source v1alpha1.SourceReport) error {
	// The kubelet reports a container running only after its postStart hook.
	object, pod, err := p.find(ctx, allRunning)
	if err != nil {
		return err
	}
	if missing := pod.FirstMissing(replacement.Awaited(object)...); missing != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "in the replacement, container %s is not running", missing)
	}
	own, err := p.Containers.Images(ctx, object, pod)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(source.Images)) {
		if source.Images[name] != own[name] {
			if strings.HasPrefix(source.Images[name], v1alpha1.HostContent) {
				return v1alpha1.Problemf(v1alpha1.ReasonHostPath, "the host path of container %s has other files on %s than on %s", name, m.Status.TargetNode, m.Status.SourceNode)
			}
			return v1alpha1.Problemf(v1alpha1.ReasonImageMismatch, "container %s has image %s on %s, and %s on %s",
				name, source.Images[name], m.Status.SourceNode, own[name], m.Status.TargetNode)
		}
	}
	if err := p.Containers.Suit(object, pod, source); err != nil {
		return err
	}
	p.Containers.Yield(ctx, pod)
	return p.Network.Expect(m, p.snapshot())
}

// find waits until the replacement meets the condition, and records how it runs.
func (p *parking) find(ctx context.Context, condition func(*corev1.Pod) bool) (object *corev1.Pod, pod journal.Pod, err error) {
	pod = p.snapshot().Pod
	err = p.Cluster.Await(ctx, func() bool {
		object = p.Cached(pod)
		return object != nil && condition(object)
	})
	if err != nil {
		return nil, pod, err
	}
	found, err := p.Containers.Find(ctx, object)
	if err != nil {
		return nil, pod, err
	}
	if pod.Sandbox != "" && pod.Sandbox != found.Sandbox {
		return nil, pod, v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the kubelet has recreated the replacement's sandbox")
	}
	return object, found, p.update(func(record *journal.Record) { record.Pod = found })
}

func allRunning(pod *corev1.Pod) bool {
	statuses, finished := replacement.Statuses(pod), replacement.FinishedBefore(pod)
	return !slices.ContainsFunc(replacement.LongRunning(&pod.Spec), func(c corev1.Container) bool {
		return !slices.ContainsFunc(statuses, func(s corev1.ContainerStatus) bool {
			return s.Name == c.Name && (finished.Has(c.Name) && s.State.Terminated != nil || !finished.Has(c.Name) && s.State.Running != nil)
		})
	})
}
