// Package probe turns what a node's pods say of themselves into pod conditions, and
// makes the controller's calls to their promote and demote hooks.
package probe

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/podhttp"
)

const writeTimeout = 10 * time.Second

// Probes runs one goroutine for each pod that has a probe. Changed and Gone are called one at a time.
type Probes struct {
	API    client.Client
	Events record.EventRecorder
	// Paused reports whether a live move may have the pod frozen, so that its silence means nothing.
	Paused func(*corev1.Pod) bool

	running map[types.UID]*prober
}

// Changed takes a pod's latest version. ctx ends all probing.
func (p *Probes) Changed(ctx context.Context, pod *corev1.Pod) {
	running := p.running[pod.UID]
	if running == nil {
		if !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationConditionProbe) && !slices.ContainsFunc(pod.Status.Conditions, isOwn) {
			return
		}
		running = &prober{Probes: p, changed: make(chan struct{}, 1), conditions: slices.DeleteFunc(slices.Clone(pod.Status.Conditions), isForeign)}
		ctx, running.stop = context.WithCancel(ctx)
		if p.running == nil {
			p.running = map[types.UID]*prober{}
		}
		p.running[pod.UID] = running
		defer func() { go running.run(ctx) }()
	}
	running.pod.Store(pod)
	select {
	case running.changed <- struct{}{}:
	default:
	}
}

// Gone ends a pod's probing.
func (p *Probes) Gone(pod types.UID) {
	if running := p.running[pod]; running != nil {
		running.stop()
		delete(p.running, pod)
	}
}

func isOwn(condition corev1.PodCondition) bool {
	return isProbed(condition) || condition.Type == v1alpha1.ConditionRoleAnswer
}

func isForeign(condition corev1.PodCondition) bool { return !isOwn(condition) }

// prober serves one pod. All but pod and changed belong to its goroutine.
type prober struct {
	*Probes
	pod     atomic.Pointer[corev1.Pod]
	changed chan struct{}
	stop    context.CancelFunc

	// conditions are those that the pod is to have.
	conditions []corev1.PodCondition
	failures   int
	complaint  string
	calls      caller
}

func (p *prober) run(ctx context.Context) {
	answers := make(chan corev1.PodCondition, 1)
	next := time.NewTimer(0)
	defer next.Stop()
	// due is false while the timer runs, so that a change to the pod causes no extra probe.
	for due := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-p.changed:
		case <-next.C:
			due = true
		case answer := <-answers:
			p.calls.answered(answer)
			due = true
		}
		pod := p.pod.Load()
		s, err := settingsOf(pod)
		switch {
		case !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationConditionProbe):
			p.conditions = nil
		case pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed:
			p.turnUnknown("The pod has ended") // Its address may be another's by now.
		case pod.Status.PodIP == "":
		case pod.DeletionTimestamp != nil && p.Paused(pod):
			// It has moved, and each probe would keep its old address forwarding.
		case err != nil:
			p.complain(pod, "InvalidConditionProbe", err.Error())
			p.turnUnknown("The probe's settings are malformed")
		default:
			if due {
				p.probe(ctx, pod, s)
				due = false
				next.Reset(s.period)
			}
			p.calls.begin(ctx, p.pod.Load(), s.address, answers)
		}
		if err := p.publish(ctx, pod); client.IgnoreNotFound(err) != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Failed to write a probe's conditions", "pod", client.ObjectKeyFromObject(pod))
			next.Reset(time.Second)
		}
	}
}

func (p *prober) probe(ctx context.Context, pod *corev1.Pod, s settings) {
	body, err := fetch(ctx, s)
	if err != nil {
		if p.failures++; p.Paused(pod) {
			p.failures = 0
		}
		if p.failures >= s.threshold {
			p.turnUnknown(fmt.Sprintf("The probe got no answer: %.200v", err))
			p.releaseAnswer()
		}
		return
	}
	reported, err := parseReply(body)
	if err != nil {
		p.complain(pod, "MalformedProbeReply", "The reply of the condition probe is ignored: "+err.Error())
		return
	}
	p.failures, p.complaint = 0, ""
	p.conditions = slices.DeleteFunc(p.conditions, func(old corev1.PodCondition) bool {
		return isProbed(old) && !slices.ContainsFunc(reported, func(c corev1.PodCondition) bool { return c.Type == old.Type })
	})
	for _, condition := range reported {
		p.set(condition)
	}
	p.releaseAnswer()
}

// releaseAnswer follows a probe's result, so that whoever sees a call's answer sees what came of it.
func (p *prober) releaseAnswer() {
	if answer := p.calls.withheld; answer != nil {
		p.set(*answer)
		p.calls.withheld = nil
	}
}

func fetch(ctx context.Context, s settings) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	response, err := podhttp.Do(ctx, s.hook, s.address, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("its status was %d", response.StatusCode)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxReplyBytes+1))
}

// turnUnknown keeps the first cause, so that a pod that stays silent causes no more writes.
func (p *prober) turnUnknown(why string) {
	const reason = "ProbeFailed"
	for _, old := range slices.Clone(p.conditions) {
		if isProbed(old) && (old.Status != corev1.ConditionUnknown || old.Reason != reason) {
			p.set(corev1.PodCondition{Type: old.Type, Status: corev1.ConditionUnknown, Reason: reason, Message: why})
		}
	}
}

func (p *prober) set(condition corev1.PodCondition) {
	condition.LastTransitionTime = metav1.Now().Rfc3339Copy()
	i := slices.IndexFunc(p.conditions, func(old corev1.PodCondition) bool { return old.Type == condition.Type })
	if i < 0 {
		p.conditions = append(p.conditions, condition)
		return
	}
	if p.conditions[i].Status == condition.Status {
		condition.LastTransitionTime = p.conditions[i].LastTransitionTime
	}
	p.conditions[i] = condition
}

func (p *prober) complain(pod *corev1.Pod, reason, message string) {
	if message != p.complaint {
		p.complaint = message
		p.Events.Event(pod, corev1.EventTypeWarning, reason, message)
	}
}

// publish writes only if the pod differs. The patch merges by type, so it touches no other
// condition, and its UID keeps it off another pod of the same name.
func (p *prober) publish(ctx context.Context, pod *corev1.Pod) error {
	own := slices.DeleteFunc(slices.Clone(pod.Status.Conditions), isForeign)
	if len(own) == len(p.conditions) && !slices.ContainsFunc(p.conditions, func(want corev1.PodCondition) bool {
		have := v1alpha1.PodCondition(pod, want.Type)
		return have == nil || have.Status != want.Status || have.Reason != want.Reason || have.Message != want.Message
	}) {
		return nil
	}
	// A list that became empty would be patched to null, which removes everybody's conditions.
	foreign := slices.DeleteFunc(slices.Clone(pod.Status.Conditions), isOwn)
	before := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}
	after := before.DeepCopy()
	after.UID, before.Status.Conditions, after.Status.Conditions = pod.UID, slices.Concat(foreign, own), slices.Concat(foreign, p.conditions)
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	return p.API.Status().Patch(ctx, after, client.StrategicMergeFrom(before))
}
