package e2e

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestAStatefulSetsNameResolvesThroughoutAMove(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	dns := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return Node3.DialContext(ctx, network, netip.AddrPortFrom(cluster.DNS, 53).String())
	}}
	template := SubjectPod("db")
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
