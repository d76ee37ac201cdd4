// Package controller does to API objects what a migration needs. It observes,
// leaves each decision to package plan, stores the status, and then acts.
package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	lifecyclev1alpha1 "k8s.io/api/lifecycle/v1alpha1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/discovery"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimecontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/admission"
	"drover.dev/drover/controller/drain"
	"drover.dev/drover/controller/eviction"
	"drover.dev/drover/controller/identity"
	"drover.dev/drover/controller/leadership"
	"drover.dev/drover/controller/metrics"
	"drover.dev/drover/controller/migration"
	"drover.dev/drover/controller/responder"
	"drover.dev/drover/controller/snapshot"
	"drover.dev/drover/internal/paged"
)

const (
	name    = "drover-controller"
	workers = 8
)

// Options are the controller's settings.
type Options struct {
	// Namespace holds the lease that elects the leader, and the controller's keys.
	Namespace string
	// KeepFinished is how long a PodMigration stays after its end, or 0 for ever.
	KeepFinished time.Duration
	// HealthAddress and MetricsAddress are listened on, unless they are "0".
	HealthAddress, MetricsAddress string
	Limits                        migration.Limits
	// WebhookPort is listened on, unless it is 0.
	WebhookPort int
	Evictions   eviction.Settings
	// Store is the URL of the snapshot store, or empty.
	Store     string
	Retention snapshot.Retention
}

// Run runs the controller until ctx ends or the lease is lost. The process must
// then exit, as another may be leading.
func Run(ctx context.Context, config *rest.Config, options Options) error {
	scheme := runtime.NewScheme()
	if err := errors.Join(clientgoscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return err
	}
	members, err := labels.Parse(v1alpha1.LabelLeaderGroup)
	if err != nil {
		return err
	}
	mgr, err := manager.New(config, manager.Options{
		Scheme: scheme,
		Cache: cache.Options{
			ReaderFailOnMissingInformer: true,
			DefaultTransform:            cache.TransformStripManagedFields(),
			ByObject:                    map[client.Object]cache.ByObject{&corev1.Node{}: {Transform: slimNode}, &corev1.Pod{}: {Label: members}},
		},
		HealthProbeBindAddress:        options.HealthAddress,
		Metrics:                       metricsserver.Options{BindAddress: options.MetricsAddress},
		LeaderElection:                true,
		LeaderElectionID:              name,
		LeaderElectionNamespace:       options.Namespace,
		LeaderElectionReleaseOnCancel: true,
		LeaseDuration:                 new(10 * time.Second),
		RenewDeadline:                 new(8 * time.Second),
		RetryPeriod:                   new(time.Second),
	})
	if err != nil {
		return err
	}
	if err := setUp(ctx, mgr, options); err != nil {
		return fmt.Errorf("set up the controller: %w", err)
	}
	return mgr.Start(ctx)
}

