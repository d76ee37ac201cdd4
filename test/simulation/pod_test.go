package simulation

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
)

const defaultGrace = 30 * time.Second

// container is the state of a pod's one container.
type container int

const (
	absent container = iota
	// parked is reported as running, and has no process.
	parked
	// restored is frozen, and has never run here.
	restored
	running
	frozen
	exited
)

// shimMode is the shim's mode. The shim and its mode end with the sandbox.
type shimMode int

const (
	undecided shimMode = iota
	ordinary
	parking
	holding
)

// sandbox is what a node has of a pod, until the pod ends or the node loses power.
type sandbox struct {
	// id is 0 if there is no sandbox.
	id        int
	container container
	// original means that the container holds the memory that the old pod had when
	// it was last started. Any other has started afresh.
	original bool
	// state is the moment of the old pod that a restored container was made from.
	state snapshot

	mode shimMode
	// discarded and lost are the shim's.
	discarded, lost bool
	// locked and diverted stand for the network rules.
	locked, diverted bool
}

// snapshot holds, for each kind of part, the last step in which the program had run when it was sent.
type snapshot struct{ memory, files, images int }

// pod is a pod in the API server and on its node.
type pod struct {
	*world
	name string
	uid  types.UID
	// object is the API server's, known the kubelet's, and cached the agent's.
	object, known, cached *corev1.Pod
	node                  *node
	kubelet               *process

	sandbox
	fenced bool
	// ended means that the kubelet is done with the pod.
	ended    bool
	restarts int32
	// started means that a container was created before.
	started bool
	// reported is what the kubelet last said.
	reported podReport

	// live means that it is the replacement in a live attempt.
	live bool
	// ranUntil is the last step in which its program ran.
	ranUntil int
	// harmed means that a fault has deleted the pod, ended its program or turned its node off.
	harmed bool
	// unwanted means that a user deleted it.
	unwanted bool
	// expired means that its grace period ended while it was frozen.
	expired bool
}

type podReport struct {
	up, ended, atHold, ready bool
	restarts                 int32
}

var ownerKinds = map[string]string{"ReplicaSet": "apps/v1", "Job": "batch/v1"}

func (w *world) createOldPod() {
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "app", Labels: map[string]string{"app": "app"}},
		Spec:       corev1.PodSpec{NodeName: w.nodes[0].name, Containers: []corev1.Container{{Name: "main"}}},
	}
	if w.owner != "" {
		object.OwnerReferences = []metav1.OwnerReference{{APIVersion: ownerKinds[w.owner], Kind: w.owner, UID: "owner", Controller: new(true)}}
	}
	p := w.createPod(object)
	p.sandbox, p.started, p.known = sandbox{id: 1, container: running, original: true, mode: ordinary}, true, object
	p.report()
}

// createPod keeps the object.
func (w *world) createPod(object *corev1.Pod) *pod {
	object.UID = types.UID(object.Name + "/" + string(rune('a'+len(w.pods))))
	p := &pod{world: w, name: object.Name, uid: object.UID, live: metav1.HasAnnotation(object.ObjectMeta, v1alpha1.AnnotationAwaitRestore)}
	w.pods = append(w.pods, p)
	if p.store(object); object.Spec.NodeName != "" {
		p.bind(w.nodeNamed(object.Spec.NodeName))
	}
	return p
}

func (p *pod) bind(n *node) {
	p.node, p.known = n, p.object
	p.kubelet = p.daemon("the kubelet on "+n.name, p.kubeletChores)
}

