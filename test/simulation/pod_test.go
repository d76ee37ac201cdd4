package simulation

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

const defaultGrace = 30 * time.Second

var containerNames = [...]string{"main", "second"}

func appLabels() map[string]string { return map[string]string{"app": "app"} }

// container is the state of one. The checkers follow the first.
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
	id     int
	states [len(containerNames)]container
	// original means that the container holds the memory that the old pod had when
	// it was last started. Any other has started afresh.
	original bool
	// state is the moment of the old pod that a restored container was made from.
	state snapshot
	// restorer is the agent that asked for that.
	restorer *agent

	mode shimMode
	// asking is the agent whose plan the shim waits for. askAt is when it asks again.
	asking *agent
	askAt  time.Duration
	// discarded and lost are the shim's.
	discarded, lost bool
	// locked and diverted stand for the network rules.
	locked, diverted bool
}

func (s *sandbox) first() container { return s.states[0] }

// turn changes the containers that are in one state, and reports whether there were any.
func (s *sandbox) turn(from, to container) (found bool) {
	for i, state := range s.states {
		if state == from {
			s.states[i], found = to, true
		}
	}
	return found
}

func (c container) up() bool { return c != absent && c != exited }

// pod is a pod in the API server and on its node.
type pod struct {
	*world
	name string
	uid  types.UID
	// object is the API server's, and known the kubelet's.
	object, known *corev1.Pod
	node          *node
	kubelet       *process

	sandbox
	fenced bool
	// ended means that the kubelet is done with the pod.
	ended bool
	// starts counts how often each container has been created.
	starts [len(containerNames)]int32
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
	// unwantedInTime means that it was read after that, and before a checkpoint of it was taken.
	unwantedInTime bool
	// expired means that its grace period ended while it was frozen.
	expired bool
}

type podReport struct {
	ended, atHold, ready bool
	up                   [len(containerNames)]bool
	starts               [len(containerNames)]int32
}

var ownerKinds = map[string]string{"ReplicaSet": "apps/v1", "StatefulSet": "apps/v1", "Job": "batch/v1"}

func (w *world) createOldPod() {
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "app", Labels: appLabels(), Annotations: map[string]string{v1alpha1.AnnotationInterimPod: "false"}},
		Spec:       corev1.PodSpec{NodeName: w.nodes[0].name},
	}
	if w.standby != "" {
		object.Annotations[v1alpha1.AnnotationStandby] = string(w.standby)
	}
	for _, name := range containerNames[:w.containers] {
		object.Spec.Containers = append(object.Spec.Containers, corev1.Container{Name: name})
	}
	if w.owner != "" {
		object.OwnerReferences = []metav1.OwnerReference{{APIVersion: ownerKinds[w.owner], Kind: w.owner, UID: "owner", Controller: new(true)}}
	}
	p := w.createPod(object)
	p.sandbox, p.known, w.dependentOwner = sandbox{id: 1, mode: ordinary}, object, p.uid
	for i := range w.containers {
		p.start(i, running)
	}
	p.report()
}

// createPod keeps the object.
func (w *world) createPod(object *corev1.Pod) *pod {
	object.UID, object.CreationTimestamp = types.UID(fmt.Sprint("pod-", len(w.pods))), metav1.NewTime(w.time())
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
	case p.owner == "Job" && p.starts[0] > 0 && (p.first() == exited || p.id == 0):
		return chore{"end the finished pod", p.end}
	case p.fenced:
	case p.id == 0:
		// A kubelet that has just booted learns its pods from the API server.
		if online {
			return chore{"create a sandbox", func() { p.id = p.steps + 2 }}
		}
	case !p.up():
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
	if (slices.Contains(p.states[:], frozen) || slices.Contains(p.states[:], restored)) && p.known != nil {
		if p.kubelet.alarm = p.known.DeletionTimestamp.Sub(p.epoch); p.now < p.kubelet.alarm {
			return chore{}
		}
	}
	return chore{"stop a deleted pod", p.end}
}

func (p *pod) end() { p.expired, p.sandbox, p.ended = p.first() == frozen, sandbox{}, true }

