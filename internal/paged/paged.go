// Package paged has a client read its lists in pages, so that no one request is long or large.
package paged

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Client returns api with a List that still gives every item, as of one moment. One with a limit of its own is passed on.
func Client(api client.WithWatch) client.WithWatch { return paging{api} }

type paging struct{ client.WithWatch }

func (p paging) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	if (&client.ListOptions{}).ApplyOptions(options).Limit > 0 {
		return p.WithWatch.List(ctx, list, options...)
	}
	if err := meta.SetList(list, nil); err != nil {
		return err
	}
	all, _, err := pager.New(func(ctx context.Context, next metav1.ListOptions) (runtime.Object, error) {
		page := list.DeepCopyObject().(client.ObjectList)
		err := p.WithWatch.List(ctx, page, append([]client.ListOption{client.Limit(next.Limit), client.Continue(next.Continue)}, options...)...)
		list.SetResourceVersion(page.GetResourceVersion())
		return page, err
	}).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	items, err := meta.ExtractList(all)
	if err != nil {
		return err
	}
	return meta.SetList(list, items)
}
