package drain

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// tick is how often a drain looks at its node's pods, which nothing watches.
	tick = time.Second
	// evictionTimeout cuts short the ten-second wait that the API server asks for while a budget is new.
	evictionTimeout = 3 * time.Second
)

// Reconciler carries out NodeDrains.
type Reconciler struct {
	// API reads from the API server, and Cache from memory.
	API    client.Client
	Cache  client.Reader
	Events events.EventRecorder
	// Stall is as in World.
	Stall time.Duration
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	drain, node := &v1alpha1.NodeDrain{}, &corev1.Node{}
	if err := r.API.Get(ctx, request.NamespacedName, drain); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if err := r.API.Get(ctx, client.ObjectKey{Name: drain.Spec.NodeName}, node); apierrors.IsNotFound(err) {
		node = nil
	} else if err != nil {
		return reconcile.Result{}, err
	}
	wait, err := r.step(ctx, drain, node)
	if apierrors.IsConflict(err) {
		return reconcile.Result{RequeueAfter: tick / 20}, nil
	} else if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: wait}, nil
}

func (r *Reconciler) step(ctx context.Context, drain *v1alpha1.NodeDrain, node *corev1.Node) (wait time.Duration, err error) {
	switch start := drain.Spec.StartTime; {
	case drain.DeletionTimestamp != nil:
		// The garbage collector then deletes its migrations, which cancels them.
		return 0, r.release(ctx, drain, node, true)
	case drain.Cancelled() && !drain.Status.Phase.Final():
		return tick, r.cancel(ctx, drain, node)
	case drain.Status.Phase.Final():
		if drain.Cancelled() {
			if err := r.release(ctx, drain, node, true); err != nil {
				return 0, err
			}
		}
		if wait = time.Until(drain.Status.CompletionTime.Add(time.Duration(ptr.Deref(drain.Spec.TTLSecondsAfterFinished, 0)) * time.Second)); wait > 0 {
			return wait, nil
		}
		if err := r.release(ctx, drain, node, false); err != nil {
			return 0, err
		}
		return 0, client.IgnoreNotFound(r.API.Delete(ctx, drain, client.Preconditions{UID: &drain.UID}))
	case start != nil && time.Until(start.Time) > 0 && !drain.Spec.DryRun && node != nil:
		return time.Until(start.Time), r.store(ctx, drain, v1alpha1.NodeDrainStatus{Phase: v1alpha1.PhasePending, Message: "Waiting until " + start.UTC().Format(time.RFC3339) + "."})
	}

	if drain.Spec.After != "" && drain.Status.Phase != v1alpha1.PhaseDraining {
		if waits, err := r.awaitEarlier(ctx, drain); waits || err != nil {
			return tick, err
		}
	}
	world, err := r.observe(ctx, drain, node)
	if err != nil {
		return 0, err
	}
	decision := Decide(world)
	if drain.Status.Phase != v1alpha1.PhaseDraining && decision.Status.Phase == v1alpha1.PhaseDraining && !drain.Spec.DryRun {
		if err := r.setFinalizer(ctx, drain, controllerutil.AddFinalizer); err != nil {
			return 0, err
		}
		if err := cordon(ctx, r.API, node, drain); err != nil {
			return 0, err
		}
	}
	failures := r.act(ctx, &decision)
	if err := announce(ctx, r.API, node, drain, &decision.Status); err != nil {
		return 0, err
	}
	return tick, errors.Join(failures, r.store(ctx, drain, decision.Status))
}

