package hooks

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
)

// afterMovePatience is how long the hook after a move may answer 202.
const afterMovePatience = time.Minute

// Departure is the body of the call before a live move.
type Departure struct {
	Migration string `json:"migration"`
	// Node is where the pod is going.
	Node     string    `json:"node"`
	Deadline time.Time `json:"deadline"`
}

// Arrival is the body of the call after one. It describes the pod that has the program now.
type Arrival struct {
	Migration string `json:"migration"`
	// Moved is false if the attempt was undone.
	Moved bool     `json:"moved"`
	Name  string   `json:"name"`
	UID   string   `json:"uid"`
	Node  string   `json:"node"`
	IP    string   `json:"ip"`
	IPs   []string `json:"ips"`
}

// BeforeMove returns nil once the pod's hook has answered 200, or if it has none. ctx must end at the migration's deadline.
func BeforeMove(ctx context.Context, m *v1alpha1.PodMigration, pod *corev1.Pod) error {
	err := callAnnotated(ctx, pod, v1alpha1.AnnotationBeforeMove, Departure{m.PublicName(), m.Status.TargetNode, m.Status.Deadline.UTC()})
	if err != nil && ctx.Err() == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonMoveDeclined, "%v", err)
	}
	return cmp.Or(context.Cause(ctx), err)
}

// AfterMove calls the hook of a pod that has resumed here, or that runs on here after its hook before the move may have
// been called. A failure changes nothing, and becomes an event of the pod.
func AfterMove(ctx context.Context, end attempt.End, events record.EventRecorder) {
	m, pod, moved := end.Latest(), end.Cached(end.Pod), end.State == string(v1alpha1.TargetResumed)
	if m == nil || m.StandsBy() || pod == nil || pod.DeletionTimestamp != nil ||
		!moved && (end.State != string(v1alpha1.SourceUndone) || pod.Annotations[v1alpha1.AnnotationBeforeMove] == "") {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, afterMovePatience)
	defer cancel()
	arrival := Arrival{m.PublicName(), moved, pod.Name, string(pod.UID), pod.Spec.NodeName, pod.Status.PodIP, attempt.EncodeAddresses(end.Pod.Addresses)}
	if err := callAnnotated(ctx, pod, v1alpha1.AnnotationAfterMove, arrival); err != nil {
		events.Eventf(pod, corev1.EventTypeWarning, "AfterMoveFailed", "The program was not told of PodMigration %s: %v.", m.PublicName(), err)
	}
}

func callAnnotated[B body](ctx context.Context, pod *corev1.Pod, annotation string, body B) error {
	text, has := pod.Annotations[annotation]
	if !has {
		return nil
	}
	hook, err := v1alpha1.ParseHook(text)
	address, addressErr := netip.ParseAddr(pod.Status.PodIP)
	if err := cmp.Or(err, addressErr); err != nil {
		return err
	}
	return post(ctx, hook, address, body, wholeCall, nil)
}
