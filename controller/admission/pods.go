package admission

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	webhook "sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/eviction"
)

const (
	// responderPriority is above the 10000 of a pod's own controller, which would replace the pod without its state.
	responderPriority = 20000
	maxResponders     = 10
)

// Pods tells evicters, on each new pod that moves when it is evicted, that it does.
type Pods struct {
	// Responds means that the cluster has EvictionRequests. A pod's responders cannot change later.
	Responds bool
}

// Handle implements admission.Handler.
func (p Pods) Handle(_ context.Context, request webhook.Request) webhook.Response {
	var pod corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil || !eviction.Moves(&pod) {
		return webhook.Allowed("")
	}
	// Both sides of the patch come from this type, so it leaves alone the fields of a newer Kubernetes.
	before, _ := json.Marshal(&pod) // What was JSON can be again.
	if !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationEvictsInBackground) {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationEvictsInBackground, "")
	}
	responders := pod.Spec.EvictionResponders
	if p.Responds && pod.Spec.SchedulingGroup == nil && len(responders) < maxResponders &&
		!slices.ContainsFunc(responders, func(r corev1.EvictionResponder) bool { return r.Name == v1alpha1.EvictionResponder }) {
		pod.Spec.EvictionResponders = append(responders, corev1.EvictionResponder{Name: v1alpha1.EvictionResponder, Priority: new(int32(responderPriority))})
	}
	after, _ := json.Marshal(&pod)
	return webhook.PatchResponseFromRaw(before, after)
}
