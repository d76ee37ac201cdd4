package drain

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
)

// AnnotationCordoned is on a node only while its cordon is Drover's. It lists the UIDs of the
// NodeDrains that hold the node, so that each change of the two is one write.

func holders(node *corev1.Node) []string {
	return strings.Fields(node.Annotations[v1alpha1.AnnotationCordoned])
}

func setHolders(ctx context.Context, api client.Client, node *corev1.Node, uids []string, unschedulable bool) error {
	before := node.DeepCopy()
	node.Spec.Unschedulable = unschedulable
	if metav1.SetMetaDataAnnotation(&node.ObjectMeta, v1alpha1.AnnotationCordoned, strings.Join(uids, " ")); len(uids) == 0 {
		delete(node.Annotations, v1alpha1.AnnotationCordoned)
	}
	return api.Patch(ctx, node, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
}

// cordon leaves alone a cordon that someone else made.
func cordon(ctx context.Context, api client.Client, node *corev1.Node, drain *v1alpha1.NodeDrain) error {
	uids := holders(node)
	if !node.Spec.Unschedulable {
		uids = nil
	} else if len(uids) == 0 || slices.Contains(uids, string(drain.UID)) {
		return nil
	}
	return setHolders(ctx, api, node, append(uids, string(drain.UID)), true)
}

// letGo ends a drain's hold on its node, and if asked the cordon with the last hold.
func letGo(ctx context.Context, api client.Client, node *corev1.Node, drain *v1alpha1.NodeDrain, uncordon bool) error {
	if node == nil || !slices.Contains(holders(node), string(drain.UID)) {
		return nil
	}
	others := slices.DeleteFunc(holders(node), func(uid string) bool { return uid == string(drain.UID) })
	return setHolders(ctx, api, node, others, node.Spec.Unschedulable && (len(others) > 0 || !uncordon))
}

func isDrained(condition corev1.NodeCondition) bool {
	return condition.Type == v1alpha1.ConditionDrained
}

// announce gives the node the condition that follows from a status. A drain of only some pods has none.
func announce(ctx context.Context, api client.Client, node *corev1.Node, drain *v1alpha1.NodeDrain, status *v1alpha1.NodeDrainStatus) error {
	if spec := drain.Spec; node == nil || !node.Spec.Unschedulable || spec.DryRun || spec.PodSelector != nil || spec.ResourceName != "" {
		return nil
	}
	condition := corev1.NodeCondition{
		Type: v1alpha1.ConditionDrained, Status: corev1.ConditionFalse, Reason: string(status.Phase), LastTransitionTime: metav1.Now(), LastHeartbeatTime: metav1.Now(),
		Message: strings.TrimSpace("NodeDrain " + drain.Name + ". " + drain.Spec.Reason),
	}
	if status.Phase == v1alpha1.PhaseSucceeded {
		condition.Status = corev1.ConditionTrue
	}
	if slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return isDrained(c) && c.Reason == condition.Reason }) {
		return nil
	}
	changed := node.DeepCopy()
	changed.Status.Conditions = append(slices.DeleteFunc(changed.Status.Conditions, isDrained), condition)
	return api.Status().Patch(ctx, changed, client.StrategicMergeFrom(node))
}

// NodeTidier takes a drain's marks off a node that is schedulable again, whoever made it so.
type NodeTidier struct{ API client.Client }

// Reconcile implements reconcile.ObjectReconciler.
func (t NodeTidier) Reconcile(ctx context.Context, node *corev1.Node) (reconcile.Result, error) {
	switch {
	case node.Spec.Unschedulable:
	case len(holders(node)) > 0:
		return reconcile.Result{}, client.IgnoreNotFound(setHolders(ctx, t.API, node, nil, false))
	case slices.ContainsFunc(node.Status.Conditions, isDrained):
		tidied := node.DeepCopy()
		tidied.Status.Conditions = slices.DeleteFunc(tidied.Status.Conditions, isDrained)
		return reconcile.Result{}, client.IgnoreNotFound(t.API.Status().Patch(ctx, tidied, client.StrategicMergeFrom(node, client.MergeFromWithOptimisticLock{})))
	}
	return reconcile.Result{}, nil
}

// strayVolumes names the CSI volumes that are attached to the node and that none of its pods has.
func strayVolumes(ctx context.Context, api client.Reader, node *corev1.Node, pods []corev1.Pod) ([]string, error) {
	const prefix = "kubernetes.io/csi/"
	attached := sets.New[string]()
	for _, volume := range node.Status.VolumesAttached {
		attached.Insert(string(volume.Name))
	}
	// A volume that Kubernetes translates to CSI has a name that only its plugin can work out.
	unnamed := 0
	for _, pod := range pods {
		for _, volume := range pod.Spec.Volumes {
			key := client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name + "-" + volume.Name}
			if volume.PersistentVolumeClaim != nil {
				key.Name = volume.PersistentVolumeClaim.ClaimName
			}
			if len(attached) == 0 || volume.PersistentVolumeClaim == nil && volume.Ephemeral == nil {
				continue
			}
			var claim corev1.PersistentVolumeClaim
			var persistent corev1.PersistentVolume
			err := api.Get(ctx, key, &claim)
			if err == nil && claim.Spec.VolumeName != "" {
				err = api.Get(ctx, client.ObjectKey{Name: claim.Spec.VolumeName}, &persistent)
			}
			if csi := persistent.Spec.CSI; csi != nil {
				attached.Delete(prefix + csi.Driver + "^" + csi.VolumeHandle)
			} else if client.IgnoreNotFound(err) != nil {
				return nil, err
			} else if persistent.Spec.Local == nil && persistent.Spec.HostPath == nil && persistent.Spec.NFS == nil {
				unnamed++
			}
		}
	}
	if len(attached) <= unnamed {
		return nil, nil
	}
	return sets.List(attached), nil
}
