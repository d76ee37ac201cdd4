package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// checksAtOnce bounds the dry runs that exist at one time.
const checksAtOnce = 8

// Selection is the pods to check: one pod, those on a node, or all.
type Selection struct {
	Namespace, Pod string
	Node           string
	All            bool
}

// Check asks what a migration of each selected pod would do, by dry runs that
// it deletes again, also when ctx ends. A pod that could not be checked is in
// the report, with its error, unless it is one of many and was deleted meanwhile.
func Check(ctx context.Context, api client.WithWatch, selection Selection, request Request) (*Report, error) {
	spec, err := request.spec()
	if err != nil {
		return nil, err
	}
	spec.DryRun = true
	pods, err := selection.pods(ctx, api)
	if err != nil {
		return nil, err
	}

	report := &Report{APIVersion: v1alpha1.GroupVersion.String(), Kind: "CheckReport", Pods: make([]Forecast, len(pods))}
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
	if selection.Pod == "" {
		report.Pods = slices.DeleteFunc(report.Pods, func(f Forecast) bool { return f.leaving })
	}
	return report, nil
}

// checkPod returns an error only if checking other pods would be futile, or it left something behind.
func checkPod(ctx context.Context, api client.WithWatch, pod *corev1.Pod, spec v1alpha1.PodMigrationSpec) (Forecast, error) {
	forecast := Forecast{Namespace: pod.Namespace, Pod: pod.Name, Node: pod.Spec.NodeName, Outcome: OutcomeUnknown}
	spec.PodName = pod.Name
	var err error
	if forecast.Autoscalers, err = findObstacles(ctx, api, pod); err != nil {
		return forecast, err
	}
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

func (s Selection) pods(ctx context.Context, api client.Client) ([]corev1.Pod, error) {
	if (s.Pod != "") == (s.Node != "" || s.All) {
		return nil, errors.New("give one of POD, --node NODE and -A")
	}
	if s.Pod != "" {
		name, err := podName(s.Pod)
		if err != nil {
			return nil, err
		}
		pods := make([]corev1.Pod, 1)
		return pods, api.Get(ctx, client.ObjectKey{Namespace: s.Namespace, Name: name}, &pods[0])
	}

	var options []client.ListOption
	if s.Node != "" {
		if err := api.Get(ctx, client.ObjectKey{Name: s.Node}, &corev1.Node{}); err != nil {
			return nil, err
		}
		options = append(options, client.MatchingFields{"spec.nodeName": s.Node})
	}
	var list corev1.PodList
	if err := api.List(ctx, &list, options...); err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
		// A pod that is on its way out may be in a namespace that takes no more PodMigrations.
		return pod.DeletionTimestamp != nil || preflight.Finished(&pod)
	}), nil
}
