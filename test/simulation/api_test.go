package simulation

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const migrationUID = "migration"

// api is the API server. Its objects are replaced and never changed, so a reader
// that keeps one has a stale read.
type api struct {
	// outages counts the faults that keep it down.
	outages int
	// migration is nil once it is gone.
	migration *v1alpha1.PodMigration
	// version is the PodMigration's resource version. changes counts the writes to any object.
	version, changes int
	cluster          preflight.Cluster
	// template is what the ControllerRevision holds.
	template *corev1.Pod
}

var nodeNames = []string{"node1", "node2", "node3"}

var healthyCluster = func() preflight.Cluster {
	cluster := preflight.Cluster{Nodes: map[string]*corev1.Node{}, Agents: map[string]*v1alpha1.MigrationNode{}}
	for _, name := range nodeNames {
		cluster.Nodes[name] = &corev1.Node{Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}}
		cluster.Agents[name] = &v1alpha1.MigrationNode{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     v1alpha1.MigrationNodeStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}}},
		}
	}
	return cluster
}()

func (w *world) createCluster() {
	w.api.cluster = healthyCluster
	for _, name := range nodeNames {
		w.addNode(name)
	}
	w.createOldPod()
	w.storeMigration(&v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Name: "move", UID: migrationUID},
		Spec:       v1alpha1.PodMigrationSpec{PodName: w.old().name, Strategy: w.strategy, TargetNode: w.targetNode, TimeoutSeconds: timeoutSeconds, AllowRestart: w.evicted},
	})
	w.daemon("Kubernetes", w.controlPlaneChores)
}

// changeMigration applies a change to a copy of the PodMigration, which must exist.
func (w *world) changeMigration(change func(*v1alpha1.PodMigration)) {
	m := *w.api.migration
	change(&m)
	w.storeMigration(&m)
}

func (w *world) storeMigration(m *v1alpha1.PodMigration) {
	w.status = &m.Status
	if m.DeletionTimestamp != nil && len(m.Finalizers) == 0 {
		m = nil
	}
	w.api.migration = m
	w.api.version++
	w.api.changes++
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
	p.object = object
	p.api.changes++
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
		if p.name == name {
			return p
		}
	}
	return nil
}

// taint declares a node out of service.
func (w *world) taint(n *node) {
	n.tainted = true
	w.api.cluster.Nodes = maps.Clone(w.api.cluster.Nodes)
	w.api.cluster.Nodes[n.name] = &corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}}}
	w.api.changes++
}

// controlPlaneChores are those of the scheduler and the two garbage collectors.
func (w *world) controlPlaneChores() chore {
	if w.api.outages > 0 {
		return chore{}
	}
	for _, p := range w.pods {
		switch {
		case p.object == nil:
		case p.node != nil && p.node.tainted:
			return chore{"remove a pod of the lost node", func() { p.delete(0) }}
		case w.api.migration == nil && !p.deleted() && p.ownedByMigration():
			return chore{"collect a pod that the PodMigration owned", func() { p.delete(defaultGrace) }}
		case p.node == nil && len(p.object.Status.Conditions) == 0:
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
	for _, n := range p.nodes[1:] {
		if !n.tainted && (p.targetNode == "" || p.targetNode == n.name) {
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

// request has the API server do something for the process, and reports whether
// the process learns that it did.
//
// A request is late only if it is a report: an agent cancels those in flight. Any
// other takes effect before it fails, or not at all.
func (p *process) request(action string, risks mishap, do func() bool) bool {
	fate := p.try(action, risks)
	switch {
	case p.api.outages > 0 || p.node != nil && p.node.apiCuts > 0 || fate == fails:
		return false
	case fate == late:
		p.after(p.delay, "a late request arrives: "+action, func() { _ = p.api.outages == 0 && do() })
		return false
	}
	return do() && fate != unanswered
}
