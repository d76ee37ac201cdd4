package e2e

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// startDNS runs CoreDNS on the control plane's loopback, with no cache that would hide a gap.
func startDNS(t *testing.T) *net.Resolver {
	program, err := cache.CoreDNS(t.Context())
	require.NoError(t, err)
	config := filepath.Join(t.TempDir(), "Corefile")
	require.NoError(t, os.WriteFile(config, []byte(".:5353 {\nbind 127.0.0.1\nkubernetes cluster.local {\nkubeconfig "+cluster.Kubeconfig+"\n}\n}\n"), 0o600))
	server := Lab.Admin(t.Context(), program, "-conf", config)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return Lab.DialContext(ctx, network, "127.0.0.1:5353")
	}}
}

func TestAStatefulSetsNameResolvesThroughoutAMove(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	dns, template := startDNS(t), SubjectPod("db")
	s.Create(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: corev1.ServiceSpec{Selector: template.Labels, ClusterIP: corev1.ClusterIPNone}})
	pod := s.StartSet(template)
	before := s.State(pod)
	lookUp := func() ([]string, error) {
		return dns.LookupHost(t.Context(), "db-0.db."+s.Namespace+".svc.cluster.local.")
	}
	awaitOnly := func(pod *corev1.Pod) {
		Eventually(t, func() error {
			found, err := lookUp()
			return errors.Join(err, Expect(slices.Equal(found, []string{pod.Status.PodIP}), "the name leads to %s", found))
		})
	}
	awaitOnly(pod)
	done, failure := make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(failure)
		for tick := time.Tick(20 * time.Millisecond); ; {
			select {
			case <-done:
				return
			case <-tick:
			}
			if _, err := lookUp(); err != nil {
				failure <- err
				return
			}
		}
	}()

	for _, to := range []*cluster.Machine{Node2, Node3} {
		old := pod
		pod = s.MoveAsGiven(pod, to)
		s.RequireSame(AddressOf(old, SubjectPort), before)
		awaitOnly(pod)
	}

	close(done)
	assert.NoError(t, <-failure)
}
