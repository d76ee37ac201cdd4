package simulation

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/dispatch"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/source"
	"drover.dev/drover/kubelet-plugin/target"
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

	journal []journal.Record
	// folders holds those of attempts, by number.
	folders map[int32]*folder
	// agent is nil while neither an agent nor its guard is at work.
	agent *agent
}

func (w *world) addNode(name string) {
	n := &node{world: w, name: name, on: true, versions: make([]*v1alpha1.PodMigration, 1, 24), folders: map[int32]*folder{}}
	w.nodes = append(w.nodes, n)
	n.startAgent(0)
}

func (w *world) nodeNamed(name string) *node { return w.nodes[slices.Index(nodeNames, name)] }

func (n *node) online() bool { return n.api.outages == 0 && n.apiCuts == 0 }

// agent is one run of drover-agent. It is the attempt.Cluster and the attempt.Journal of that run.
type agent struct {
	*program
	host       attempt.Host
	dispatcher *dispatch.Dispatcher
	stop       context.CancelFunc
	// guard means that it stands in for a dead agent: it takes up the journal's attempts, and begins no others.
	guard, stopping bool

	watcher *process
	// seen indexes node.versions.
	seen   int
	synced bool
	pods   map[types.UID]*corev1.Pod
	cached signal
}

// startAgent starts one whose first list of PodMigrations is so many versions old.
func (n *node) startAgent(staleness int) {
	a := &agent{program: n.newProgram("the agent on "+n.name, n), seen: max(len(n.versions)-1-staleness, 0), pods: map[types.UID]*corev1.Pod{}, cached: newSignal()}
	n.agent = a
	a.host = attempt.Host{Node: n.name, Journal: a, Watchdog: &guard.Watchdog{}, Ended: func(context.Context, attempt.End) {}, Busy: attempt.NewLock()}
	a.host.Stopping, a.stop = context.WithCancel(context.Background())
	a.dispatcher = &dispatch.Dispatcher{Cluster: a, Journal: a, Source: source.Source{Host: a.host, Machine: machine{a}}, Target: target.New(a.host, machine{a})}

	watch := chore{"update the agent's cache", a.watch}
	a.watcher = n.daemon("the watch on "+n.name, func() chore {
		if n.online() && a.behind() {
			return watch
		}
		return chore{}
	})
	a.watcher.program, a.watcher.node = a.program, n
	records := slices.Clone(n.journal)
	a.soon(func() { a.dispatcher.Recover(a.lifetime, records) })
}

func (a *agent) kill() {
	a.node.agent = nil
	a.program.kill()
}

// beginStop calls exit when the agent has done what it does on SIGTERM.
func (a *agent) beginStop(exit func()) {
	a.stopping = true
	a.soon(a.stop)
	waiting, free := context.WithCancel(a.lifetime)
	a.start(func() {
		defer a.host.Busy.Take()()
		free()
		<-a.lifetime.Done()
	})
	a.start(func() {
		sleep(waiting, stopPatience)
		_ = a.change("exit", exit)
	})
}

func (a *agent) behind() bool {
	return !a.synced || a.seen < len(a.node.versions)-1 ||
		slices.ContainsFunc(a.world.pods, func(p *pod) bool { return p.node == a.node && a.pods[p.uid] != p.object })
}

func (a *agent) watch() {
	if a.synced {
		a.seen = len(a.node.versions) - 1
	}
	a.synced = true
	for _, p := range a.world.pods {
		if p.node == a.node {
			a.pods[p.uid] = p.object
		}
	}
	a.cached.raise(a.world)
	for _, role := range []attempt.Role{attempt.Source, attempt.Target} {
		if m := a.Migration(role, migrationName); m != nil && !a.guard {
			a.soon(func() { a.dispatcher.Observe(a.lifetime, role, m) })
		}
	}
}

func (a *agent) API() client.Client { return apiClient{program: a.program} }

func (a *agent) Migration(role attempt.Role, _ types.NamespacedName) *v1alpha1.PodMigration {
	m := a.node.versions[a.seen]
	if !a.synced || m == nil || role == attempt.Source && m.Status.SourceNode != a.node.name || role == attempt.Target && m.Status.TargetNode != a.node.name {
		return nil
	}
	return m
}

func (a *agent) Pod(_, _ string, uid types.UID) *corev1.Pod { return a.pods[uid] }

func (a *agent) Await(ctx context.Context, done func() bool) error {
	for !a.synced || !done() {
		select {
		case <-a.cached.changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (a *agent) Put(record journal.Record) error {
	action := fmt.Sprint("record ", record.Source, record.Target)
	if record.CleanedUp {
		action += " and cleaned up"
	}
	return a.do(action, fails|unanswered, func() error {
		a.node.forget(record.Attempt)
		a.node.journal = append(a.node.journal, record)
		a.noteRecord(record)
		return nil
	})
}

func (a *agent) Delete(key journal.Key) error {
	return a.change("forget the attempt", func() { a.node.forget(key) })
}

func (n *node) forget(key journal.Key) {
	n.journal = slices.DeleteFunc(n.journal, func(r journal.Record) bool { return r.Attempt == key })
}

// machine is the agent's source.Machine and target.Machine.
type machine struct{ *agent }

// located is a pod as a record knows it.
type located struct {
	*pod
	as journal.Pod
}

func (w *world) locate(as journal.Pod) located {
	return located{w.pods[slices.IndexFunc(w.pods, func(p *pod) bool { return p.uid == as.UID })], as}
}

// shim returns the pod's sandbox if it is still the recorded one. Otherwise what is done to the result is lost.
func (l located) shim() *sandbox {
	if l.id == 0 || l.as.Sandbox != l.describe().Sandbox {
		return &sandbox{}
	}
	return &l.sandbox
}

// missing names the recorded containers that have ended.
func (l located) missing() (names []string) {
	now := l.describe().Containers
	for _, c := range l.as.Containers {
		if !slices.Contains(now, c) {
			names = append(names, c.Name)
		}
	}
	return names
}

func imagesOf(pod journal.Pod) map[string]string {
	images := map[string]string{}
	for _, c := range pod.Containers {
		images[c.Name] = c.ImageID
	}
	return images
}