func (r *Reconciler) observe(ctx context.Context, drain *v1alpha1.NodeDrain, node *corev1.Node) (World, error) {
	var pods corev1.PodList
	var migrations v1alpha1.PodMigrationList
	err := errors.Join(r.API.List(ctx, &pods, client.MatchingFields{"spec.nodeName": drain.Spec.NodeName}), r.Cache.List(ctx, &migrations, client.UnsafeDisableDeepCopy))
	pods.Items = slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return v1alpha1.OnlyHoldsToken(&pod) })
	var policies v1alpha1.MigrationPolicyList
	err = errors.Join(err, r.API.List(ctx, &policies))
	for i := range pods.Items {
		pods.Items[i] = *v1alpha1.PolicyFor(&pods.Items[i], policies.Items).Govern(&pods.Items[i])
	}
	world := World{Now: time.Now(), Drain: drain, Stall: r.Stall, Node: node, Pods: pods.Items, Migrations: migrations.Items}
	if err == nil && drain.Spec.ResourceName != "" {
		world.Claimants, err = claimants(ctx, r.API, drain, pods.Items)
	}
	if err == nil && node != nil && Decide(world).Status.Remaining == 0 {
		world.Attached, err = strayVolumes(ctx, r.API, node, pods.Items)
	}
	return world, err
}

func (r *Reconciler) act(ctx context.Context, decision *Decision) (failures error) {
	for _, migration := range decision.Moves {
		if err := client.IgnoreAlreadyExists(r.API.Create(ctx, migration)); apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
			e := &decision.Status.Pods[slices.IndexFunc(decision.Status.Pods, func(e entry) bool { return e.Migration == migration.Name })]
			set(e, v1alpha1.OutcomeWaiting, "", "Its PodMigration was refused: "+err.Error())
		} else {
			failures = errors.Join(failures, err)
		}
	}
	for _, asked := range decision.Evictions {
		pod := asked.Pod
		ctx, cancel := context.WithTimeout(ctx, evictionTimeout)
		decision.Evicted(pod, r.API.SubResource("eviction").Create(ctx, pod, &policyv1.Eviction{
			ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
			DeleteOptions: &metav1.DeleteOptions{GracePeriodSeconds: asked.GraceSeconds, Preconditions: &metav1.Preconditions{UID: &pod.UID}},
		}))
		cancel()
	}
	return failures
}

// store writes the status, and emits an event for a new phase and for each pod that is lost.
func (r *Reconciler) store(ctx context.Context, drain *v1alpha1.NodeDrain, status v1alpha1.NodeDrainStatus) error {
	status.Conditions = slices.Clone(drain.Status.Conditions)
	if status.SetConditions(drain.Generation); equality.Semantic.DeepEqual(drain.Status, status) {
		return nil
	}
	before := drain.Status
	drain.Status = status
	if err := r.API.Status().Update(ctx, drain); err != nil || drain.Spec.DryRun {
		return err
	}
	for i, e := range status.Pods {
		if e.Outcome == v1alpha1.OutcomeLost && (i >= len(before.Pods) || before.Pods[i].Outcome != e.Outcome) {
			pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: e.Namespace, Name: e.Name, UID: e.UID}}
			r.Events.Eventf(pod, drain, corev1.EventTypeWarning, "PodLost", "Evict", "NodeDrain %s evicted the pod, and no controller will recreate it", drain.Name)
		}
	}
	if status.Phase != before.Phase {
		kind := corev1.EventTypeNormal
		if status.Phase == v1alpha1.PhaseFailed {
			kind = corev1.EventTypeWarning
		}
		r.Events.Eventf(drain, nil, kind, cmp.Or(string(status.Reason), string(status.Phase)), string(status.Phase), "%s", strings.TrimSpace(status.Message+" "+drain.Spec.Reason))
	}
	return nil
}

func (r *Reconciler) release(ctx context.Context, drain *v1alpha1.NodeDrain, node *corev1.Node, uncordon bool) error {
	if err := letGo(ctx, r.API, node, drain, uncordon); err != nil {
		return err
	}
	return client.IgnoreNotFound(r.setFinalizer(ctx, drain, controllerutil.RemoveFinalizer))
}

func (r *Reconciler) setFinalizer(ctx context.Context, drain *v1alpha1.NodeDrain, change func(client.Object, string) bool) error {
	before := drain.DeepCopy()
	if !change(drain, v1alpha1.DrainFinalizer) {
		return nil
	}
	return r.API.Patch(ctx, drain, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
}
