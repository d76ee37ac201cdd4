package migration

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/queue"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// object is a pointer to a T.
type object[T any] interface {
	*T
	client.Object
}

// get returns the named object, or nil if there is none.
func get[T any, P object[T]](ctx context.Context, reader client.Reader, namespace, name string) (P, error) {
	if name == "" {
		return nil, nil
	}
	found := P(new(T))
	if err := reader.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, found); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return found, nil
}

func (r *Reconciler) observe(ctx context.Context, migration *v1alpha1.PodMigration) (world observed.World, err error) {
	world = observed.World{Now: time.Now(), Migration: migration}
	status := &migration.Status
	if status.Phase == "" {
		pod, err := get[corev1.Pod](ctx, r.api, migration.Namespace, migration.Spec.PodName)
		if pod == nil {
			return world, err
		} else if world.Policy, err = PolicyOf(ctx, r.api, pod); err == nil {
			world.Survey.Workload, err = workloadOf(ctx, r.api, pod)
		}
		return world, err
	}

	if world.Renaming.Migration, err = secondOf(ctx, r.api, migration); err != nil {
		return world, err
	}
	source, err := get[corev1.Pod](ctx, r.api, migration.Namespace, migration.Spec.PodName)
	if err != nil {
		return world, err
	}
	if source != nil && (status.SourcePodUID == "" || status.SourcePodUID == source.UID) && !v1alpha1.OnlyHoldsToken(source) {
		world.Source = source
	} else if source != nil && replacement.MadeFor(source, migration) {
		world.Renaming.Pod = source
	}
	pod, err := get[corev1.Pod](ctx, r.api, migration.Namespace, status.TargetPod)
	if err != nil {
		return world, err
	}
	// A sequential move's earlier pods have the replacement's name, and its owner too.
	if pod != nil && (status.TargetPodUID == pod.UID || status.TargetPodUID == "" && replacement.MadeFor(pod, migration) &&
		pod.UID != status.SourcePodUID && pod.UID != status.Ledger.Sequence.PreviousPodUID) {
		world.Replacement = pod
	}
	if world.Cluster, err = r.Cluster(ctx); err != nil {
		return world, err
	}
	if status.Ledger.QuotaHeldAt != nil && status.TargetPodUID == "" && status.Checkpoint == nil {
		if world.Neighbours, err = migrationsIn(ctx, r.api, migration.Namespace); err != nil {
			return world, err
		}
	}
	if err := errors.Join(r.storing.observe(ctx, &world), r.observeStandby(ctx, &world)); err != nil {
		return world, err
	}
	if world.Unreserved = unreserved(ctx, r.api, &world); status.Phase == v1alpha1.PhaseReplacing && !status.Delegates() {
		err = observeReplacing(ctx, r.api, &world)
	} else if world.Source != nil {
		if world.Budgets, err = budgetsOf(ctx, r.cache, source); err == nil && status.Ledger.LeaderGroup != "" && queue.Beginning(migration) {
			world.Leadership, err = r.leadership(ctx, migration, source)
		}
	}
	if err != nil {
		return world, err
	}

	// Where a stale node would be taken for a verdict, it is read again.
	if status.Phase != v1alpha1.PhasePending {
		if node := status.TargetNode; node != "" && world.Cluster.OutOfService(node) {
			err = refresh(ctx, r.api, world.Cluster, node)
		}
		// A pod that is gone may be the first news of its node's loss.
		if node := status.SourceNode; err == nil && (status.Phase == v1alpha1.PhaseCopying || status.Phase == v1alpha1.PhaseStandby || status.Ledger.UndoneFrom == v1alpha1.PhaseCopying) &&
			(world.Source == nil || migration.Spec.Standby != "" && world.Source.DeletionTimestamp != nil || world.Cluster.OutOfService(node)) {
			err = refresh(ctx, r.api, world.Cluster, node)
		}
		if err == nil && plan.SeeksSecondRoom(world) {
			world.SecondRoom, err = secondRoom(ctx, r.api, world)
		}
		placing := (status.Phase == v1alpha1.PhaseScheduling || status.Phase == v1alpha1.PhaseHandingOff) && status.TargetNode == ""
		if err == nil && world.Source != nil && !migration.Renames() && (placing || plan.LooksAtVolumes(status)) {
			if world.Survey.Volumes, err = volumesOf(ctx, r.api, source); err == nil {
				_, err = r.place(ctx, &world)
			}
		}
		return world, err
	}
	if migration.Spec.FromSnapshot != "" {
		if world.Survey.Rival, err = r.storing.rival(ctx, &world); err == nil && world.Survey.Rival == "" && world.Source != nil {
			if world.Survey.Rival, _, err = claimsOn(ctx, r.api, migration, source); err == nil {
				world.Survey.Rollout, err = rolloutOver(ctx, r.api, source, world.Template)
			}
		}
		return world, err
	}
	if (world.Source == nil || source.DeletionTimestamp != nil) && status.SourcePodUID == "" && !migration.Spec.AfterDeletion {
		var all []v1alpha1.PodMigration
		all, err = migrationsIn(ctx, r.api, migration.Namespace)
		world.Survey.Moved = v1alpha1.Departure(all, migration.Spec.PodName)
	}
	if world.Source == nil || world.Survey.Moved != nil || err != nil {
		return world, err
	}
	if err := errors.Join(refresh(ctx, r.api, world.Cluster, source.Spec.NodeName), refresh(ctx, r.api, world.Cluster, migration.Spec.TargetNode)); err != nil {
		return world, err
	}
	if migration.Renames() {
		world.Survey.First, err = firstOf(ctx, r.api, migration)
		return world, err
	}
	if world.Survey, err = r.survey(ctx, migration, source); err != nil {
		return world, err
	}
	_, err = r.place(ctx, &world)
	return world, err
}

