package simulation

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/plan"
	"drover.dev/drover/controller/replica"
)

// reconciler is the controller's.
type reconciler struct {
	*process
	migration *v1alpha1.PodMigration
	version   int
}

func (w *world) startController() {
	w.controller = w.spawn("the controller", func(p *process) {
		r := &reconciler{process: p}
		// It looks at the clock ever less often, to keep schedules short.
		for tick := time.Second; ; {
			changes := w.api.changes
			if r.request("read the PodMigration", fails, r.read) {
				if r.migration == nil || r.migration.Status.Phase.Final() && len(r.migration.Finalizers) == 0 {
					return
				}
				r.advance()
			}
			if tick = min(2*tick, time.Minute); r.await("wake up", tick, func() bool { return w.api.changes != changes }) {
				tick = time.Second
			}
		}
	})
}

func (r *reconciler) read() bool {
	r.migration, r.version = r.api.migration, r.api.version
	return true
}

// write changes the PodMigration if it is still as it was read.
func (r *reconciler) write(action string, change func(*v1alpha1.PodMigration)) bool {
	return r.request(action, fails|unanswered, func() bool {
		if r.api.version != r.version {
			return false
		}
		r.changeMigration(change)
		return r.read()
	})
}

func (r *reconciler) advance() {
	if r.migration.Status.Phase.Final() {
		r.write("remove the finalizer", func(m *v1alpha1.PodMigration) { m.Finalizers = nil })
		return
	}
	if len(r.migration.Finalizers) == 0 &&
		!r.write("add the finalizer", func(m *v1alpha1.PodMigration) { m.Finalizers = []string{v1alpha1.Finalizer} }) {
		return
	}
	world := plan.World{Now: r.time(), Migration: r.migration}
	if !r.request("read the pods", fails, func() bool { r.observe(&world); return true }) {
		return
	}
	for decision, more := r.variant.decide(world), true; more && r.store(&decision.Status); {
		world.Migration = r.migration
		decision, more = r.act(&world, &decision)
	}
}

func (r *reconciler) observe(world *plan.World) {
	status := &r.migration.Status
	world.Source, world.Cluster = r.old().object, r.api.cluster
	if r.crowds > 0 {
		world.Wait = problem(v1alpha1.ReasonTargetBusy)
	}
	p, previous := r.podNamed(status.TargetPod), status.Ledger.Sequence.PreviousPodUID
	switch world.Template = r.api.template; {
	case p == nil:
	case p.uid == previous:
		world.Previous = p.object
	case status.TargetPodUID == p.uid || status.TargetPodUID == "" && p.ownedByMigration():
		world.Replacement = p.object
	}
}

var entering = map[v1alpha1.Phase]string{}

func init() {
	for _, phase := range []v1alpha1.Phase{
		v1alpha1.PhasePending, v1alpha1.PhasePreflight, v1alpha1.PhaseQueued, v1alpha1.PhaseScheduling, v1alpha1.PhaseParking, v1alpha1.PhaseCopying,
		v1alpha1.PhaseReplacing, v1alpha1.PhaseRestoring, v1alpha1.PhaseHandingOff, v1alpha1.PhaseFinishing, v1alpha1.PhaseUndoing, v1alpha1.PhaseSucceeded, v1alpha1.PhaseFailed,
	} {
		entering[phase] = "store a status with the phase " + string(phase)
	}
}

func (r *reconciler) store(status *v1alpha1.PodMigrationStatus) bool {
	return sameStatus(&r.migration.Status, status) ||
		r.write(entering[status.Phase], func(m *v1alpha1.PodMigration) { m.Status = *status })
}

// sameStatus stands in for a deep comparison, which would take most of the time. It
// leaves out the fields that change only with the step or the message.
func sameStatus(a, b *v1alpha1.PodMigrationStatus) bool {
	return a.Phase == b.Phase && a.Attempt == b.Attempt && a.Strategy == b.Strategy && a.Reason == b.Reason && a.Message == b.Message &&
		a.TargetNode == b.TargetNode && a.TargetPodUID == b.TargetPodUID && a.TargetOutOfService == b.TargetOutOfService &&
		a.Ledger.Step == b.Ledger.Step && a.Ledger.Since.Equal(&b.Ledger.Since) && a.Ledger.Order == b.Ledger.Order &&
		a.HeldCopy == b.HeldCopy && a.Ledger.DeletedByOther == b.Ledger.DeletedByOther && a.Ledger.Sequence.Template == b.Ledger.Sequence.Template &&
		a.Ledger.SourceUnready == b.Ledger.SourceUnready && len(a.Ledger.Owners) == len(b.Ledger.Owners)
}

