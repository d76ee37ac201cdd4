package admission

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"drover.dev/drover/api/v1alpha1"
)

// OptInPath is where OptIn is served.
const OptInPath = "/opt-in"

// OptIn gives a pod the Drover runtime. deploy/kubernetes/opt-in.yaml says which pods come here.
func OptIn() *admission.Webhook {
	return &admission.Webhook{Handler: admission.HandlerFunc(func(context.Context, admission.Request) admission.Response {
		return admission.Patched("", webhook.JSONPatchOp{Operation: "add", Path: "/spec/runtimeClassName", Value: v1alpha1.RuntimeClass})
	})}
}
