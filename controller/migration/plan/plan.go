// Package plan decides what the controller does next about a PodMigration. It
// does no I/O and reads no clock: a World goes in, and a Decision comes out.
package plan

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const (
	// maxAttempts bounds the attempts of each strategy that may end in a fault.
	maxAttempts = 3
	// patience bounds each wait that a dead node or agent could make endless.
	patience = 30 * time.Second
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
	// First is the migration that has asked for this one, to take its pod's name back.
	First *v1alpha1.PodMigration
}

// Decision is the next status and the next action. The status must be stored
// first, and only over the version of the PodMigration that it was derived from.
type Decision struct {
	Status v1alpha1.PodMigrationStatus
	Action Action
	// Pod is what Propose, CreateReplacement, RecordTemplate and OpenSnapshot send.
	Pod *corev1.Pod
}

// Action is something done to the pods. Each can be repeated.
type Action string

const (
	// None waits for the world to change.
	None Action = ""
	// Propose creates the replacement as a dry run.
	Propose Action = "Propose"
	// CreateReplacement creates it.
	CreateReplacement Action = "CreateReplacement"
	// DeleteReplacement deletes a replacement that can no longer take over.
	DeleteReplacement Action = "DeleteReplacement"
	// WithholdLabels hides a replacement that has its node from those who would take it for the pod.
	WithholdLabels Action = "WithholdLabels"
	// OpenGate gives the replacement its labels back, and opens its readiness gate.
	OpenGate Action = "OpenGate"
	// SwapOwners takes the old pod from its owners and gives them the replacement.
	SwapOwners Action = "SwapOwners"
	// LeaveServices takes the ledger's labels off the old pod.
	LeaveServices Action = "LeaveServices"
	// FindServices looks up which labels those are.
	FindServices Action = "FindServices"
	// ReturnSource undoes SwapOwners and LeaveServices for the old pod.
	ReturnSource Action = "ReturnSource"
	// DeleteSource deletes the old pod.
	DeleteSource Action = "DeleteSource"
	// StartReplacement ends the hold on a replacement that waited for the old pod to stop.
	StartReplacement Action = "StartReplacement"
	// TidyReplacement removes the annotations that only the move needed.
	TidyReplacement Action = "TidyReplacement"
	// RecordTemplate stores the spec of a sequential move's replacement.
	RecordTemplate Action = "RecordTemplate"
	// Vacate takes the old pod from its owners, and deletes it and the previous one.
	Vacate Action = "Vacate"
	// ForceVacate is Vacate without the wait for their nodes.
	ForceVacate Action = "ForceVacate"
	// Lodge gives an interim pod what the old pod owns, and takes that from its owners.
	Lodge Action = "Lodge"
	// CreateRename creates the migration that Rename returns.
	CreateRename Action = "CreateRename"
	// DeleteRename deletes one that has failed.
	DeleteRename Action = "DeleteRename"
	// OpenSnapshot creates the PodSnapshot with its template, and lets the source write it.
	OpenSnapshot Action = "OpenSnapshot"
	// VerifySnapshot finds it in the store.
	VerifySnapshot Action = "VerifySnapshot"
	// KeepSnapshot marks it ready.
	KeepSnapshot Action = "KeepSnapshot"
	// GrantSnapshot lets the replacement's node read it.
	GrantSnapshot Action = "GrantSnapshot"
	// Lend gives a replacement that has no node to the old pod's owners.
	Lend Action = "Lend"
	// Reclaim takes it back.
	Reclaim Action = "Reclaim"
	// Ungate lets the scheduler place a suspended pod.
	Ungate Action = "Ungate"
)