// atHold reports whether the replacement in a handoff must wait for the old pod to stop.
func (p *pod) atHold() bool {
	return len(p.known.Spec.Volumes) > 0 && !metav1.HasAnnotation(p.known.ObjectMeta, v1alpha1.AnnotationStart)
}

// startChore is the shim's Create and Start.
func (p *pod) startChore() chore {
	i := slices.IndexFunc(p.states[:], func(c container) bool { return !c.up() })
	switch a := p.node.agent; {
	case p.mode == parking:
		return chore{"park a container", func() { p.start(i, parked) }}
	case p.mode == undecided && metav1.HasAnnotation(p.known.ObjectMeta, v1alpha1.AnnotationAwaitRestore):
		if p.kubelet.alarm = p.askAt; a != nil && p.asking != a && p.now >= p.askAt {
			return chore{"ask for a plan", func() { p.askForPlan(a) }}
		}
	case p.mode != holding && !p.atHold():
		return chore{"start a container afresh", func() { p.mode = ordinary; p.start(i, running); p.startedAfresh(p) }}
	}
	return chore{}
}

func (p *pod) askForPlan(a *agent) {
	id := p.id
	p.asking = a
	a.start(func() {
		answer, err := a.dispatcher.Target.Plan(a.lifetime, a.API(), &shimv1.PlanRequest{Name: p.name, Uid: string(p.uid), Migration: migrationName.Name})
		_ = a.change("answer the shim", func() {
			switch {
			case p.id != id:
			case err != nil:
				p.asking, p.askAt = nil, p.now+time.Second
			case answer.GetPark() != nil:
				p.mode = parking
			default:
				p.mode = ordinary
			}
		})
	})
}

func (p *pod) start(i int, state container) {
	p.starts[i]++
	// What the old pod holds after a restart is the state to move, unless the last state is on its way.
	if p.states[i] = state; i == 0 {
		p.original = p == p.old() && !p.captured
	}
}

func (p *pod) up() bool {
	return !slices.ContainsFunc(p.states[:p.containers], func(c container) bool { return !c.up() })
}

// describe is what containerd says of the pod.
func (p *pod) describe() journal.Pod {
	described := journal.Pod{Name: p.name, UID: p.uid, NetNS: p.name, Sandbox: bundle.Bundle(strconv.Itoa(p.id))}
	for i, state := range p.states {
		if state.up() {
			described.Containers = append(described.Containers, journal.Container{Name: containerNames[i], ImageID: "image", Bundle: bundle.Bundle(strconv.Itoa(int(p.starts[i])))})
		}
	}
	return described
}

func (p *pod) observed() podReport {
	gated := len(p.known.Spec.ReadinessGates) > 0 && !slices.ContainsFunc(p.known.Status.Conditions, isGate)
	return podReport{p.ended, p.atHold(), p.up() && !gated, [...]bool{p.states[0].up(), p.states[1].up()}, p.starts}
}

func isGate(condition corev1.PodCondition) bool { return condition.Type == v1alpha1.ReadinessGate }

func (p *pod) report() {
	p.reported = p.observed()
	status := corev1.PodStatus{Phase: corev1.PodRunning, PodIPs: []corev1.PodIP{{IP: p.node.name}}}
	for i, name := range containerNames[:p.containers] {
		c := corev1.ContainerStatus{Name: name, RestartCount: max(p.starts[i]-1, 0)}
		if p.reported.atHold && !p.ended {
			c.State.Waiting = &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: "missing value for DROVER_START"}
		} else if p.reported.up[i] {
			c.State.Running = &corev1.ContainerStateRunning{}
		}
		status.ContainerStatuses = append(status.ContainerStatuses, c)
	}
	if p.ended {
		status.Phase = corev1.PodFailed
	} else if p.up() {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: corev1.ContainersReady, Status: corev1.ConditionTrue})
	}
	if p.reported.ready {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue})
	}
	if i := slices.IndexFunc(p.object.Status.Conditions, isGate); i >= 0 {
		status.Conditions = append(status.Conditions, p.object.Status.Conditions[i])
	}
	p.change(func(object *corev1.Pod) { object.Status = status })
}
