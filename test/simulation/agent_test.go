package simulation

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/orders"
)

const stopPatience = 10 * time.Second

// node is a machine, with what outlasts its agent.
type node struct {
	*world
	name                  string
	on, tainted, rebooted bool
	// apiCuts and linkCuts count the faults that keep it from the API server and from other nodes.
	apiCuts, linkCuts int
	// versions is what a watch from this node is sent. nil stands for a removal.
	versions []*v1alpha1.PodMigration

	journal []record
	// staging lists the attempts that have a folder.
	staging []int32
	// checkpoint is what a source has salvaged.
	checkpoint *snapshot
	// agent is nil while neither an agent nor its guard is at work.
	agent *agent
}

// record is journal.Record.
type record struct {
	attempt int32
	pod     *pod
	// sandbox is 0 until a replacement's is known.
	sandbox int
	// restarts tells the container that is being moved from a later one.
	restarts           int32
	peer               *node
	source             commit.SourceState
	target             commit.TargetState
	problem            *v1alpha1.Problem
	deleted, cleanedUp bool
	// stored means that the target restores from a checkpoint.
	stored bool
}

// shim returns the pod's sandbox if it is still the recorded one. Otherwise what
// is done to the result is lost, as tellShim loses it.
func (r *record) shim() *sandbox {
	if r.sandbox == 0 || r.pod.id != r.sandbox {
		return &sandbox{}
	}
	return &r.pod.sandbox
}

func (w *world) addNode(name string) {
	n := &node{world: w, name: name, on: true, versions: make([]*v1alpha1.PodMigration, 1, 24)}
	w.nodes = append(w.nodes, n)
	n.startAgent(0)
}

func (w *world) nodeNamed(name string) *node { return w.nodes[slices.Index(nodeNames, name)] }

func (n *node) online() bool { return n.api.outages == 0 && n.apiCuts == 0 }

func (n *node) forget(attempt int32) {
	n.journal = slices.DeleteFunc(n.journal, func(r record) bool { return r.attempt == attempt })
}

// put is journal.Put.
func (p *process) put(action string, r record) bool {
	fate := p.try(action, fails|unanswered)
	if fate != fails {
		p.node.forget(r.attempt)
		p.node.journal = append(p.node.journal, r)
	}
	return fate == 0
}

func (n *node) stage(attempt int32) {
	if !slices.Contains(n.staging, attempt) {
		n.staging = append(n.staging, attempt)
	}
}

func (n *node) unstage(attempt int32) {
	n.staging = slices.DeleteFunc(n.staging, func(other int32) bool { return other == attempt })
}

// agent is one run of drover-agent.
type agent struct {
	*node
	// guard means that it stands in for a dead agent: it takes up the journal's attempts, and begins no others.
	guard   bool
	watcher *process
	// seen indexes node.versions.
	seen    int
	synced  bool
	working []int32
	targets []*target

	stopping bool
	moving   int
}

// startAgent starts one whose first list of PodMigrations is so many versions old.
func (n *node) startAgent(staleness int) {
	a := &agent{node: n, seen: max(len(n.versions)-1-staleness, 0)}
	n.agent = a
	watch := chore{"update the agent's cache", a.watch}
	a.watcher = a.own(n.daemon("the watch on "+n.name, func() chore {
		if n.online() && a.behind() {
			return watch
		}
		return chore{}
	}))
	for _, r := range n.journal {
		if r.source != "" {
			a.work("the source", r.attempt, func(p *process) { a.recoverSource(p, r) })
		} else {
			a.work("the target", r.attempt, func(p *process) { a.recoverTarget(p, r) })
		}
	}
}

func (a *agent) own(p *process) *process {
	p.agent, p.node = a, a.node
	return p
}

func (a *agent) kill() {
	a.agent = nil
	for _, p := range a.processes {
		if p.agent == a {
			p.kill()
		}
	}
}

func (a *agent) behind() bool {
	return !a.synced || a.seen < len(a.versions)-1 ||
		slices.ContainsFunc(a.pods, func(p *pod) bool { return p.node == a.node && p.cached != p.object })
}

