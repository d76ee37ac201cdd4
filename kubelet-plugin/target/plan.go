package target

import (
	"context"
	"errors"

	"google.golang.org/protobuf/types/known/emptypb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

var planStart = &shimv1.PlanResponse{Plan: &shimv1.PlanResponse_Start{Start: &emptypb.Empty{}}}

// Plan answers the shim of a pod that awaits a restore. After an error the shim asks again.
//
// It reads past the caches: to tell a replacement to start would be a silent cold
// start beside a running source.
func (t *Target) Plan(ctx context.Context, api client.Reader, request *shimv1.PlanRequest) (*shimv1.PlanResponse, error) {
	pod := &corev1.Pod{}
	if err := api.Get(ctx, client.ObjectKey{Namespace: request.GetNamespace(), Name: request.GetName()}, pod); err != nil {
		return nil, err
	}
	if pod.UID != types.UID(request.GetUid()) {
		return nil, errors.New("the pod has been deleted")
	}
	park := &shimv1.Park{Commands: ExecCommands(pod)}
	for _, c := range pod.Spec.InitContainers {
		if ptr.Deref(c.RestartPolicy, "") != corev1.ContainerRestartPolicyAlways {
			park.FinishedContainers = append(park.FinishedContainers, c.Name)
		}
	}
	planPark := &shimv1.PlanResponse{Plan: &shimv1.PlanResponse_Park{Park: park}}

	if r, found := t.find(func(r *receiver) bool { return r.pod == pod.UID }); found {
		r.parking.ask()
		select {
		case <-r.parking.shielded:
		case <-r.undecided.Done():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if r.snapshot().Target == commit.TargetResumed {
			return planStart, nil // The pod has since lost its sandbox, as any pod may.
		}
		park.StagingDir = r.Staging.Dir()
		return planPark, nil
	}

	owner := metav1.GetControllerOf(pod)
	if owner == nil || owner.Kind != "PodMigration" {
		return planUnowned(ctx, api, pod, request.GetMigration())
	}
	if pod.DeletionTimestamp != nil {
		// It will never be restored, and parking it lets the kubelet get on.
		return planPark, nil
	}
	return nil, errors.New("the PodMigration has not named this node yet")
}

// planUnowned starts a pod that merely carries the annotation, as a copy of a
// moved pod's manifest might.
func planUnowned(ctx context.Context, api client.Reader, pod *corev1.Pod, migration string) (*shimv1.PlanResponse, error) {
	if len(validation.IsDNS1123Subdomain(migration)) > 0 {
		return planStart, nil
	}
	m := &v1alpha1.PodMigration{}
	if err := api.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: migration}, m); client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if m.Status.TargetPodUID == pod.UID && m.Status.Phase != v1alpha1.PhaseSucceeded {
		return nil, errors.New("the pod is the replacement of a PodMigration that has not succeeded")
	}
	return planStart, nil
}

// ExecCommands lists a pod's exec probes and hooks.
func ExecCommands(pod *corev1.Pod) []*shimv1.Command {
	var commands []*shimv1.Command
	for _, c := range replacement.LongRunning(&pod.Spec) {
		var actions []*corev1.ExecAction
		for _, probe := range []*corev1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
			if probe != nil {
				actions = append(actions, probe.Exec)
			}
		}
		if c.Lifecycle != nil {
			for _, hook := range []*corev1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
				if hook != nil {
					actions = append(actions, hook.Exec)
				}
			}
		}
		for _, action := range actions {
			if action != nil {
				commands = append(commands, &shimv1.Command{Container: c.Name, Args: action.Command})
			}
		}
	}
	return commands
}