func migrationsIn(ctx context.Context, api client.Reader, namespace string) ([]v1alpha1.PodMigration, error) {
	var all v1alpha1.PodMigrationList
	err := api.List(ctx, &all, client.InNamespace(namespace))
	return all.Items, err
}

func budgetsOf(ctx context.Context, cache client.Reader, pod *corev1.Pod) ([]policyv1.PodDisruptionBudget, error) {
	var all policyv1.PodDisruptionBudgetList
	err := cache.List(ctx, &all, client.InNamespace(pod.Namespace), client.UnsafeDisableDeepCopy)
	return preflight.BudgetsOf(pod, all.Items), err
}

// place sets world.Placement and the survey's Sharer, once world.Survey has the volumes. It returns the neighbours that matter to that.
func (r *Reconciler) place(ctx context.Context, world *observed.World) ([]corev1.Pod, error) {
	var neighbours corev1.PodList
	claims := preflight.SingleNodeClaims(world.Source, world.Survey.Volumes)
	if preflight.NeedsNeighbours(world.Source) || claims != nil {
		if err := r.api.List(ctx, &neighbours, client.InNamespace(world.Source.Namespace)); err != nil {
			return nil, err
		}
	}
	if len(world.Survey.Volumes) > 0 {
		var nodes storagev1.CSINodeList
		var attachments storagev1.VolumeAttachmentList
		if err := errors.Join(r.cache.List(ctx, &nodes, client.UnsafeDisableDeepCopy), r.cache.List(ctx, &attachments, client.UnsafeDisableDeepCopy)); err != nil {
			return nil, err
		}
		world.Cluster.Attachments = preflight.NewAttachments(nodes.Items, attachments.Items)
	}
	others := slices.DeleteFunc(neighbours.Items, func(pod corev1.Pod) bool { return replacement.MadeFor(&pod, world.Migration) })
	world.Survey.Sharer = preflight.Sharer(world.Source, claims, others)
	world.Placement = world.Cluster.Place(world.Source, world.Migration.Spec.TargetNode, world.Survey.Volumes, others)
	return others, nil
}

