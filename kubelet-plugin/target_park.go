package agent

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/controller/replica"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/network"
)

// awaitSource returns nil once the node can take the source's state, and has said so.
func (t *target) awaitSource(ctx context.Context, m *v1alpha1.PodMigration) error {
	source, err := t.peer(ctx, m.Status.SourceNode)
	if err != nil {
		return err
	}
	if err := t.update(func(record *journal.Record) { record.Peer = source }); err != nil {
		return err
	}
	t.targets.add(t, t.snapshot())
	if err := t.park(ctx, m, m.Status.CurrentSource().Images); err != nil {
		return err
	}
	if err := t.checkLabels(m.Status.CurrentSource()); err != nil {
		return err
	}
	if err := t.reserveSpace(ctx, m); err != nil {
		return err
	}
	open := t.openStaging
	if m.Status.Sequential {
		open = t.openSpool
	}
	if err := open(); err != nil {
		return err
	}
	t.reportParked(ctx)
	return nil
}

func (t *target) reportParked(ctx context.Context) {
	cluster.Publish(ctx, t.attempt, v1alpha1.TargetReport{Attempt: t.attempt.Number, State: v1alpha1.TargetParked})
}

// park returns nil once the kubelet has nothing more to do for the replacement.
// images holds the image ID that each container and image volume must have.
func (t *target) park(ctx context.Context, m *v1alpha1.PodMigration, images map[string]string) error {
	select {
	case <-t.asked:
	case <-ctx.Done():
		return ctx.Err()
	}
	if _, _, err := t.find(ctx, func(*corev1.Pod) bool { return true }); err != nil {
		return err
	}
	if err := t.shield(); err != nil {
		return err
	}

	// The kubelet reports a container running only after its postStart hook.
	object, pod, err := t.find(ctx, allRunning)
	if err != nil {
		return err
	}
	if missing := firstMissing(replica.Awaited(object), pod); missing != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "in the replacement, container %s is not running", missing)
	}
	own, err := t.runtime.Images(ctx, object, pod)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(images)) {
		if images[name] != own[name] {
			return v1alpha1.Problemf(v1alpha1.ReasonImageMismatch, "container %s has image %s on %s, and %s on %s",
				name, images[name], m.Status.SourceNode, own[name], m.Status.TargetNode)
		}
	}
	if err := checkCPUs(object, pod); err != nil {
		return err
	}
	return t.expectConnections(m)
}

// checkCPUs finds a container to which the kubelet has given only CPUs that no affinity can make fit.
func checkCPUs(replacement *corev1.Pod, pod journal.Pod) error {
	origin, problem := replica.OriginOf(replacement, &v1alpha1.MigrationNode{})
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
				c.Name, given, replacement.Spec.NodeName, origin.PossibleCPUs, origin.Node)
		}
	}
	return nil
}

// checkLabels keeps a pod from running with labels that this node's runtime did not give it.
func (t *target) checkLabels(source v1alpha1.SourceReport) error {
	labelled, err := hasSELinuxLabels(t.snapshot().Pod)
	if err == nil && source.SELinuxLabels && !labelled {
		return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "the pod has SELinux labels, and containerd on %s gives none (enable_selinux)", t.config.NodeName)
	}
	return err
}

// update changes the record durably, unless the attempt has been decided.
func (t *target) update(change func(*journal.Record)) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.record.Target.Final() {
		return errors.New("the attempt is decided")
	}
	change(&t.record)
	return t.journal.Put(t.record)
}

// find waits until the replacement meets the condition, and records how it runs.
func (t *target) find(ctx context.Context, condition func(*corev1.Pod) bool) (object *corev1.Pod, pod journal.Pod, err error) {
	pod = t.snapshot().Pod
	err = t.cluster.Await(ctx, func() bool {
		object = t.cluster.Pod(pod.Namespace, pod.Name, pod.UID)
		return object != nil && condition(object)
	})
	if err != nil {
		return nil, pod, err
	}
	found, err := t.runtime.Find(ctx, object)
	if err != nil {
		return nil, pod, err
	}
	if pod.Sandbox != "" && pod.Sandbox != found.Sandbox {
		return nil, pod, v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the kubelet has recreated the replacement's sandbox")
	}
	return object, found, t.update(func(record *journal.Record) { record.Pod = found })
}

func allRunning(pod *corev1.Pod) bool {
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	finished := replica.FinishedBefore(pod)
	return !slices.ContainsFunc(lastingContainers(pod), func(c corev1.Container) bool {
		return !slices.ContainsFunc(statuses, func(s corev1.ContainerStatus) bool {
			return s.Name == c.Name && (finished.Has(c.Name) && s.State.Terminated != nil || !finished.Has(c.Name) && s.State.Running != nil)
		})
	})
}

// shield locks the sandbox, and answers the kubelet in its place.
func (t *target) shield() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	pod := t.record.Pod.Network()
	var err error
	if t.lock, err = network.PrepareLock(pod); err != nil {
		return err
	}
	if err := errors.Join(t.lock.Engage(), t.responder.Divert(pod)); err != nil {
		return err
	}
	close(t.shielded)
	return nil
}

func (t *target) openStaging() error {
	pod := t.snapshot().Pod.Checkpoint()
	trees, err := pod.Trees()
	if err != nil {
		return err
	}
	t.receiving.Lock()
	defer t.receiving.Unlock()
	if t.staging, err = checkpoint.NewStaging(pod.Containers, trees, t.stagingDir(keyOf(t.attempt))); err != nil {
		return err
	}
	return t.staging.ChargeTo(pod.Sandbox)
}
