// Package cluster is an agent's view of the API server: the PodMigrations that
// name its node, that node's pods, and the cluster's KeptAddresses and MigrationNodes.
package cluster

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
)

// Cluster implements attempt.Cluster.
type Cluster struct {
	api client.Client
	// Node is this node's name.
	Node   string
	Events record.EventRecorder

	// A field selector cannot say "or", so each role has its own cache. The
	// source's holds the pods too.
	caches map[attempt.Role]cache.Cache

	// These are apart, so that no move waits for them.
	kept, nodes, policies cache.Cache

	synced  atomic.Bool
	mu      sync.Mutex
	changed chan struct{}
}

// New does not contact the API server.
func New(config *rest.Config, node string) (*Cluster, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), discoveryv1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	live, err := client.New(config, client.Options{Scheme: scheme})
	if err != nil {
		return nil, err
	}
	c := &Cluster{api: live, Node: node, caches: map[attempt.Role]cache.Cache{}, changed: make(chan struct{})}
	core, err := typedcorev1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	events := record.NewBroadcaster()
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: core.Events("")})
	c.Events = events.NewRecorder(scheme, corev1.EventSource{Component: "drover-agent", Host: node})
	for role, field := range map[attempt.Role]string{attempt.Source: v1alpha1.FieldSourceNode, attempt.Target: v1alpha1.FieldTargetNode} {
		c.caches[role], err = cache.New(config, cache.Options{
			Scheme: scheme, Mapper: staticMapper(),
			DefaultTransform: cache.TransformStripManagedFields(),
			ByObject: map[client.Object]cache.ByObject{
				&v1alpha1.PodMigration{}: {Field: fields.OneTermEqualSelector(field, node)},
				&corev1.Pod{}:            {Field: fields.OneTermEqualSelector("spec.nodeName", node)},
			},
		})
		if err != nil {
			return nil, err
		}
	}
	if c.nodes, err = cache.New(config, cache.Options{Scheme: scheme, Mapper: staticMapper(), DefaultTransform: slimNode}); err != nil {
		return nil, err
	}
	if c.policies, err = cache.New(config, cache.Options{Scheme: scheme, Mapper: staticMapper(), DefaultTransform: cache.TransformStripManagedFields()}); err != nil {
		return nil, err
	}
	c.kept, err = cache.New(config, cache.Options{Scheme: scheme, Mapper: staticMapper(), DefaultTransform: cache.TransformStripManagedFields()})
	return c, err
}

// staticMapper needs no discovery, so that an agent can finish what its journal
// holds while the API server is down.
func staticMapper() meta.RESTMapper {
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Pod"), meta.RESTScopeNamespace)
	mapper.Add(v1alpha1.GroupVersion.WithKind("PodMigration"), meta.RESTScopeNamespace)
	mapper.Add(v1alpha1.GroupVersion.WithKind("KeptAddress"), meta.RESTScopeNamespace)
	mapper.Add(v1alpha1.GroupVersion.WithKind("MigrationPolicy"), meta.RESTScopeNamespace)
	mapper.Add(v1alpha1.GroupVersion.WithKind("MigrationNode"), meta.RESTScopeRoot)
	return mapper
}

// Watch calls observe for every change to a PodMigration, until ctx ends.
func (c *Cluster) Watch(ctx context.Context, observe func(attempt.Role, *v1alpha1.PodMigration)) error {
	group, ctx := errgroup.WithContext(ctx)
	for role, roleCache := range c.caches {
		err := c.inform(ctx, roleCache, &v1alpha1.PodMigration{}, func(object any) { observe(role, object.(*v1alpha1.PodMigration)) })
		if err != nil {
			return err
		}
	}
	if err := c.inform(ctx, c.caches[attempt.Source], &corev1.Pod{}, func(any) {}); err != nil {
		return err
	}
	if _, err := c.nodes.GetInformer(ctx, &v1alpha1.MigrationNode{}); err != nil {
		return err
	}
	group.Go(func() error { return c.nodes.Start(ctx) })
	for _, roleCache := range c.caches {
		group.Go(func() error { return roleCache.Start(ctx) })
	}
	if c.caches[attempt.Source].WaitForCacheSync(ctx) && c.caches[attempt.Target].WaitForCacheSync(ctx) {
		c.synced.Store(true)
		c.notify()
	}
	return group.Wait()
}

