package leadership

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// Reconciler serves requests that name a namespace and a value of the group's label.
type Reconciler struct {
	// API reads from the API server. A stale member could be promoted twice.
	API     client.Client
	Cluster func(context.Context) (preflight.Cluster, error)
	Events  events.EventRecorder
}

// Register has the manager run it. The manager's cache must hold only the pods that have the group's label.
func (r *Reconciler) Register(mgr manager.Manager, options controller.Options) error {
	wake := func(groupOf func(client.Object) string) handler.EventHandler {
		return handler.EnqueueRequestsFromMapFunc(func(_ context.Context, object client.Object) []reconcile.Request {
			if group := groupOf(object); group != "" {
				return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: object.GetNamespace(), Name: group}}}
			}
			return nil
		})
	}
	return builder.ControllerManagedBy(mgr).Named("leadergroup").WithOptions(options).
		WatchesMetadata(&corev1.Pod{}, wake(func(pod client.Object) string { return pod.GetLabels()[v1alpha1.LabelLeaderGroup] })).
		Watches(&v1alpha1.LeaderGroup{}, wake(func(group client.Object) string { return group.(*v1alpha1.LeaderGroup).Status.Group })).
		Watches(&migration{}, wake(func(m client.Object) string { return m.(*migration).Status.Ledger.LeaderGroup })).
		Watches(&corev1.Node{}, everyGroup(mgr.GetCache()), builder.WithPredicates(readinessChanges)).
		Complete(r)
}

// readinessChanges is needed since Kubernetes writes no pod when its kubelet says that the node is not ready.
var readinessChanges = predicate.Funcs{
	CreateFunc: func(event.CreateEvent) bool { return false },
	UpdateFunc: func(e event.UpdateEvent) bool {
		return preflight.NodeReady(e.ObjectOld.(*corev1.Node)) != preflight.NodeReady(e.ObjectNew.(*corev1.Node))
	},
}

func everyGroup(cache client.Reader) handler.EventHandler {
	return handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, _ client.Object) (requests []reconcile.Request) {
		var groups v1alpha1.LeaderGroupList
		if err := cache.List(ctx, &groups, client.UnsafeDisableDeepCopy); err != nil {
			log.FromContext(ctx).Error(err, "The leader groups are not told of a node's readiness")
		}
		for _, group := range groups.Items {
			requests = append(requests, reconcile.Request{NamespacedName: types.NamespacedName{Namespace: group.Namespace, Name: group.Status.Group}})
		}
		return requests
	})
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	group := &v1alpha1.LeaderGroup{ObjectMeta: metav1.ObjectMeta{Namespace: request.Namespace, Name: v1alpha1.LeaderGroupName(request.Name)}}
	if err := r.API.Get(ctx, client.ObjectKeyFromObject(group), group); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	group.Status.Group = request.Name
	world, err := r.observe(ctx, group)
	if err != nil || group.UID == "" && len(world.Members) == 0 {
		return reconcile.Result{}, err
	}
	decision := Decide(world)
	if decision.Expired {
		return reconcile.Result{}, client.IgnoreNotFound(r.API.Delete(ctx, group, client.Preconditions{ResourceVersion: &group.ResourceVersion}))
	}
	// A leader that has left the group is in no list, and nothing would lead back to it later.
	if former := group.Status.Leader; former != nil && decision.Labelled != former.UID {
		if err := r.patch(ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: group.Namespace, Name: former.Name, UID: former.UID}}, "labels", v1alpha1.LabelLeader, ""); err != nil {
			return reconcile.Result{}, err
		}
	}
	if err = r.store(ctx, group, decision); err == nil {
		err = r.mark(ctx, world.Members, decision)
	}
	switch {
	case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return reconcile.Result{}, nil
	case err != nil || decision.Wake.IsZero():
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: max(time.Until(decision.Wake), time.Millisecond)}, nil
}

func (r *Reconciler) observe(ctx context.Context, group *v1alpha1.LeaderGroup) (world World, err error) {
	var pods corev1.PodList
	var unfinished, named v1alpha1.PodMigrationList
	here := client.InNamespace(group.Namespace)
	world.Cluster, err = r.Cluster(ctx)
	err = errors.Join(err,
		r.API.List(ctx, &pods, here, client.MatchingLabels{v1alpha1.LabelLeaderGroup: group.Status.Group}),
		r.API.List(ctx, &unfinished, here, client.HasLabels{v1alpha1.LabelUnfinished}))
	if leader := group.Status.Leader; leader != nil {
		err = errors.Join(err, r.API.List(ctx, &named, here, client.MatchingFields{v1alpha1.FieldPodName: leader.Name}))
	}
	world.Now, world.Status, world.Members, world.Migrations = time.Now(), group.Status, pods.Items, append(named.Items, unfinished.Items...)
	return world, err
}

func (r *Reconciler) store(ctx context.Context, group *v1alpha1.LeaderGroup, decision Decision) (err error) {
	before := group.Status
	if group.Status = decision.Status; group.UID == "" {
		err = r.API.Create(ctx, group)
	} else if !equality.Semantic.DeepEqual(before, group.Status) {
		err = r.API.Update(ctx, group)
	}
	if err != nil {
		return err
	}
	for _, event := range decision.Events {
		r.Events.Eventf(group, nil, event.Type, event.Reason, event.Reason, "%.900s", event.Message)
		if event.Pod != nil {
			r.Events.Eventf(event.Pod, group, event.Type, event.Reason, event.Reason, "%.900s", event.Message)
		}
	}
	return nil
}

// mark takes the label off all others before the leader gets it, and then sets the calls.
func (r *Reconciler) mark(ctx context.Context, members []corev1.Pod, decision Decision) (err error) {
	for i := range members {
		if pod := &members[i]; pod.UID != decision.Labelled && metav1.HasLabel(pod.ObjectMeta, v1alpha1.LabelLeader) {
			if err := r.patch(ctx, pod, "labels", v1alpha1.LabelLeader, ""); err != nil {
				return err
			}
		}
	}
	for i := range members {
		pod, call := &members[i], ""
		if pod.UID == decision.Labelled && pod.Labels[v1alpha1.LabelLeader] != "true" {
			err = errors.Join(err, r.patch(ctx, pod, "labels", v1alpha1.LabelLeader, "true"))
		}
		if wanted, has := decision.Calls[pod.UID]; has {
			call = wanted.Encode()
		}
		if pod.Annotations[v1alpha1.AnnotationRoleCall] != call {
			err = errors.Join(err, r.patch(ctx, pod, "annotations", v1alpha1.AnnotationRoleCall, call))
		}
	}
	return err
}

// patch sets a label or an annotation, or removes it if the value is empty. A pod that is gone is no error.
func (r *Reconciler) patch(ctx context.Context, pod *corev1.Pod, field, key, value string) error {
	entry := map[string]*string{key: &value}
	if value == "" {
		entry[key] = nil
	}
	patch, err := json.Marshal(map[string]map[string]any{"metadata": {"uid": pod.UID, field: entry}})
	if err != nil {
		return err
	}
	err = r.API.Patch(ctx, pod.DeepCopy(), client.RawPatch(types.MergePatchType, patch))
	if cause, invalid := apierrors.StatusCause(err, metav1.CauseTypeFieldValueInvalid); invalid && cause.Field == "metadata.uid" || apierrors.IsConflict(err) {
		return nil // Another pod has its name by now.
	}
	return client.IgnoreNotFound(err)
}
