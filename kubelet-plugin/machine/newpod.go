package machine

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/proc/priority"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/node"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// newPod implements target.Containers.
type newPod struct {
	node string
	*node.Runtime
	priority *priority.Board
}

// cgroupPollInterval is how soon a limit is lifted that runc sets inside the pause.
const cgroupPollInterval = 10 * time.Millisecond

func (p newPod) Suit(object *corev1.Pod, pod journal.Pod, source v1alpha1.SourceReport) error {
	if err := cmp.Or(checkCPUs(object, pod), node.CheckHookMounts(source.HookMounts, p.node)); err != nil || !source.SELinuxLabels {
		return err
	}
	// A pod must not run with labels that this node's runtime did not give it.
	labelled, err := hasSELinuxLabels(pod)
	if err == nil && !labelled {
		return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "the pod has SELinux labels, and containerd on %s gives none (enable_selinux)", p.node)
	}
	return err
}

// checkCPUs finds a container to which the kubelet has given only CPUs that no affinity can make fit.
func checkCPUs(object *corev1.Pod, pod journal.Pod) error {
	origin, problem := replacement.OriginOf(object, &v1alpha1.MigrationNode{})
	if problem != nil {
		return problem
	}
	for _, c := range pod.Containers {
		spec, err := c.Bundle.Spec()
		if err != nil {
			return err
		}
		if spec.Linux.Resources == nil || spec.Linux.Resources.CPU == nil {
			continue
		}
		given, err := cpuset.Parse(spec.Linux.Resources.CPU.Cpus)
		if err != nil {
			return err
		}
		if !origin.KnowsAnyOf(given) {
			return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "container %s is given the CPUs %s on %s, and its programs know only the %d of %s",
				c.Name, given, object.Spec.NodeName, origin.PossibleCPUs, origin.Node)
		}
	}
	return nil
}

func (p newPod) Yield(ctx context.Context, pod journal.Pod) { haste{p.priority, pod}.yield(ctx) }

func (p newPod) Launch(ctx context.Context, pod journal.Pod, stdio map[string][]byte) error {
	request := &shimv1.LaunchRequest{Stdio: map[string][]byte{}}
	for _, c := range pod.Containers {
		request.Stdio[c.Bundle.ID()] = stdio[c.Name]
	}
	// All that this node does from here on is in the pause, or just before it.
	defer haste{p.priority, pod}.begin(ctx)
	return callShim(ctx, pod, shimv1.PodService.Launch, request)
}

func (p newPod) Restore(ctx context.Context, pod journal.Pod) error {
	request := &shimv1.RestoreRequest{}
	for _, c := range pod.Containers {
		request.ContainerIds = append(request.ContainerIds, c.Bundle.ID())
	}
	defer attempt.Every(ctx, cgroupPollInterval, haste{p.priority, pod}.begin(ctx))()
	return callShim(ctx, pod, shimv1.PodService.Restore, request)
}

// Frozen also needs the shim, without which the copy cannot resume.
func (newPod) Frozen(pod journal.Pod) bool {
	if shim, err := pod.Sandbox.DialShim(context.Background()); err == nil {
		_ = shim.Close()
	} else if shimGone(err) {
		return false
	}
	for _, c := range pod.Checkpoint().Containers {
		cgroup, err := c.Cgroup()
		if err != nil {
			return false
		}
		if frozen, _ := cgroup.Frozen(); !frozen {
			return false
		}
	}
	return true
}

func (p newPod) Resume(ctx context.Context, pod journal.Pod) error {
	haste{p.priority, pod}.end(ctx)
	return tellShim(ctx, pod, shimv1.PodService.Resume)
}

func (p newPod) Discard(ctx context.Context, pod journal.Pod) error {
	defer haste{p.priority, pod}.end(ctx)
	return tellShim(ctx, pod, shimv1.PodService.Discard)
}

func (newPod) AwaitLoaded(ctx context.Context, pod journal.Pod) (*v1alpha1.Problem, error) {
	return awaitLoaded(ctx, pod)
}

func (p newPod) Failures(ctx context.Context, pod journal.Pod) (ends []string) {
	for _, c := range pod.Checkpoint().Containers {
		if !c.Ending() {
			continue
		}
		if code, reason, err := p.Exit(ctx, c.Bundle); err == nil && code != 0 {
			ends = append(ends, v1alpha1.ContainerEnd(c.Name, code, reason))
		}
	}
	return ends
}
