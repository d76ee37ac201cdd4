package probe

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/podhttp"
)

const (
	callTimeout = 10 * time.Second
	// followInterval is the least time between two tries at telling a member whom to follow.
	followInterval = time.Second
)

// caller makes one pod's role calls, one at a time.
type caller struct {
	busy bool
	// last is the latest answer, and withheld the same until it may be published.
	last, withheld *corev1.PodCondition
	lastAt         time.Time
}

// begin starts the call that the pod's annotation asks for, unless it has been answered.
// A call to follow is repeated until it is accepted; any other is made once, and never late.
func (c *caller) begin(ctx context.Context, pod *corev1.Pod, address netip.Addr, answers chan<- corev1.PodCondition) {
	call, found := v1alpha1.RoleCallOf(pod)
	if !found || c.busy {
		return
	}
	answer := call.Answer(pod)
	if c.last != nil && strings.HasPrefix(c.last.Message, call.ID()) {
		answer = c.last
	}
	if deadline := call.Request.Deadline; deadline != nil && (answer != nil || time.Now().After(deadline.Time)) {
		return
	}
	if answer != nil && (answer.Status == corev1.ConditionTrue || time.Since(c.lastAt) < followInterval) {
		return
	}
	c.busy = true
	go func() { answers <- ask(ctx, pod, address, call) }()
}

func (c *caller) answered(answer corev1.PodCondition) {
	*c = caller{last: &answer, withheld: &answer, lastAt: time.Now()}
}

func ask(ctx context.Context, pod *corev1.Pod, address netip.Addr, call v1alpha1.RoleCall) corev1.PodCondition {
	answer := func(status corev1.ConditionStatus, reason, format string, args ...any) corev1.PodCondition {
		return corev1.PodCondition{Type: v1alpha1.ConditionRoleAnswer, Status: status, Reason: reason, Message: call.ID() + ": " + call.Hook + " " + fmt.Sprintf(format, args...)}
	}
	hook, err := v1alpha1.ParseHook(pod.Annotations[call.Hook])
	if err != nil {
		return answer(corev1.ConditionFalse, "InvalidAnnotation", "is malformed: %v", err)
	}
	body, _ := json.Marshal(call.Request) // It was decoded from JSON.
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := podhttp.Do(ctx, hook, address, body)
	if err != nil {
		// The error would name a new port each time, and so cause a write.
		return answer(corev1.ConditionUnknown, "Failed", "did not answer")
	}
	defer func() { _ = response.Body.Close() }()
	switch response.StatusCode {
	case http.StatusOK:
		return answer(corev1.ConditionTrue, "Accepted", "answered 200")
	case http.StatusConflict:
		return answer(corev1.ConditionFalse, "Declined", "answered 409: %q", podhttp.Excerpt(response))
	}
	return answer(corev1.ConditionUnknown, "Failed", "answered %d: %q", response.StatusCode, podhttp.Excerpt(response))
}
