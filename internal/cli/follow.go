package cli

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// pickupTimeout is how long the controller may take to notice a PodMigration,
	// which covers a change of leader.
	pickupTimeout = 30 * time.Second
	pollInterval  = 300 * time.Millisecond
)

// unlessPassing lets a wait go on through an outage of the API server.
func unlessPassing(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
		return err
	}
	return nil
}

// follow shows each later status of a migration, and returns the final one. It keeps that of the migration up to date.
func follow(ctx context.Context, api client.WithWatch, migration *v1alpha1.PodMigration, show func(*v1alpha1.PodMigrationStatus)) (*v1alpha1.PodMigrationStatus, error) {
	return followUntil(ctx, api, migration, show, func(*v1alpha1.PodMigrationStatus) bool { return false })
}

// followUntil also returns the first that is enough.
func followUntil(ctx context.Context, api client.WithWatch, migration *v1alpha1.PodMigration, show func(*v1alpha1.PodMigrationStatus),
	enough func(*v1alpha1.PodMigrationStatus) bool,
) (*v1alpha1.PodMigrationStatus, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	pickup := time.AfterFunc(pickupTimeout, func() { cancel(errNoController) })
	defer pickup.Stop()

	status := &migration.Status
	if status.Phase.Final() {
		return status, nil
	} else if status.Phase != "" {
		pickup.Stop() // It may not change for a long time.
	}
	judge := func(event watch.Event) (bool, error) {
		seen, ok := event.Object.(*v1alpha1.PodMigration)
		if !ok {
			return false, apierrors.FromObject(event.Object)
		}
		migration.Status, migration.ResourceVersion = seen.Status, seen.ResourceVersion
		switch {
		case status.Phase.Final() || enough(status):
			return true, nil
		case event.Type == watch.Deleted:
			return false, errDeleted
		case status.Phase != "":
			pickup.Stop()
			show(status)
		}
		return false, nil
	}
	err := watchUntil(ctx, api, migration, judge)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return status, err
}

// watchUntil goes on from a list when the API server has forgotten a version, as it does with time and in a restart.
func watchUntil(ctx context.Context, api client.WithWatch, migration *v1alpha1.PodMigration, judge watchtools.ConditionFunc) error {
	only := func(options *metav1.ListOptions) *client.ListOptions {
		return &client.ListOptions{Namespace: migration.Namespace, FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, migration.Name), Raw: options}
	}
	watcher := &toolscache.ListWatch{WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
		return api.Watch(ctx, &v1alpha1.PodMigrationList{}, only(&options))
	}}
	version := migration.ResourceVersion
	return wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		if _, err := watchtools.Until(ctx, version, watcher, judge); !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) {
			return true, err
		}
		var list v1alpha1.PodMigrationList
		if err := api.List(ctx, &list, only(nil)); err != nil {
			return false, unlessPassing(err)
		} else if version = list.ResourceVersion; len(list.Items) == 0 {
			return false, errDeleted
		}
		return judge(watch.Event{Type: watch.Modified, Object: &list.Items[0]})
	})
}
