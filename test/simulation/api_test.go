package simulation

import (
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"drover.dev/drover/api/v1alpha1"
)

const migrationUID = "migration"

// migrationName is one that a standby may have too.
var migrationName = types.NamespacedName{Name: v1alpha1.StandbyName(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "app", UID: "pod-0"}})}

// api is the API server. Its objects are replaced and never changed, so a reader
// that keeps one has a stale read.
type api struct {
	// outages counts the faults that keep it down.
	outages int
	// migration is nil once it is gone.
	migration *v1alpha1.PodMigration
	// caller stands for a migration that calls a standby. Nothing reconciles it.
	caller   *v1alpha1.PodMigration
	template *appsv1.ControllerRevision
	// snapshot is the latest.
	snapshot *v1alpha1.PodSnapshot
	// version is the latest resource version.
	version int
	signal
}

var nodeNames = []string{"node1", "node2", "node3"}

func (w *world) createCluster() {
	w.api.signal, w.bucket = newSignal(), map[string]passes{}
	for _, name := range nodeNames {
		w.addNode(name)
	}
	w.createOldPod()
	w.storeMigration(&v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Name: migrationName.Name, UID: migrationUID, CreationTimestamp: metav1.NewTime(w.time())},
		Spec:       v1alpha1.PodMigrationSpec{PodName: w.old().name, TargetNode: w.targetNode, TimeoutSeconds: timeoutSeconds, KeepName: new(false), AllowRestart: w.evicted, Store: w.store, Standby: w.standby, Terms: v1alpha1.Terms{Strategy: w.strategy}},
	})
	w.daemon("Kubernetes", w.controlPlaneChores)
	w.daemon("the user", w.userChores)
	if w.standby != "" {
		w.daemon("fate", w.standbyChores).stalled = standingTime
	}
}

// noteChange returns a new resource version.
func (w *world) noteChange() string {
	w.api.version++
	w.api.raise(w)
	return strconv.Itoa(w.api.version)
}

// changeMigration applies a change to a copy of the PodMigration, which must exist.
func (w *world) changeMigration(change func(*v1alpha1.PodMigration)) {
	m := *w.api.migration
	change(&m)
	w.storeMigration(&m)
}

func (w *world) storeMigration(m *v1alpha1.PodMigration) {
	w.status, m.ResourceVersion = &m.Status, w.noteChange()
	if m.DeletionTimestamp != nil && len(m.Finalizers) == 0 {
		m = nil
	}
	w.api.migration = m
	for _, n := range w.nodes {
		// Each node watches with a field selector.
		if m != nil && (m.Status.SourceNode == n.name || m.Status.TargetNode == n.name) {
			n.versions = append(n.versions, m)
		} else if n.versions[len(n.versions)-1] != nil {
			n.versions = append(n.versions, nil)
		}
	}
}

// deleteMigration is a user's kubectl delete.
func (w *world) deleteMigration() {
	w.changeMigration(func(m *v1alpha1.PodMigration) { m.DeletionTimestamp = new(metav1.NewTime(w.time())) })
}

// change applies a change to a copy of the pod's object, if it exists. The change
// must clone any map or slice that it writes to.
func (p *pod) change(change func(*corev1.Pod)) {
	if p.object != nil {
		object := *p.object
		change(&object)
		p.store(&object)
	}
}

func (p *pod) store(object *corev1.Pod) {
	if version := p.noteChange(); object != nil {
		object.ResourceVersion = version
	}
	p.object = object
}

func (p *pod) deleted() bool { return p.object == nil || p.object.DeletionTimestamp != nil }

func (p *pod) delete(grace time.Duration) {
	switch {
	case p.node == nil || grace == 0:
		p.store(nil)
	case !p.deleted():
		p.change(func(object *corev1.Pod) {
			object.DeletionTimestamp, object.DeletionGracePeriodSeconds = new(metav1.NewTime(p.time().Add(grace))), new(int64(grace.Seconds()))
		})
	}
}

func (w *world) podNamed(name string) *pod {
	for _, p := range slices.Backward(w.pods) {
		if p.name == name && p.object != nil {
			return p
		}
	}
	return nil
}

// taint declares a node out of service.
func (w *world) taint(n *node) {
	n.tainted = true
	w.noteChange()
}

// controlPlaneChores are those of the scheduler and the two garbage collectors.
func (w *world) controlPlaneChores() chore {
	if w.api.outages > 0 {
		return chore{}
	}
	if w.api.migration == nil && w.api.template != nil {
		return chore{"collect the template", func() { w.api.template = nil }}
	}
	if w.dependentIsOrphan() {
		return chore{"collect what the pod owned", func() { w.dependentOwner = "" }}
	}
	for _, p := range w.pods {
		switch {
		case p.object == nil:
		case p.node != nil && p.node.tainted:
			return chore{"remove a pod of the lost node", func() { p.delete(0) }}
		case w.api.migration == nil && !p.deleted() && p.ownedByMigration():
			return chore{"collect a pod that the PodMigration owned", func() { p.delete(defaultGrace) }}
		case p.node == nil && len(p.object.Status.Conditions)+len(p.object.Spec.SchedulingGates) == 0:
			return chore{"schedule the replacement", p.schedule}
		}
	}
	return chore{}
}

func (p *pod) ownedByMigration() bool {
	return p.object != nil && len(p.object.OwnerReferences) > 0 && p.object.OwnerReferences[0].UID == migrationUID
}

func (p *pod) schedule() {
	scheduled := corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable}
	for _, n := range slices.Concat(p.nodes[1:], p.nodes[:1]) {
		if fits, _ := nodeaffinity.GetRequiredNodeAffinity(p.object).Match(n.object()); fits && !n.tainted {
			scheduled = corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(p.time())}
			p.bind(n)
			break
		}
	}
	p.change(func(object *corev1.Pod) {
		object.Status.Conditions = []corev1.PodCondition{scheduled}
		if p.node != nil {
			object.Spec.NodeName = p.node.name
		}
	})
}

func (n *node) object() *corev1.Node {
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: map[string]string{v1alpha1.LabelNode: n.name}}}
	if n.tainted {
		object.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
	} else {
		object.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	}
	return object
}

func (n *node) published() *v1alpha1.MigrationNode {
	return &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: n.name}, Status: v1alpha1.MigrationNodeStatus{
		Address: n.name, Protocol: v1alpha1.OwnProtocol(), Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
	}}
}
