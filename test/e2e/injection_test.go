package e2e

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	. "drover.dev/drover/test/harness"
)

// inject stands in for Istio's injector. It makes its containers anew in each pod that it sees, with variables from the pod's owner.
func inject(_ context.Context, request admission.Request) admission.Response {
	var pod corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	owner := []corev1.EnvVar{{Name: "MESH_OWNER", Value: fmt.Sprint(pod.OwnerReferences)}}
	proxy := corev1.Container{Name: "proxy", Image: SubjectImage, Command: []string{"sleep", "1d"}, Env: owner}
	// The API server's own mounts stay, as Istio keeps what it finds in a container of that name.
	if i := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == proxy.Name }); i >= 0 {
		proxy.VolumeMounts = pod.Spec.Containers[i].VolumeMounts
		pod.Spec.Containers = slices.Delete(pod.Spec.Containers, i, i+1)
	}
	pod.Spec.Containers = append(pod.Spec.Containers, proxy)
	pod.Spec.InitContainers = []corev1.Container{{Name: "mesh-init", Image: SubjectImage, Command: []string{"true"}, Env: owner}}
	injected, _ := json.Marshal(&pod)
	return admission.PatchResponseFromRaw(request.Object.Raw, injected)
}

func withInjector(s *Space) {
	chain, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	require.NoError(s, err)
	pair, err := tls.X509KeyPair(chain, key)
	require.NoError(s, err)
	var listener net.Listener
	require.NoError(s, Lab.ControlPlane.InNetwork(func() (err error) {
		listener, err = tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{pair}})
		return err
	}))
	go func() { _ = http.Serve(listener, &admission.Webhook{Handler: admission.HandlerFunc(inject)}) }()
	hook := &registrationv1.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace}, Webhooks: []registrationv1.MutatingWebhook{{
		Name: "injector.lab.local", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(registrationv1.SideEffectClassNone),
		ClientConfig:      registrationv1.WebhookClientConfig{URL: new("https://" + listener.Addr().String()), CABundle: chain},
		NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: s.Namespace}},
		Rules: []registrationv1.RuleWithOperations{{
			Operations: []registrationv1.OperationType{registrationv1.Create},
			Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
		}},
	}}}
	require.NoError(s, API.Create(s.Context(), hook))
	s.Cleanup(func() { assert.NoError(s, errors.Join(API.Delete(context.Background(), hook), listener.Close())) })
	Eventually(s.T, func() error {
		probe := SubjectPod("probe")
		probe.Namespace = s.Namespace
		return errors.Join(API.Create(s.Context(), probe, client.DryRunAll), Expect(len(probe.Spec.Containers) == 2, "the injector is not called yet"))
	})
}

func TestAnInjectedPodMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	withInjector(s)
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("meshed")), 1))
	pod := s.PodOf("meshed")
	before := s.State(pod)

	moved := s.Move(pod, Node2.Name)

	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.NotEqual(t, pod.Spec.Containers[1].Env, moved.Spec.Containers[1].Env)
}
