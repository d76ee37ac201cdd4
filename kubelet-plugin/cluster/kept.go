package cluster

import (
	"context"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// FollowKeptAddresses calls changed after each change to one, until ctx ends. It returns when all have been read.
func (c *Cluster) FollowKeptAddresses(ctx context.Context, changed func()) error {
	informer, err := c.kept.GetInformer(ctx, &v1alpha1.KeptAddress{})
	if err != nil {
		return err
	}
	note := func(any) { changed() }
	if _, err := informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: note, UpdateFunc: func(_, now any) { note(now) }, DeleteFunc: note}); err != nil {
		return err
	}
	go func() { _ = c.kept.Start(ctx) }() // It fails only if it was started before.
	c.kept.WaitForCacheSync(ctx)
	return ctx.Err()
}

// KeptAddresses lists the cached ones, which must not be changed.
func (c *Cluster) KeptAddresses(ctx context.Context) ([]v1alpha1.KeptAddress, error) {
	var list v1alpha1.KeptAddressList
	err := c.kept.List(ctx, &list, client.UnsafeDisableDeepCopy)
	return list.Items, err
}