// act returns the decision that follows from the answer, if there is one.
func (r *reconciler) act(world *plan.World, decision *plan.Decision) (plan.Decision, bool) {
	status := &world.Migration.Status
	live := status.Strategy == v1alpha1.StrategyLive
	old, replacement := r.old(), r.podNamed(status.TargetPod)
	switch decision.Action {
	case plan.None:
	case plan.Propose:
		if r.request("propose a replacement", fails, func() bool { return true }) {
			return plan.Admitted(*world, decision.Pod, decision.Pod), true
		}
	case plan.CreateReplacement:
		if r.request("create the replacement", fails|unanswered, func() bool { return r.createPod(decision.Pod) != nil }) {
			return plan.Admitted(*world, decision.Pod, decision.Pod), true
		}
	case plan.DeleteReplacement:
		grace := defaultGrace
		if live {
			grace = time.Second
		}
		r.delete("delete the replacement", replacement, grace)
	case plan.OpenGate:
		r.patch("open the gate", replacement, func(pod *corev1.Pod) {
			pod.Status.Conditions = append(slices.Clone(pod.Status.Conditions), corev1.PodCondition{Type: v1alpha1.ReadinessGate, Status: corev1.ConditionTrue})
		})
	case plan.SwapOwners:
		if world.Source == nil || metav1.IsControlledBy(world.Source, world.Migration) ||
			r.patch("release the old pod", old, func(pod *corev1.Pod) { pod.OwnerReferences = []metav1.OwnerReference{replica.Owner(world.Migration)} }) {
			r.patch("give the replacement to the owners", replacement, func(pod *corev1.Pod) { pod.OwnerReferences = status.Ledger.Owners })
		}
	case plan.FindServices:
		return plan.Leave(*world, world.Source.Labels), true
	case plan.LeaveServices:
		r.patch("take the old pod out of its Services", old, func(pod *corev1.Pod) { pod.Labels = nil })
	case plan.ReturnSource:
		if world.Replacement == nil || r.delete("delete the replacement", replacement, defaultGrace) {
			r.patch("return the old pod", old, func(pod *corev1.Pod) {
				if pod.OwnerReferences = status.Ledger.Owners; status.Ledger.Labels != nil {
					pod.Labels = status.Ledger.Labels
				}
			})
		}
	case plan.DeleteSource:
		r.retired = true
		r.delete("delete the old pod", old, defaultGrace)
	case plan.RecordTemplate:
		if r.request("record the template", fails|unanswered, func() bool { r.api.template = decision.Pod; return true }) {
			return plan.Recorded(*world, "template"), true
		}
	case plan.Vacate:
		r.delete("delete the earlier replacement", replacement, time.Second)
	case plan.ForceVacate:
		_ = r.delete("remove the old pod", old, 0) && r.delete("remove the earlier replacement", replacement, 0)
	case plan.StartReplacement:
		r.annotate("start the replacement", replacement, func(all map[string]string) { all[v1alpha1.AnnotationStart] = replica.Started })
	case plan.TidyReplacement:
		r.annotate("tidy the replacement", replacement, func(all map[string]string) { delete(all, v1alpha1.AnnotationAwaitRestore) })
	default:
		panic("the simulation lacks the action " + decision.Action)
	}
	return plan.Decision{}, false
}

func (r *reconciler) patch(action string, p *pod, change func(*corev1.Pod)) bool {
	return r.request(action, fails|unanswered, func() bool { p.change(change); return true })
}

func (r *reconciler) annotate(action string, p *pod, change func(map[string]string)) {
	r.patch(action, p, func(pod *corev1.Pod) {
		all := map[string]string{}
		maps.Copy(all, pod.Annotations)
		change(all)
		pod.Annotations = all
	})
}

func (r *reconciler) delete(action string, p *pod, grace time.Duration) bool {
	return r.request(action, fails|unanswered, func() bool { p.delete(grace); return true })
}
