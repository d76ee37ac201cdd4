package migration

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
)

// findRoom sets world.Room. A dry run creates no pod, so it cannot ask the scheduler.
func (r *Reconciler) findRoom(ctx context.Context, world *observed.World) (err error) {
	pod, migration := world.Source, world.Migration
	if world.Survey.Volumes, err = volumesOf(ctx, r.api, pod); err != nil {
		return err
	}
	drains, err := dryRunsOf(ctx, r.cache, migration)
	if err != nil {
		return err
	}
	for _, drain := range drains {
		world.Cluster.Drains[drain.Spec.NodeName] = drain.Name
	}
	neighbours, err := r.place(ctx, world)
	if err != nil {
		return err
	}
	candidates := slices.Sorted(maps.Keys(world.Cluster.Nodes))
	if needs, problem := world.Cluster.Needs(pod, migration.Status.CurrentSource()); problem == nil && migration.Status.Strategy == v1alpha1.StrategyLive {
		candidates = world.Cluster.Census(needs).Fit
	}
	candidates = slices.DeleteFunc(candidates, func(name string) bool {
		target := migration.Spec.TargetNode
		return name == pod.Spec.NodeName || world.Placement.Barred[name] != nil || target != "" && name != target
	})
	promised, err := promisedRoom(ctx, r.api, drains)
	if err != nil {
		return err
	}
	for _, pods := range promised {
		neighbours = append(neighbours, slices.DeleteFunc(slices.Clone(pods), func(other corev1.Pod) bool { return other.Namespace != pod.Namespace })...)
	}
	var residents []corev1.Pod // Those of the last node that was tried.
	world.Room, err = world.Cluster.FindRoom(pod, candidates, neighbours, func(node string) ([]corev1.Pod, error) {
		pods, err := podsOn(ctx, r.api, node)
		residents = append(pods, promised[node]...)
		return residents, err
	})
	world.SecondRoom = world.Cluster.Admits(world.Room.Node, pod, append(residents, *pod))
	return err
}

func podsOn(ctx context.Context, api client.Reader, node string) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := api.List(ctx, &pods, client.MatchingFields{"spec.nodeName": node})
	return pods.Items, err
}

// dryRunsOf returns the drain that the migration is a dry run for, if any, and those that spec.after chains to it.
func dryRunsOf(ctx context.Context, cache client.Reader, migration *v1alpha1.PodMigration) (chain []v1alpha1.NodeDrain, err error) {
	owner := metav1.GetControllerOfNoCopy(migration)
	if owner == nil {
		return nil, nil
	}
	var all v1alpha1.NodeDrainList
	err = cache.List(ctx, &all, client.UnsafeDisableDeepCopy)
	linked := map[string][]string{}
	byName := map[string]v1alpha1.NodeDrain{}
	for _, drain := range all.Items {
		if name, after := drain.Name, drain.Spec.After; drain.Spec.DryRun {
			byName[name], linked[name], linked[after] = drain, append(linked[name], after), append(linked[after], name)
		}
	}
	for next := []string{owner.Name}; len(next) > 0; next = next[1:] {
		if drain, unseen := byName[next[0]]; unseen {
			delete(byName, drain.Name)
			chain, next = append(chain, drain), append(next, linked[drain.Name]...)
		}
	}
	return chain, err
}

// promisedRoom returns, by node, the pods for which the dry runs of those drains have found room there.
func promisedRoom(ctx context.Context, api client.Reader, drains []v1alpha1.NodeDrain) (map[string][]corev1.Pod, error) {
	promised := map[string][]corev1.Pod{}
	for _, drain := range drains {
		var others v1alpha1.PodMigrationList
		leaving, err := podsOn(ctx, api, drain.Spec.NodeName)
		if err := errors.Join(err, api.List(ctx, &others, client.MatchingFields{v1alpha1.FieldSourceNode: drain.Spec.NodeName})); err != nil {
			return nil, err
		}
		for _, other := range others.Items {
			node := other.Status.Ledger.Room
			i := slices.IndexFunc(leaving, func(pod corev1.Pod) bool { return pod.UID == other.Status.SourcePodUID })
			if metav1.IsControlledBy(&other, &drain) && node != "" && i >= 0 {
				leaving[i].Spec.NodeName = node
				promised[node] = append(promised[node], leaving[i])
			}
		}
	}
	return promised, nil
}
