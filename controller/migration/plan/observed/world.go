// Package observed is what a decision on a PodMigration goes by, and what follows from that. It changes nothing.
package observed

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// World is what was observed.
type World struct {
	Now       time.Time
	Migration *v1alpha1.PodMigration
	// Source and Replacement are nil if they do not exist. A pod that merely has
	// the name of one does not count.
	Source, Replacement *corev1.Pod
	Cluster             preflight.Cluster
	// Survey is needed in the Pending phase only.
	Survey Survey
	// Wait is what keeps the migration at a gate of the queue, if anything does.
	Wait *v1alpha1.Problem
	// StallsAt is when that wait counts as stalled, by the progress of those that it is for.
	StallsAt time.Time
	// Room is needed where Forecasts says so.
	Room preflight.Room
	// Budgets are the PodDisruptionBudgets that select the old pod.
	Budgets    []policyv1.PodDisruptionBudget
	Leadership Leadership
	// Placement is needed until the attempt's replacement has a node.
	Placement preflight.Placement
	// Unreserved means that the API server does not enforce the status's reservation yet.
	// It is needed where AwaitsReservation says so.
	Unreserved bool
	// Previous is the pod of a sequential move's last attempt, and Template what
	// the next is made from. They are needed in the Replacing phase.
	Previous, Template *corev1.Pod
	// SecondRoom means that the interim pod's node would take another such pod. It is needed where SeeksSecondRoom or Forecasts says so.
	SecondRoom bool
	Renaming   Renaming
	// HasStore means that the controller has a snapshot store.
	HasStore bool
	// Snapshot is the one that the status names, if that exists. Template is then its own, in any phase that restores it.
	Snapshot *v1alpha1.PodSnapshot
	// Policy is the one that selects the pod now. It is needed at the start, and by a standby.
	Policy *v1alpha1.AppliedPolicy
	// Standby is the PodMigration of the pod's standby, if that has begun. It is needed in Pending, and while the status delegates to it.
	Standby *v1alpha1.PodMigration
	// Caller is, for a standby, the migration that names it in status.standby.
	Caller *v1alpha1.PodMigration
	// Neighbours are the migrations of the namespace. They are needed once a quota has refused the replacement.
	Neighbours []v1alpha1.PodMigration
	// Twin names another pod that may be running the snapshot's program.
	Twin string
}

// Survey is what was looked up in order to plan an attempt.
type Survey struct {
	// Rival names another PodMigration that is moving the pod.
	Rival string
	// Forerunner names the one that brought the pod, if its old pod is still retiring.
	Forerunner string
	// Volumes holds the PersistentVolume of each of the pod's claims, by claim name.
	Volumes map[string]*corev1.PersistentVolume
	// Sharer is set if another pod uses one of them that attaches to one node at a time.
	Sharer *v1alpha1.Problem
	// Dependent is set if the pod owns something that a live move could not keep.
	Dependent *v1alpha1.Problem
	// Recreate means that the pod is of a Deployment with the Recreate strategy.
	Recreate bool
	// Rollout names a revision that the pod's StatefulSet is about to give it.
	Rollout string
	// Successor is the pod that a deleted pod's controller has made in its place.
	Successor *corev1.Pod
	// Workload is needed at the start.
	Workload *v1alpha1.Workload
	// Moved is the last move of a pod that has left under another name.
	Moved *v1alpha1.PodMigration
	// First is the migration that has asked for this one, to take its pod's name back.
	First *v1alpha1.PodMigration
}

// Leadership is what was looked up of the old pod's leader group. It is needed until the attempt has its turn.
type Leadership struct {
	v1alpha1.LeaderGroupStatus
	// Alone means that the group has no other member.
	Alone bool
	// FollowerHere names another member on the pod's node, and FollowerLeaving one that a migration is taking from it.
	FollowerHere, FollowerLeaving string
}

// Renaming is what was observed of the move out of an interim pod.
type Renaming struct {
	// Migration is the one that the ledger names, if it exists. It is read before any pod.
	Migration *v1alpha1.PodMigration
	// Pod has the name, and has been handed back by that migration.
	Pod *corev1.Pod
}

// UnderWay reports whether that migration exists and is not over.
func (r Renaming) UnderWay() bool { return r.Migration != nil && !r.Migration.Status.Over() }