func (a *agent) watch() {
	if a.synced {
		a.seen = len(a.versions) - 1
	}
	a.synced = true
	for _, p := range a.pods {
		if p.node == a.node {
			p.cached = p.object
		}
	}
	a.observe(a.latest())
}

func (a *agent) latest() *v1alpha1.PodMigration {
	if !a.synced {
		return nil
	}
	return a.versions[a.seen]
}

func (a *agent) current(attempt int32) *v1alpha1.PodMigration {
	if m := a.latest(); orders.Running(m, attempt) {
		return m
	}
	return nil
}

func (a *agent) cachedPod(p *pod) *corev1.Pod {
	if !a.synced {
		return nil
	}
	return p.cached
}

func (a *agent) observe(m *v1alpha1.PodMigration) {
	if a.guard || a.stopping || m == nil || m.Status.Phase.Final() || m.Status.Phase == v1alpha1.PhasePending || m.Status.Strategy != v1alpha1.StrategyLive {
		return
	}
	switch attempt := m.Status.Attempt; {
	case slices.Contains(a.working, attempt):
	case m.Status.SourceNode == a.name && m.Status.Checkpoint == nil:
		a.work("the source", attempt, func(p *process) { a.serveSource(p, attempt) })
	case m.Status.TargetNode == a.name && m.Status.TargetPodUID != "":
		a.work("the target", attempt, func(p *process) { a.serveTarget(p, attempt) })
	}
}

func (a *agent) work(actor string, attempt int32, serve func(*process)) {
	a.working = append(a.working, attempt)
	a.own(a.spawn(actor, func(p *process) {
		serve(p)
		p.forever(func() bool {
			p.await("see that the attempt is over", 0, func() bool { return a.synced && a.current(attempt) == nil })
			return p.confirmOver(attempt)
		})
		a.targets = slices.DeleteFunc(a.targets, func(t *target) bool { return t.record.attempt == attempt })
		p.step("forget the attempt")
		a.forget(attempt)
		a.working = slices.DeleteFunc(a.working, func(other int32) bool { return other == attempt })
	}))
}

func (p *process) confirmOver(attempt int32) bool {
	return p.request("confirm that the attempt is over", fails, func() bool { return !orders.Running(p.api.migration, attempt) })
}

// publishOnce is cluster.PublishOnce. set returns false if the CRD's rules refuse the report.
func (p *process) publishOnce(action string, attempt int32, set func(*v1alpha1.PodMigrationStatus) bool) bool {
	return p.request(action, fails|unanswered|late, func() bool {
		if p.api.migration == nil || p.api.migration.Status.Attempt != attempt {
			return false
		}
		m := *p.api.migration
		accepted := set(&m.Status)
		if accepted {
			p.storeMigration(&m)
		}
		return accepted
	})
}

func (p *process) publish(action string, attempt int32, set func(*v1alpha1.PodMigrationStatus) bool) {
	p.forever(func() bool { return p.publishOnce(action, attempt, set) || p.confirmOver(attempt) })
}

func (a *agent) restarted() *v1alpha1.Problem {
	return &v1alpha1.Problem{Reason: v1alpha1.ReasonAgentRestarted}
}

// plan is agent.Plan. The shim asks again while the answer is undecided.
func (a *agent) plan(p *pod) shimMode {
	if a == nil || !a.online() || p.object == nil {
		return undecided
	}
	for _, t := range a.targets {
		switch {
		case t.record.pod != p:
		case t.record.target == commit.TargetResumed && t.decided:
			return ordinary
		case t.shielded || t.decided:
			return parking
		default:
			return undecided
		}
	}
	switch owner := metav1.GetControllerOfNoCopy(p.object); {
	case owner != nil && owner.Kind == "PodMigration":
		return undecided
	case a.api.migration != nil && a.status.TargetPodUID == p.uid && a.status.Phase != v1alpha1.PhaseSucceeded:
		return undecided
	}
	return ordinary
}
