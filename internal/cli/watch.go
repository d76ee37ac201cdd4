package cli

import (
	"context"
	"fmt"
	"io"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"

	toolscache "k8s.io/client-go/tools/cache"
)

// Watch calls changed for each migration of the namespace and each drain, now and whenever it changes or is deleted, until that returns
// false or ctx ends. The calls come one at a time.
func Watch(ctx context.Context, api client.WithWatch, namespace string, changed func(Found) (more bool)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	changes := make(chan Found)
	inform := func(kind client.Object, newList func() client.ObjectList, namespace string) {
		note := func(object any, deleted bool) {
			if missed, is := object.(toolscache.DeletedFinalStateUnknown); is {
				object = missed.Obj
			}
			found := Found{Deleted: deleted}
			found.Migration, _ = object.(*v1alpha1.PodMigration)
			found.Drain, _ = object.(*v1alpha1.NodeDrain)
			select {
			case changes <- found:
			case <-ctx.Done():
			}
		}
		_, informer := toolscache.NewInformerWithOptions(toolscache.InformerOptions{
			ObjectType: kind,
			Handler: toolscache.ResourceEventHandlerFuncs{
				AddFunc: func(now any) { note(now, false) }, UpdateFunc: func(_, now any) { note(now, false) }, DeleteFunc: func(last any) { note(last, true) },
			},
			ListerWatcher: &toolscache.ListWatch{
				ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
					list := newList()
					return list, api.List(ctx, list, client.InNamespace(namespace))
				},
				WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
					return api.Watch(ctx, newList(), &client.ListOptions{Namespace: namespace, Raw: &options})
				},
			},
		})
		go informer.RunWithContext(ctx)
	}
	// An informer would keep quiet about a refusal.
	if _, err := Migrations(ctx, api, namespace); err != nil {
		return err
	}
	inform(&v1alpha1.PodMigration{}, func() client.ObjectList { return &v1alpha1.PodMigrationList{} }, namespace)
	inform(&v1alpha1.NodeDrain{}, func() client.ObjectList { return &v1alpha1.NodeDrainList{} }, "")
	for {
		select {
		case found := <-changes:
			if !changed(found) {
				return nil
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// Listed reports whether it is one that Migrations or Drains returns.
func (f Found) Listed() bool {
	return f.Drain != nil && !f.Drain.Spec.DryRun || f.Migration != nil && f.Migration.Counts()
}

// Ended reports whether the outcome is known.
func (f Found) Ended() bool {
	return f.Drain != nil && f.Drain.Status.Phase.Final() || f.Migration != nil && f.Migration.Status.Phase.Final()
}

// Ticker prints a line for each change that is worth one.
type Ticker struct {
	Out  io.Writer
	last map[types.UID]string
}

// Show prints the time, the name, the phase and the message, if one of the last two has changed.
func (t *Ticker) Show(f Found) {
	var line string
	if d := f.Drain; d != nil {
		line = fmt.Sprintf("drain/%s  %s  %s  %s", d.Name, d.Spec.NodeName, d.Status.Phase, d.Status.Message)
	} else if m := f.Migration; m.Status.Phase != "" {
		line = fmt.Sprintf("%s/%s  %s  %s  %s", m.Namespace, m.Name, m.Spec.PodName, m.Status.Phase, m.Status.Message)
	}
	if uid := f.Object().GetUID(); t.last[uid] != line {
		if t.last == nil {
			t.last = map[types.UID]string{}
		}
		t.last[uid] = line
		_, _ = fmt.Fprintln(t.Out, time.Now().Format(time.TimeOnly)+"  "+printable(line))
	}
}
