package admission

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"

	"drover.dev/drover/api/v1alpha1"

	webhook "sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// NoteRequester annotates a new PodMigration or NodeDrain with the user who creates it.
func NoteRequester(_ context.Context, request webhook.Request) webhook.Response {
	var object unstructured.Unstructured
	if err := object.UnmarshalJSON(request.Object.Raw); err != nil {
		return webhook.Allowed("")
	}
	object.SetAnnotations(labels.Merge(object.GetAnnotations(), labels.Set{v1alpha1.AnnotationRequestedBy: request.UserInfo.Username}))
	after, _ := object.MarshalJSON() // What was JSON can be again.
	return webhook.PatchResponseFromRaw(request.Object.Raw, after)
}
