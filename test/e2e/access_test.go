package e2e

import (
	"crypto/tls"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestTheLabAuthenticates(t *testing.T) {
	t.Parallel()
	anonymous := &http.Client{Transport: &http.Transport{DialContext: Lab.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}
	for _, url := range []string{
		"https://" + Node1.IPs[0].String() + ":10250/pods",
		"https://" + Lab.ControlPlane.IPs[0].String() + ":6443/api/v1/pods",
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
		require.NoError(t, err)
		response, err := anonymous.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Contains(t, []int{http.StatusUnauthorized, http.StatusForbidden}, response.StatusCode, url)
	}
}

func TestANodeWritesOnlyItsOwnPart(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("checked"))
	how := Live(pod, Node2.Name)
	how.DryRun = true
	m := s.AwaitPhase(s.Begin(how), v1alpha1.PhaseSucceeded)
	as := func(node string) client.Client {
		config, err := Lab.RESTConfig()
		require.NoError(t, err)
		config.Impersonate = rest.ImpersonationConfig{UserName: "system:node:" + node, Groups: []string{"system:nodes", "system:authenticated"}}
		api, err := client.New(config, client.Options{Scheme: Scheme, DryRun: new(true)})
		require.NoError(t, err)
		return api
	}
	patchAs := func(node, status string) error {
		return as(node).Status().Patch(t.Context(), m.DeepCopy(), client.RawPatch(types.MergePatchType, []byte(`{"status":`+status+`}`)))
	}

	assert.NoError(t, patchAs(Node1.Name, `{"source":{"rounds":1}}`))
	assert.ErrorContains(t, patchAs(Node1.Name, `{"phase":"Failed"}`), "a node may change only")
	assert.ErrorContains(t, patchAs(Node3.Name, `{"source":{"rounds":1}}`), "a node may change only")
	other := s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	assert.ErrorContains(t, as(Node1.Name).Update(t.Context(), other), "only its own MigrationNode")
}

func TestOnlyWhoMayEvictMayMigrate(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Kubectl("create", "role", "mover", "--verb=create,get,list,watch", "--resource=podmigrations.drover.dev")
	s.Kubectl("create", "rolebinding", "mover", "--role=mover", "--user=mover")
	Eventually(t, func() error {
		output, _ := s.Try("drover", "migrate", "any", "--as=mover")
		return Expect(strings.Contains(output, "only someone who may evict"), "%s", output)
	})
}

func TestAnAgentShowsItsPublishedKeyAndAsksForOne(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	published := s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	conn, err := Lab.DialContext(t.Context(), "tcp", published.Status.Address)
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()

	keyless := tls.Client(conn, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"h2"}})
	_, err = keyless.Read(make([]byte, 1))
	assert.ErrorContains(t, err, "certificate required")
	assert.EqualValues(t, published.Status.PublicKey, keyless.ConnectionState().PeerCertificates[0].PublicKey)
}
