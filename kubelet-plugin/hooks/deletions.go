package hooks

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/cluster"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

const stopPollInterval = 200 * time.Millisecond

// pickupPatience is how long a pod's SIGTERM waits for a controller that may be down.
const pickupPatience = 3 * time.Second

// handsOffOnDeletion reports whether the pod is being deleted, has a hook, and may get a
// successor while it still runs. One that a migration retires has had its call.
func handsOffOnDeletion(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	return pod.DeletionTimestamp != nil && pod.Status.Phase == corev1.PodRunning && metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff) &&
		owner != nil && owner.Kind != "PodMigration" && owner.Kind != "StatefulSet" && owner.Kind != "DaemonSet" && owner.Kind != "Node"
}

// mayStop reports whether the deleted pod of a handoff has nothing more to wait for.
func mayStop(m *v1alpha1.PodMigration) bool {
	return m.Status.Phase.Final() || m.Status.CurrentSource().State != "" || m.Status.Phase == "" && time.Since(m.CreationTimestamp.Time) > pickupPatience
}

// Deletions has a pod with a hook handed off when it is simply deleted. The controller watches no pod that is not
// moving, so only its node can tell.
type Deletions struct{ Cluster *cluster.Cluster }

// Follow asks for those handoffs until ctx ends.
func (d Deletions) Follow(ctx context.Context) error {
	var asked sync.Map
	return d.Cluster.FollowPods(ctx, func(pod *corev1.Pod) {
		if !handsOffOnDeletion(pod) {
			return
		}
		if _, again := asked.LoadOrStore(pod.UID, struct{}{}); !again {
			go d.askForHandoff(ctx, pod)
		}
	}, func(uid types.UID) { asked.Delete(uid) })
}

func handoffAfterDeletion(pod *corev1.Pod) *v1alpha1.PodMigration {
	return &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: v1alpha1.MigrationName("deleted", pod.Name, string(pod.UID))},
		Spec:       v1alpha1.PodMigrationSpec{PodName: pod.Name, AfterDeletion: true, Deadline: pod.DeletionTimestamp, Terms: v1alpha1.Terms{Strategy: v1alpha1.StrategyHandoff}},
	}
}

// askForHandoff reports whether the PodMigration exists now.
func (d Deletions) askForHandoff(ctx context.Context, pod *corev1.Pod) bool {
	err := d.Cluster.API().Create(ctx, handoffAfterDeletion(pod))
	if client.IgnoreAlreadyExists(err) != nil && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		log.FromContext(ctx).Error(err, "Failed to ask for the handoff of a deleted pod", "pod", client.ObjectKeyFromObject(pod))
	}
	return client.IgnoreAlreadyExists(err) == nil
}

// AwaitHandoff implements shimv1.StopService.
func (d Deletions) AwaitHandoff(ctx context.Context, request *shimv1.AwaitHandoffRequest) (*emptypb.Empty, error) {
	pod := &corev1.Pod{}
	// The kubelet may have heard of the deletion before this agent's cache.
	if err := d.Cluster.API().Get(ctx, client.ObjectKey{Namespace: request.GetNamespace(), Name: request.GetName()}, pod); err != nil {
		return nil, err
	}
	if pod.UID != types.UID(request.GetUid()) || !handsOffOnDeletion(pod) || !d.askForHandoff(ctx, pod) {
		return &emptypb.Empty{}, nil
	}
	ctx, cancel := context.WithDeadline(ctx, pod.DeletionTimestamp.Time)
	defer cancel()
	m := handoffAfterDeletion(pod)
	return &emptypb.Empty{}, wait.PollUntilContextCancel(ctx, stopPollInterval, false, func(ctx context.Context) (bool, error) {
		err := d.Cluster.API().Get(ctx, client.ObjectKeyFromObject(m), m)
		return mayStop(m), err
	})
}