func setUp(ctx context.Context, mgr manager.Manager, options Options) error {
	unpaged, err := client.NewWithWatch(mgr.GetConfig(), client.Options{Scheme: mgr.GetScheme(), Mapper: mgr.GetRESTMapper(), HTTPClient: mgr.GetHTTPClient()})
	if err != nil {
		return err
	}
	live := paged.Client(unpaged)
	quiet := rest.CopyConfig(mgr.GetConfig())
	// A search for dependents lists deprecated kinds too.
	quiet.WarningHandlerWithContext = rest.NoWarnings{}
	metadataClient, err := metadata.NewForConfigAndClient(quiet, mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	for _, cached := range []client.Object{
		&corev1.Node{}, &v1alpha1.MigrationNode{}, &v1alpha1.PodMigration{}, &v1alpha1.NodeDrain{}, &policyv1.PodDisruptionBudget{},
		&v1alpha1.KeptAddress{}, &v1alpha1.PodSnapshot{}, &v1alpha1.MigrationPolicy{}, &storagev1.CSINode{}, &storagev1.VolumeAttachment{},
	} {
		if _, err := mgr.GetCache().GetInformer(ctx, cached); err != nil {
			return err
		}
	}

	watches, events := migration.NewPodWatches(metadataClient), mgr.GetEventRecorder(name)
	dependents := identity.Dependents{API: live, Catalog: identity.NewCatalog(discoveryClient, metadataClient)}
	snapshots := &snapshot.Keeper{API: live, URL: options.Store, Namespace: options.Namespace}
	migrations := migration.NewReconciler(live, mgr.GetCache(), events, watches.Set, dependents, snapshots, options.Limits)
	migrations.LacksKarpenter = func(ctx context.Context) bool {
		_, err := discoveryClient.ServerResourcesForGroupVersionWithContext(ctx, "karpenter.sh/v1")
		return apierrors.IsNotFound(err)
	}
	evictions := &admission.Evictions{API: live, Cache: mgr.GetCache(), Cluster: migrations.Cluster, Settings: options.Evictions}
	responds, err := discovery.IsResourceEnabled(discoveryClient, lifecyclev1alpha1.SchemeGroupVersion.WithResource("evictions"))
	if err == nil && responds {
		err = (&responder.Reconciler{Evictions: evictions}).Register(ctx, mgr, prompt())
	}
	return errors.Join(err,
		builder.ControllerManagedBy(mgr).For(&v1alpha1.PodMigration{}).Owns(&v1alpha1.PodMigration{}).
			Watches(&v1alpha1.PodMigration{}, handler.EnqueueRequestsFromMapFunc(migration.Related)).WatchesRawSource(watches).WatchesRawSource(migrations.Usher()).
			WithOptions(prompt()).Complete(migrations),
		builder.ControllerManagedBy(mgr).For(&v1alpha1.NodeDrain{}).
			WithOptions(prompt()).Complete(&drain.Reconciler{API: live, Cache: mgr.GetCache(), Events: events, Stall: options.Evictions.Stall}),
		builder.ControllerManagedBy(mgr).Named("drainednode").For(&corev1.Node{}).Complete(reconcile.AsReconciler(mgr.GetClient(), drain.NodeTidier{API: live})),
		(&leadership.Reconciler{API: live, Cluster: migrations.Cluster, Events: events}).Register(mgr, prompt()),
		serveWebhooks(mgr, live, evictions, admission.Pods{Responds: responds}, options),
		builder.ControllerManagedBy(mgr).For(&corev1.Node{}).Watches(&v1alpha1.MigrationNode{}, &handler.EnqueueRequestForObject{}).
			Complete(reconcile.AsReconciler(mgr.GetClient(), nodeMarker{live, mgr.GetClient()})),
		builder.ControllerManagedBy(mgr).For(&v1alpha1.KeptAddress{}).Complete(reconcile.AsReconciler(mgr.GetClient(), identity.Addresses{API: live})),
		identity.Ranges{Cache: mgr.GetClient()}.Register(mgr),
		snapshot.Janitor{Keeper: snapshots, Retention: options.Retention}.Register(mgr),
		expire(mgr, options.KeepFinished),
		metrics.SetUp(mgr),
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("ping", healthz.Ping),
	)
}

// prompt is for reconcilers that someone waits for.
func prompt() runtimecontroller.Options {
	return runtimecontroller.Options{
		MaxConcurrentReconciles: workers,
		ReconciliationTimeout:   time.Minute,
		RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](50*time.Millisecond, 5*time.Second),
	}
}

// slimNode drops the bulk of a Node before it is cached.
func slimNode(object any) (any, error) {
	if node, ok := object.(*corev1.Node); ok {
		node.ManagedFields = nil
		maps.DeleteFunc(node.Annotations, func(key, _ string) bool { return key != v1alpha1.AnnotationCordoned })
		node.Status = corev1.NodeStatus{Conditions: node.Status.Conditions, Allocatable: node.Status.Allocatable, VolumesInUse: node.Status.VolumesInUse}
	}
	return object, nil
}