func (c *Cluster) inform(ctx context.Context, from cache.Cache, kind client.Object, observe func(any)) error {
	informer, err := from.GetInformer(ctx, kind)
	if err != nil {
		return err
	}
	_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { observe(object); c.notify() },
		UpdateFunc: func(_, object any) { observe(object); c.notify() },
		DeleteFunc: func(any) { c.notify() },
	})
	return err
}

func (c *Cluster) notify() {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.changed)
	c.changed = make(chan struct{})
}

// Await tries done now and after every change, once the caches have synced.
func (c *Cluster) Await(ctx context.Context, done func() bool) error {
	for {
		c.mu.Lock()
		changed := c.changed
		c.mu.Unlock()
		if c.synced.Load() && done() {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// API reads from the API server itself.
func (c *Cluster) API() client.Client { return c.api }

// Migration returns a cached one, or nil.
func (c *Cluster) Migration(role attempt.Role, name types.NamespacedName) *v1alpha1.PodMigration {
	if m := new(v1alpha1.PodMigration); c.cached(role, name, m) {
		return m
	}
	return nil
}

// Pod returns a pod of this node from the cache, or nil if it has none with that UID.
func (c *Cluster) Pod(namespace, name string, uid types.UID) *corev1.Pod {
	pod := &corev1.Pod{}
	if !c.cached(attempt.Source, types.NamespacedName{Namespace: namespace, Name: name}, pod) || pod.UID != uid {
		return nil
	}
	return pod
}

// MayBeFrozen reports whether a live move has come far enough to have paused the pod.
func (c *Cluster) MayBeFrozen(pod *corev1.Pod) bool {
	var migrations v1alpha1.PodMigrationList
	err := c.caches[attempt.Source].List(context.Background(), &migrations, client.InNamespace(pod.Namespace), client.UnsafeDisableDeepCopy)
	return err == nil && slices.ContainsFunc(migrations.Items, func(m v1alpha1.PodMigration) bool {
		return m.Moving() && m.Status.SourcePodUID == pod.UID && m.Status.Strategy == v1alpha1.StrategyLive && (len(m.Status.TargetIPs) > 0 || m.Status.Checkpoint != nil || m.Status.StoreAccess != nil && m.Status.CurrentSource().FrozenMilliseconds == 0)
	})
}

func (c *Cluster) cached(role attempt.Role, name types.NamespacedName, into client.Object) bool {
	return c.synced.Load() && c.caches[role].Get(context.Background(), name, into) == nil
}

// FollowPods calls changed for each of the node's pods, now and when it changes, and
// gone when it is removed. The calls come one at a time, and must not change the pod.
func (c *Cluster) FollowPods(ctx context.Context, changed func(*corev1.Pod), gone func(types.UID)) error {
	informer, err := c.caches[attempt.Source].GetInformer(ctx, &corev1.Pod{}, cache.BlockUntilSynced(false))
	if err != nil {
		return err
	}
	_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc: func(object any) { changed(object.(*corev1.Pod)) },
		UpdateFunc: func(before, after any) {
			if uid := before.(*corev1.Pod).UID; uid != after.(*corev1.Pod).UID {
				gone(uid)
			}
			changed(after.(*corev1.Pod))
		},
		DeleteFunc: func(object any) {
			if missed, ok := object.(toolscache.DeletedFinalStateUnknown); ok {
				object = missed.Obj
			}
			gone(object.(*corev1.Pod).UID)
		},
	})
	return err
}
