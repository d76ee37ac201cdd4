// Package drain carries out NodeDrains. Decide does no I/O; Reconciler does the rest.
package drain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// World is what was observed of a drain that has started.
type World struct {
	Now   time.Time
	Drain *v1alpha1.NodeDrain
	// Stall is how long a move without a deadline may make no progress.
	Stall time.Duration
	// Node is nil if there is none.
	Node *corev1.Node
	// Pods are the node's, as their policies govern them.
	Pods       []corev1.Pod
	Migrations []v1alpha1.PodMigration
	// Claimants are the pods, of those not listed yet, that claim a device of the class that spec.resourceName names.
	Claimants sets.Set[types.UID]
	// Attached names the volumes that no pod of the node has any more. It is needed once no pod remains.
	Attached []string
}

// Decision is the next status, and what to do before it is stored. Both can be repeated.
type Decision struct {
	Status    v1alpha1.NodeDrainStatus
	Moves     []*v1alpha1.PodMigration
	Evictions []Eviction
}

// Eviction is one to ask for. Its answer goes to Decision.Evicted.
type Eviction struct {
	Pod *corev1.Pod
	// GraceSeconds is nil unless the deadline shortens the pod's own.
	GraceSeconds *int64
}

type decider struct {
	World
	Decision
	spec *v1alpha1.NodeDrainSpec
	// moving counts the migrations that take a place, and active the pods that will get further without help.
	moving, active int32
}

// Decide returns the next move. The first only lists the pods, so that none can leave unrecorded.
func Decide(world World) Decision {
	d := &decider{World: world, Decision: Decision{Status: *world.Drain.Status.DeepCopy()}, spec: &world.Drain.Spec}
	selector, err := metav1.LabelSelectorAsSelector(cmp.Or(d.spec.PodSelector, &metav1.LabelSelector{}))
	switch {
	case err != nil:
		d.end(v1alpha1.DrainInvalidSelector, "spec.podSelector is malformed: %v.", err)
	case d.Node == nil:
		d.end(v1alpha1.DrainNodeNotFound, "There is no node %s.", d.spec.NodeName)
	case d.Status.Phase != v1alpha1.PhaseDraining && d.spec.StartTime != nil && d.windowClosed():
		d.end(v1alpha1.DrainWindowClosed, "The window closed before the drain could begin, so node %s was left as it was.", d.spec.NodeName)
	case d.Status.Phase != v1alpha1.PhaseDraining:
		d.Status.Phase, d.Status.StartTime, d.Status.Message = v1alpha1.PhaseDraining, new(metav1.NewTime(d.Now)), "Starting."
		d.list(selector)
	case !d.spec.DryRun && !d.Node.Spec.Unschedulable:
		d.end(v1alpha1.DrainUncordoned, "Node %s was uncordoned.", d.spec.NodeName)
	default:
		d.Status.Remaining = 0
		d.follow()
		d.list(selector)
		for i := range d.Status.Pods {
			d.advance(&d.Status.Pods[i])
		}
		d.conclude()
	}
	return d.Decision
}

// list adds the pods that are new to the status, by priority, but leaders after all others.
func (d *decider) list(selector labels.Selector) {
	pods := slices.SortedFunc(slices.Values(d.Pods), func(a, b corev1.Pod) int {
		return cmp.Or(cmp.Compare(a.Labels[v1alpha1.LabelLeader], b.Labels[v1alpha1.LabelLeader]),
			cmp.Compare(ptr.Deref(b.Spec.Priority, 0), ptr.Deref(a.Spec.Priority, 0)), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	for i := range pods {
		pod := &pods[i]
		switch {
		case !selector.Matches(labels.Set(pod.Labels)) || d.spec.ResourceName != "" && !requests(pod, d.spec.ResourceName) && !d.Claimants.Has(pod.UID):
		case slices.ContainsFunc(d.Status.Pods, func(entry v1alpha1.DrainedPod) bool { return entry.UID == pod.UID }):
		case d.migration(func(m *v1alpha1.PodMigration) bool {
			return !m.Status.Over() && !m.Status.LacksName() && (m.Status.TargetPodUID == pod.UID || replacement.MadeFor(pod, m))
		}) != nil:
			// It is arriving, and will be given up or be a pod like any other.
			if !d.spec.DryRun {
				d.Status.Remaining++
				d.active++
			}
		default:
			d.Status.Pods = append(d.Status.Pods, v1alpha1.DrainedPod{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Outcome: v1alpha1.OutcomeWaiting})
		}
	}
}

func (d *decider) migration(matches func(*v1alpha1.PodMigration) bool) *v1alpha1.PodMigration {
	for i := range d.Migrations {
		if m := &d.Migrations[i]; matches(m) {
			return m
		}
	}
	return nil
}

func (d *decider) windowClosed() bool {
	start := cmp.Or(d.spec.StartTime, d.Status.StartTime)
	return d.spec.WindowSeconds > 0 && !d.spec.DryRun && !d.Now.Before(start.Add(time.Duration(d.spec.WindowSeconds)*time.Second))
}

func (d *decider) conclude() {
	switch remaining := d.Status.Remaining; {
	case d.spec.DryRun && d.active == 0:
		d.end("", "A drain now would end with %s.", d.tally())
	case d.spec.DryRun:
		d.Status.Message = "Checking the pods."
	case remaining == 0 && len(d.Attached) == 0:
		d.end("", "The pods have left: %s.", d.tally())
	case d.spec.Deadline != nil && !d.Now.Before(d.spec.Deadline.Time):
		d.end(v1alpha1.DrainDeadlinePassed, "The deadline passed with %s.", d.tally())
	case remaining == 0:
		d.Status.Message = "Waiting for volumes to be detached: " + strings.Join(d.Attached, ", ") + "."
	case d.active == 0 && d.windowClosed():
		d.end(v1alpha1.DrainWindowClosed, "The window closed with %s.", d.tally())
	case d.active == 0 && d.spec.Deadline == nil:
		d.end(v1alpha1.DrainPodsRemain, "Some pods can neither move nor be evicted: %s.", d.tally())
	default:
		d.Status.Message = "Draining: " + d.tally() + "."
	}
}

func (d *decider) tally() string {
	var outcomes []v1alpha1.Outcome
	counts := map[v1alpha1.Outcome]int{}
	for _, entry := range d.Status.Pods {
		if counts[entry.Outcome]++; counts[entry.Outcome] == 1 {
			outcomes = append(outcomes, entry.Outcome)
		}
	}
	var parts []string
	for _, outcome := range outcomes {
		parts = append(parts, fmt.Sprint(counts[outcome], " ", outcome))
	}
	return cmp.Or(strings.Join(parts, ", "), "no pods")
}

// end fails for a reason, and succeeds without one.
func (d *decider) end(reason v1alpha1.DrainReason, format string, args ...any) {
	d.Status.Phase, d.Status.Reason, d.Status.Message = v1alpha1.PhaseSucceeded, reason, fmt.Sprintf(format, args...)
	if reason != "" {
		d.Status.Phase = v1alpha1.PhaseFailed
	}
	d.Status.CompletionTime = new(metav1.NewTime(d.Now))
}
