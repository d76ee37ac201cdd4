package identity

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/pager"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	// recentFor lets the checks of a drain's pods share one reading of their namespace.
	recentFor   = 10 * time.Second
	listsAtOnce = 8
)

// ofOnePod are the resources whose objects describe just the pod that owns them, or that never have an owner.
var ofOnePod = []string{
	"events", "events.events.k8s.io", "keptaddresses.drover.dev", "ciliumendpoints.cilium.io", "resourceclaims.resource.k8s.io",
	"podcertificaterequests.certificates.k8s.io",
}

// Catalog finds the objects of any kind that a pod or a PodMigration owns. No index has them, so it reads the
// metadata of a whole namespace, as the garbage collector does.
type Catalog struct {
	discovery discovery.DiscoveryInterface
	metadata  metadata.Interface
	recent    *cache.Expiring
}

// NewCatalog reads nothing yet.
func NewCatalog(discovery discovery.DiscoveryInterface, metadata metadata.Interface) *Catalog {
	return &Catalog{discovery, metadata, cache.NewExpiring()}
}

// Recent is Now as of some seconds ago. Do not change the result.
func (c *Catalog) Recent(ctx context.Context, namespace string) ([]*metav1.PartialObjectMetadata, error) {
	if owned, ok := c.recent.Get(namespace); ok {
		return owned.([]*metav1.PartialObjectMetadata), nil
	}
	owned, err := c.Now(ctx, namespace)
	if err == nil {
		c.recent.Set(namespace, owned, recentFor)
	}
	return owned, err
}

// Now passes over the extensions of the API that are broken, and what the controller may not list.
func (c *Catalog) Now(ctx context.Context, namespace string) (owned []*metav1.PartialObjectMetadata, err error) {
	groups, err := c.discovery.ServerPreferredNamespacedResources()
	if err != nil && !discovery.IsGroupDiscoveryFailedError(err) {
		return nil, fmt.Errorf("list the kinds of objects: %w", err)
	}
	var mu sync.Mutex
	var listing errgroup.Group
	listing.SetLimit(listsAtOnce)
	for _, group := range discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"list", "watch", "delete"}}, groups) {
		version, _ := schema.ParseGroupVersion(group.GroupVersion)
		for _, resource := range group.APIResources {
			if slices.Contains(ofOnePod, version.WithResource(resource.Name).GroupResource().String()) {
				continue
			}
			listing.Go(func() error {
				found, err := c.list(ctx, namespace, version.WithResource(resource.Name), resource.Kind)
				mu.Lock()
				defer mu.Unlock()
				owned = append(owned, found...)
				return err
			})
		}
	}
	err = listing.Wait()
	return owned, err
}

func (c *Catalog) list(ctx context.Context, namespace string, resource schema.GroupVersionResource, kind string) (owned []*metav1.PartialObjectMetadata, err error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return c.metadata.Resource(resource).Namespace(namespace).List(ctx, options)
	})
	err = pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		object := item.(*metav1.PartialObjectMetadata)
		if slices.ContainsFunc(object.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Kind == "Pod" || owner.Kind == "PodMigration" }) {
			owned = append(owned, &metav1.PartialObjectMetadata{
				TypeMeta:   metav1.TypeMeta{APIVersion: resource.GroupVersion().String(), Kind: kind},
				ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: object.Name, UID: object.UID, OwnerReferences: object.OwnerReferences},
			})
		}
		return nil
	})
	isExtension := strings.Contains(resource.Group, ".") && !strings.HasSuffix(resource.Group, ".k8s.io")
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || isExtension && (apierrors.IsInternalError(err) || apierrors.IsServiceUnavailable(err)) {
		log.FromContext(ctx).Info("Cannot look for a pod's dependents", "resource", resource.GroupResource(), "cause", err)
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look for dependents among %s: %w", resource.GroupResource(), err)
	}
	return owned, nil
}
