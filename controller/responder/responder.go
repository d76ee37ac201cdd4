// Package responder answers EvictionRequests. Kubernetes turns those of a pod into one Eviction,
// on which the pod's responders take turns. The last of them evicts the pod in the ordinary way.
package responder

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	lifecycle "k8s.io/api/lifecycle/v1alpha1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	"drover.dev/drover/controller/admission"
	"drover.dev/drover/controller/eviction"
)

const (
	// heartbeat lies between the 20 seconds that the API asks for and the 20 minutes after which it passes a responder over.
	heartbeat = time.Minute
	// maxMessage is the API's limit, in characters.
	maxMessage = 4000
)

// Reconciler gives an Eviction the verdicts that the webhook gives an evicter which keeps trying.
type Reconciler struct{ *admission.Evictions }

// Register needs a cluster that serves Evictions.
func (r *Reconciler) Register(ctx context.Context, mgr manager.Manager, options controller.Options) error {
	newPhase := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return e.ObjectOld.(*v1alpha1.PodMigration).Status.Phase != e.ObjectNew.(*v1alpha1.PodMigration).Status.Phase
	}}
	// A migration's event may come before the Evictions are watched.
	if _, err := mgr.GetCache().GetInformer(ctx, &lifecycle.Eviction{}); err != nil {
		return err
	}
	return builder.ControllerManagedBy(mgr).For(&lifecycle.Eviction{}).WithOptions(options).
		Watches(&v1alpha1.PodMigration{}, handler.EnqueueRequestsFromMapFunc(r.concerned), builder.WithPredicates(newPhase)).Complete(r)
}

// concerned returns the Evictions of a migration's pod, and the one that it was made for even if that is gone.
func (r *Reconciler) concerned(ctx context.Context, object client.Object) (requests []reconcile.Request) {
	m := object.(*v1alpha1.PodMigration)
	add := func(name string) {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Namespace: m.Namespace, Name: name}})
	}
	if name := m.Annotations[v1alpha1.AnnotationRespondsTo]; name != "" {
		add(name)
	}
	var all lifecycle.EvictionList
	if err := r.Cache.List(ctx, &all, client.InNamespace(m.Namespace), client.UnsafeDisableDeepCopy); err != nil {
		log.FromContext(ctx).Error(err, "Cannot find the Evictions that wait for a migration")
	}
	for i := range all.Items {
		if pod := all.Items[i].Spec.Target.Pod; pod != nil && pod.Name == m.Spec.PodName {
			add(all.Items[i].Name)
		}
	}
	return requests
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	asked := &lifecycle.Eviction{}
	err := r.Cache.Get(ctx, request.NamespacedName, asked)
	in := func(state lifecycle.ResponderStateType) bool {
		return slices.ContainsFunc(asked.Status.TargetResponders, func(t lifecycle.TargetResponder) bool {
			return t.Name == v1alpha1.EvictionResponder && t.State == state
		})
	}
	if apierrors.IsNotFound(err) || in(lifecycle.ResponderStateCanceled) {
		return reconcile.Result{}, r.cancel(ctx, request)
	}
	i := slices.IndexFunc(asked.Status.Responders, func(s lifecycle.ResponderStatus) bool { return s.Name == v1alpha1.EvictionResponder })
	if err != nil || !in(lifecycle.ResponderStateActive) || asked.Spec.Target.Pod == nil || i < 0 || asked.Status.Responders[i].CompletionTime != nil {
		return reconcile.Result{}, err
	}
	verdict, err := r.judge(ctx, asked)
	if err != nil {
		return reconcile.Result{}, err
	}
	if report(&asked.Status.Responders[i], verdict, metav1.Now()) {
		if err := r.API.Status().Update(ctx, asked); client.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			return reconcile.Result{}, err
		}
	}
	return reconcile.Result{RequeueAfter: heartbeat}, nil
}

func (r *Reconciler) judge(ctx context.Context, asked *lifecycle.Eviction) (eviction.Verdict, error) {
	target := asked.Spec.Target.Pod
	c, err := r.Observe(ctx, asked.Namespace, target.Name)
	if err != nil || c.Pod == nil || c.Pod.UID != target.UID {
		return eviction.Verdict{Answer: eviction.Gone, Message: "The pod has left its node."}, err
	}
	verdict := eviction.Judge(c)
	if m := verdict.Create; m != nil {
		m.Annotations[v1alpha1.AnnotationRespondsTo] = asked.Name
	}
	if err = r.Write(ctx, verdict); admission.Lasting(err) {
		return eviction.Verdict{Message: "Drover cannot move the pod: " + err.Error()}, nil
	}
	return verdict, err
}

// report enters a verdict, unless it would only be a heartbeat that is not due.
func report(status *lifecycle.ResponderStatus, verdict eviction.Verdict, now metav1.Time) (changed bool) {
	// The API server refuses a time before these, which another clock may have set.
	for _, earlier := range []*metav1.Time{status.StartTime, status.HeartbeatTime} {
		if earlier != nil && now.Before(earlier) {
			now = *earlier
		}
	}
	if verdict.Answer != eviction.Retry {
		status.CompletionTime = &now
	} else if last := status.HeartbeatTime; last != nil && now.Sub(last.Time) < heartbeat/2 {
		return false
	}
	message := []rune(cmp.Or(verdict.Message, "Drover has nothing to move."))
	status.HeartbeatTime, status.Message = &now, new(string(message[:min(len(message), maxMessage)]))
	return true
}

// cancel ends the moves that were made for an Eviction which nobody wants any more.
// A requester also clears up once the old pod has gone, and that move must finish.
func (r *Reconciler) cancel(ctx context.Context, request reconcile.Request) error {
	var all v1alpha1.PodMigrationList
	if err := r.Cache.List(ctx, &all, client.InNamespace(request.Namespace), client.UnsafeDisableDeepCopy); err != nil {
		return err
	}
	for i := range all.Items {
		m := &all.Items[i]
		if m.Annotations[v1alpha1.AnnotationRespondsTo] != request.Name || !m.Moving() || m.Cancelled() {
			continue
		}
		var pod corev1.Pod
		err := r.API.Get(ctx, client.ObjectKey{Namespace: m.Namespace, Name: m.Spec.PodName}, &pod)
		if err == nil && string(pod.UID) == m.Annotations[v1alpha1.AnnotationEvictedUID] && pod.DeletionTimestamp == nil {
			err = r.API.Delete(ctx, m.DeepCopy(), client.Preconditions{UID: &m.UID})
		}
		if client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}
