package admission

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"drover.dev/drover/api/v1alpha1"
)

// rangePatience is how long a new Node may go without a range. Kubernetes' allocator offers the next at once. One that
// goes on offering the same has no other.
const rangePatience = 30 * time.Second

// Ranges sees each Node get its pod ranges. Until the node's agent runs, its CNI would hand out a kept address in them.
type Ranges struct{ Cache client.Reader }

// Handle refuses such a range while another may come, and then taints the Node.
func (r Ranges) Handle(ctx context.Context, request webhook.AdmissionRequest) webhook.AdmissionResponse {
	var node corev1.Node
	var kept v1alpha1.KeptAddressList
	if err := json.Unmarshal(request.Object.Raw, &node); err != nil {
		return webhook.Errored(http.StatusBadRequest, err)
	}
	if err := r.Cache.List(ctx, &kept, client.UnsafeDisableDeepCopy); err != nil {
		return webhook.Errored(http.StatusInternalServerError, err)
	}
	i := slices.IndexFunc(kept.Items, func(k v1alpha1.KeptAddress) bool { return k.In(v1alpha1.PodRanges(&node)) })
	switch {
	case i < 0:
		return webhook.Allowed("")
	case request.Operation == admissionv1.Update && time.Since(node.CreationTimestamp.Time) < rangePatience:
		return webhook.Denied(fmt.Sprintf("a moved pod keeps the address %s, which is in that range", kept.Items[i].Spec.Address))
	}
	taints := append(slices.DeleteFunc(node.Spec.Taints, v1alpha1.IsNotReadyTaint), corev1.Taint{Key: v1alpha1.TaintNotReady, Effect: corev1.TaintEffectNoSchedule})
	return webhook.Patched("", webhook.JSONPatchOp{Operation: "add", Path: "/spec/taints", Value: taints})
}
