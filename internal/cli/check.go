package cli

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// checksAtOnce bounds the dry runs that exist at one time.
const checksAtOnce = 8

// Check asks what a migration of each selected pod would do, by dry runs that
// it deletes again, also when ctx ends. A pod that could not be checked is in
// the report, with its error, unless it is one of many and was deleted meanwhile. The report has what
// keeps autoscalers from evicting a pod if that is asked for, or the cluster has one.
func Check(ctx context.Context, api client.WithWatch, selection Selection, request Request, autoscalers bool) (*Report, error) {
	spec, err := request.specFor(ctx, api)
	if err != nil {
		return nil, err
	}
	spec.DryRun = true
	pods, err := selection.pods(ctx, api)
	if err != nil {
		return nil, err
	}

	report := &Report{Pods: make([]Forecast, len(pods))}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(checksAtOnce)
	for i := range pods {
		group.Go(func() (err error) {
			if groupCtx.Err() == nil {
				report.Pods[i], err = checkPod(groupCtx, api, &pods[i], spec)
			}
			return err
		})
	}
	if err := errors.Join(group.Wait(), context.Cause(ctx)); err != nil {
		return nil, err
	}
	if autoscalers || hasAutoscaler(ctx, api) {
		if err := addObstacles(ctx, api, pods, report.Pods); err != nil {
			return nil, err
		}
	}
	if !selection.onePod() {
		report.Pods = slices.DeleteFunc(report.Pods, func(f Forecast) bool { return f.leaving })
	}
	return report, nil
}

// checkPod returns an error only if checking other pods would be futile, or it left something behind.
func checkPod(ctx context.Context, api client.WithWatch, pod *corev1.Pod, spec v1alpha1.PodMigrationSpec) (Forecast, error) {
	forecast := Forecast{Namespace: pod.Namespace, Pod: pod.Name, Node: pod.Spec.NodeName, Outcome: OutcomeUnknown}
	spec.PodName = pod.Name
	migration, err := create(ctx, api, pod.Namespace, spec)
	if err == nil {
		var status *v1alpha1.PodMigrationStatus
		status, err = follow(ctx, api, migration, func(*v1alpha1.PodMigrationStatus) {})
		if err := remove(ctx, api, migration); err != nil {
			return forecast, err
		}
		if err == nil {
			forecast.fill(status)
			return forecast, nil
		}
	}
	if errors.Is(err, errNotInstalled) || errors.Is(err, errNoController) {
		return forecast, err
	}
	forecast.Message = err.Error()
	forecast.leaving = apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) || isLeaving(ctx, api, pod)
	return forecast, nil
}

// isLeaving reports whether a pod has been deleted since it was listed.
func isLeaving(ctx context.Context, api client.Client, listed *corev1.Pod) bool {
	var pod corev1.Pod
	err := api.Get(ctx, client.ObjectKeyFromObject(listed), &pod)
	return apierrors.IsNotFound(err) || pod.DeletionTimestamp != nil
}
