package migration

import (
	"context"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// PodWatches wakes a migration when one of its pods changes. Each pod is
// watched by name, so neither memory nor traffic grows with the cluster's pods.
type PodWatches struct {
	client metadata.Interface
	// ctx and queue are set by Start, before the first reconcile.
	ctx   context.Context
	queue workqueue.TypedRateLimitingInterface[reconcile.Request]

	mutex sync.Mutex
	stops map[reconcile.Request]map[string]context.CancelFunc
}

// NewPodWatches returns a source that watches nothing yet.
func NewPodWatches(client metadata.Interface) *PodWatches {
	return &PodWatches{client: client, stops: map[reconcile.Request]map[string]context.CancelFunc{}}
}

// Start implements source.Source.
func (w *PodWatches) Start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	w.ctx, w.queue = ctx, queue
	return nil
}

func (w *PodWatches) String() string { return "pods of unfinished migrations" }

// Set watches the named pods for a migration, and no others. Empty names are ignored.
func (w *PodWatches) Set(migration reconcile.Request, pods ...string) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	stops := map[string]context.CancelFunc{}
	for pod, stop := range w.stops[migration] {
		if slices.Contains(pods, pod) {
			stops[pod] = stop
		} else {
			stop()
		}
	}
	for _, pod := range pods {
		if pod != "" && stops[pod] == nil {
			stops[pod] = w.watch(migration, pod)
		}
	}
	w.stops[migration] = stops
	if len(stops) == 0 {
		delete(w.stops, migration)
	}
}

func (w *PodWatches) watch(migration reconcile.Request, pod string) context.CancelFunc {
	ctx, stop := context.WithCancel(w.ctx)
	informer := metadatainformer.NewFilteredMetadataInformer(w.client, corev1.SchemeGroupVersion.WithResource("pods"), migration.Namespace, 0, nil,
		func(options *metav1.ListOptions) {
			options.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, pod).String()
		}).Informer()
	wake := func(any) { w.queue.Add(migration) }
	if _, err := informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc: wake, UpdateFunc: func(_, changed any) { wake(changed) }, DeleteFunc: wake,
	}); err != nil {
		log.FromContext(ctx).Error(err, "Cannot watch a pod; it is polled instead", "pod", pod)
	}
	go informer.RunWithContext(ctx)
	return stop
}
