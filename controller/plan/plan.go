// Package plan decides what the controller does next about a PodMigration. It
// does no I/O and reads no clock: a World goes in, and a Decision comes out.
package plan

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
}

// Survey is what was looked up in order to plan an attempt.
type Survey struct {
	// Rival names another PodMigration that is moving the pod.
	Rival string
	// Volumes holds the PersistentVolume of each of the pod's claims, by claim name.
	Volumes map[string]*corev1.PersistentVolume
	// Sharer is set if another pod uses one of them that attaches to one node at a time.
	Sharer *v1alpha1.Problem
	// Recreate means that the pod is of a Deployment with the Recreate strategy.
	Recreate bool
	// Rollout names a revision that the pod's StatefulSet is about to give it.
	Rollout string
	// Successor is the pod that a deleted pod's controller has made in its place.
	Successor *corev1.Pod
}

// Decision is the next status and the next action. The status must be stored
// first, and only over the version of the PodMigration that it was derived from.
type Decision struct {
	Status v1alpha1.PodMigrationStatus
	Action Action
	// Pod is what Propose, CreateReplacement and RecordTemplate send.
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
	// OpenGate opens the replacement's readiness gate.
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
	// ForceVacate removes those two without waiting for their nodes.
	ForceVacate Action = "ForceVacate"
)

// Decide returns the next move. A migration that is not a dry run must have its finalizer.
func Decide(world World) Decision {
	d := newDecider(world)
	d.noteProgress()
	d.noteDeletion()
	switch d.status.Phase {
	case "":
		d.start()
	case v1alpha1.PhasePending:
		d.pending()
	case v1alpha1.PhasePreflight:
		d.preflight()
	case v1alpha1.PhaseQueued:
		d.queued()
	case v1alpha1.PhaseScheduling:
		d.scheduling()
	case v1alpha1.PhaseParking:
		d.parking()
	case v1alpha1.PhaseCopying:
		d.copying()
	case v1alpha1.PhaseReplacing:
		d.replacing()
	case v1alpha1.PhaseRestoring:
		d.restoring()
	case v1alpha1.PhaseHandingOff:
		d.handingOff()
	case v1alpha1.PhaseUndoing:
		d.undoing()
	case v1alpha1.PhaseFinishing:
		d.finishing()
	}
	return d.decision()
}

// Stalled returns the next move when a request to the API server failed, so
// that the status says what is awaited, and the deadline still holds.
func Stalled(migration *v1alpha1.PodMigration, now time.Time, err error) Decision {
	d := newDecider(World{Now: now, Migration: migration})
	cause := v1alpha1.Problemf("", "%v", err).Message
	if d.status.Phase == v1alpha1.PhasePending && d.cancelledOrLate("a request that keeps failing: "+cause) {
		return d.decision()
	}
	d.sayf("Retrying a request that failed: %s", cause)
	return d.decision()
}

// decider builds one Decision.
type decider struct {
	World
	status *v1alpha1.PodMigrationStatus
	ledger *v1alpha1.Ledger
	action Action
	pod    *corev1.Pod
}

func newDecider(world World) *decider {
	// The replacement's name derives from the status, so the copy holds the new one.
	world.Migration = world.Migration.DeepCopy()
	return &decider{World: world, status: &world.Migration.Status, ledger: &world.Migration.Status.Ledger}
}

func (d *decider) decision() Decision {
	d.followProgress()
	return Decision{Status: *d.status, Action: d.action, Pod: d.pod}
}

func (d *decider) live() bool { return d.status.Strategy == v1alpha1.StrategyLive }

func (d *decider) enter(phase v1alpha1.Phase) {
	d.status.Phase, d.ledger.Unplaced = phase, false
	d.step("")
}

func (d *decider) step(step v1alpha1.Step) {
	d.ledger.Step, d.ledger.Since = step, metav1.NewMicroTime(d.Now)
}

// waited reports whether the phase, or its step, has lasted so long.
func (d *decider) waited(duration time.Duration) bool {
	return !d.Now.Before(d.ledger.Since.Add(duration))
}

// sayf sets the message. After a fallback, that begins with why the move is not live.
func (d *decider) sayf(format string, args ...any) {
	d.status.Message = fmt.Sprintf(format, args...)
	if len(d.status.Problems) > 0 {
		d.status.Message = strings.TrimSpace(d.status.Problems[0].Explain() + " " + d.status.Message)
	}
}