func (p *pod) kubeletChores() chore {
	if !p.node.on {
		return chore{}
	}
	online := p.node.online()
	if online {
		p.known = p.object
	}
	if p.known == nil || p.known.DeletionTimestamp != nil {
		return p.terminationChores(online)
	}
	switch {
	case p.ended:
	case p.owner == "Job" && p.started && (p.container == exited || p.id == 0):
		return chore{"end the finished pod", p.end}
	case p.fenced:
	case p.id == 0:
		// A kubelet that has just booted learns its pods from the API server.
		if online {
			return chore{"create a sandbox", func() { p.id = p.steps + 2 }}
		}
	case p.container == absent || p.container == exited:
		if start := p.startChore(); start.name != "" {
			return start
		}
	}
	if online && p.observed() != p.reported {
		return chore{"report a pod's status", p.report}
	}
	return chore{}
}

func (p *pod) terminationChores(online bool) chore {
	if p.id == 0 {
		if p.object != nil && online {
			return chore{"remove a deleted pod", func() { p.store(nil) }}
		}
		return chore{}
	}
	// A frozen process takes no notice of SIGTERM.
	if (p.container == frozen || p.container == restored) && p.known != nil {
		if p.kubelet.alarm = p.known.DeletionTimestamp.Sub(epoch); p.now < p.kubelet.alarm {
			return chore{}
		}
	}
	return chore{"stop a deleted pod", p.end}
}

func (p *pod) end() { p.expired, p.sandbox, p.ended = p.container == frozen, sandbox{}, true }

// atHold reports whether the replacement in a handoff must wait for the old pod to stop.
func (p *pod) atHold() bool {
	return len(p.known.Spec.Volumes) > 0 && !metav1.HasAnnotation(p.known.ObjectMeta, v1alpha1.AnnotationStart)
}

// startChore is the shim's Create and Start.
func (p *pod) startChore() chore {
	mode := p.mode
	if mode == undecided {
		mode = ordinary
		if metav1.HasAnnotation(p.known.ObjectMeta, v1alpha1.AnnotationAwaitRestore) {
			if mode = p.node.agent.plan(p); mode == undecided && p.variant.startWithoutPlan {
				mode = ordinary
			}
		}
	}
	switch {
	case mode == parking:
		return chore{"park a container", func() { p.start(parking, parked) }}
	case mode == ordinary && !p.atHold():
		return chore{"start a container afresh", func() { p.start(ordinary, running); p.startedAfresh(p) }}
	}
	return chore{}
}

func (p *pod) start(mode shimMode, state container) {
	if p.started {
		p.restarts++
	}
	p.mode, p.container, p.started = mode, state, true
	// What the old pod holds after a restart is the state to move, unless the last state is on its way.
	p.original = p == p.old() && !p.captured
}

func (p *pod) up() bool { return p.container != absent && p.container != exited }

func (p *pod) observed() podReport {
	gated := len(p.known.Spec.ReadinessGates) > 0 && !slices.ContainsFunc(p.known.Status.Conditions, isGate)
	return podReport{up: p.up(), ended: p.ended, atHold: p.atHold(), ready: p.up() && !gated, restarts: p.restarts}
}

func isGate(condition corev1.PodCondition) bool { return condition.Type == v1alpha1.ReadinessGate }

func (p *pod) report() {
	p.reported = p.observed()
	status := corev1.PodStatus{Phase: corev1.PodRunning, PodIPs: []corev1.PodIP{{IP: p.node.name}}}
	main := corev1.ContainerStatus{Name: "main", RestartCount: p.restarts}
	switch {
	case p.reported.ended:
		status.Phase = corev1.PodFailed
	case p.reported.atHold:
		main.State.Waiting = &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: "missing value for DROVER_START"}
	case p.reported.up:
		main.State.Running = &corev1.ContainerStateRunning{}
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: corev1.ContainersReady, Status: corev1.ConditionTrue})
	}
	if p.reported.ready {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue})
	}
	if i := slices.IndexFunc(p.object.Status.Conditions, isGate); i >= 0 {
		status.Conditions = append(status.Conditions, p.object.Status.Conditions[i])
	}
	status.ContainerStatuses = []corev1.ContainerStatus{main}
	p.change(func(object *corev1.Pod) { object.Status = status })
}
