package controller

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	runtimeadmission "sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/admission"
)

// serveWebhooks does so on every replica, leader or not.
func serveWebhooks(mgr manager.Manager, api client.Client, evictions *admission.Evictions, pods admission.Pods, options Options) error {
	if options.WebhookPort == 0 {
		return nil
	}
	certificate := &admission.Certificate{API: api, Namespace: options.Namespace}
	server := webhook.NewServer(webhook.Options{Port: options.WebhookPort, TLSOpts: []func(*tls.Config){certificate.Configure}})
	server.Register("/evictions", oneCallEach(&webhook.Admission{Handler: evictions}))
	server.Register("/pods", &webhook.Admission{Handler: pods})
	server.Register("/requesters", &webhook.Admission{Handler: runtimeadmission.HandlerFunc(admission.NoteRequester)})
	server.Register("/opt-in", &webhook.Admission{Handler: runtimeadmission.HandlerFunc(optIn)})
	synced := func(request *http.Request) error {
		if !mgr.GetCache().WaitForCacheSync(request.Context()) {
			return context.Cause(request.Context())
		}
		return nil
	}
	return errors.Join(mgr.Add(certificate), mgr.Add(server), mgr.AddReadyzCheck("certificate", certificate.Ready), mgr.AddReadyzCheck("cache", synced))
}

// optIn gives a pod the Drover runtime. deploy/kubernetes/mutations.yaml says which pods come here.
func optIn(context.Context, webhook.AdmissionRequest) webhook.AdmissionResponse {
	return webhook.Patched("", webhook.JSONPatchOp{Operation: "add", Path: "/spec/runtimeClassName", Value: v1alpha1.RuntimeClass})
}

// oneCallEach has the API server dial anew each time. Over a kept connection it would go on calling
// a replica that has left the Service, and the call that met its end would fail open.
func oneCallEach(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		handler.ServeHTTP(w, r)
	})
}