// Cluster returns the nodes as the cache has them.
func (r *Reconciler) Cluster(ctx context.Context) (preflight.Cluster, error) {
	var nodes corev1.NodeList
	var agents v1alpha1.MigrationNodeList
	var drains v1alpha1.NodeDrainList
	shared := client.UnsafeDisableDeepCopy
	err := errors.Join(r.cache.List(ctx, &nodes, shared), r.cache.List(ctx, &agents, shared), r.cache.List(ctx, &drains, shared))
	return preflight.NewCluster(nodes.Items, agents.Items, drains.Items, time.Now()), err
}

func refresh(ctx context.Context, api client.Reader, cluster preflight.Cluster, name string) error {
	node, nodeErr := get[corev1.Node](ctx, api, "", name)
	agent, agentErr := get[v1alpha1.MigrationNode](ctx, api, "", name)
	delete(cluster.Nodes, name)
	if node != nil {
		cluster.Nodes[name], cluster.Agents[name] = node, agent
	}
	return errors.Join(nodeErr, agentErr)
}

func (r *Reconciler) survey(ctx context.Context, migration *v1alpha1.PodMigration, pod *corev1.Pod) (survey observed.Survey, err error) {
	if migration.Spec.AfterDeletion {
		survey.Successor, err = successor(ctx, r.api, pod)
		return survey, err
	}
	if survey.Rollout, err = rollout(ctx, r.api, pod); err != nil {
		return survey, err
	}
	if survey.Rival, survey.Forerunner, err = claimsOn(ctx, r.api, migration, pod); err != nil {
		return survey, err
	}
	if survey.Volumes, err = volumesOf(ctx, r.api, pod); err != nil {
		return survey, err
	}
	if migration.Status.Strategy == v1alpha1.StrategyLive {
		if survey.Dependent, err = r.dependents.Check(ctx, migration.Status.Policy.Govern(pod)); err != nil {
			return survey, err
		}
	}
	survey.Recreate, err = recreates(ctx, r.api, pod)
	return survey, err
}

// claimsOn names a migration that has claimed the pod, as its source or its replacement, or else one that has just brought it.
func claimsOn(ctx context.Context, api client.Reader, migration *v1alpha1.PodMigration, pod *corev1.Pod) (rival, forerunner string, err error) {
	if migration.Status.SourcePodUID != "" && !migration.Spec.DryRun {
		return "", "", nil
	}
	var same, onto v1alpha1.PodMigrationList
	if err := errors.Join(
		api.List(ctx, &same, client.InNamespace(pod.Namespace), client.MatchingFields{v1alpha1.FieldPodName: pod.Name}),
		api.List(ctx, &onto, client.InNamespace(pod.Namespace), client.MatchingFields{v1alpha1.FieldTargetNode: pod.Spec.NodeName}),
	); err != nil {
		return "", "", err
	}
	for _, other := range append(same.Items, onto.Items...) {
		if other.UID == migration.UID || !other.Moving() || other.Status.Ledger.Standby.Call != nil || yields(&other, migration) {
			continue
		}
		if other.Status.Phase.Final() {
			if other.Status.TargetPodUID == pod.UID {
				forerunner = other.Name
			}
			continue
		}
		// Resource versions cannot be ordered, and creation times only by the second.
		askedFirst := other.Spec.PodName == pod.Name && other.Status.SourcePodUID == "" && (other.CreationTimestamp.Before(&migration.CreationTimestamp) || migration.StandsBy())
		if askedFirst || other.Status.SourcePodUID == pod.UID || other.Status.TargetPodUID == pod.UID || replacement.MadeFor(pod, &other) {
			return other.Name, "", nil
		}
	}
	return "", forerunner, nil
}

func volumesOf(ctx context.Context, api client.Reader, pod *corev1.Pod) (map[string]*corev1.PersistentVolume, error) {
	bound := map[string]*corev1.PersistentVolume{}
	for _, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim == nil {
			continue
		}
		claim, err := get[corev1.PersistentVolumeClaim](ctx, api, pod.Namespace, volume.PersistentVolumeClaim.ClaimName)
		if err == nil && claim != nil && claim.DeletionTimestamp == nil {
			bound[claim.Name], err = get[corev1.PersistentVolume](ctx, api, "", claim.Spec.VolumeName)
		}
		if err != nil {
			return nil, err
		}
	}
	return bound, nil
}
