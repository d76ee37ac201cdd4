package e2e

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// eachWayToKeepAName runs a test with an interim pod, and sequentially.
func eachWayToKeepAName(t *testing.T, test func(*testing.T, *corev1.Pod)) {
	t.Parallel()
	for name, template := range map[string]*corev1.Pod{"interim": SubjectPod("db"), "sequential": WithoutInterim(SubjectPod("db"))} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, template)
		})
	}
}

func TestAStatefulSetsNameResolvesThroughoutAMove(t *testing.T) {
	Long(t)
	eachWayToKeepAName(t, nameResolvesThroughout)
}

func nameResolvesThroughout(t *testing.T, template *corev1.Pod) {
	s := NewSpace(t)
	dns := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return Node3.DialContext(ctx, network, netip.AddrPortFrom(cluster.DNS, 53).String())
	}}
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

func TestNewConnectionsThroughItsServiceWaitForAStatefulSetsPod(t *testing.T) {
	Long(t)
	eachWayToKeepAName(t, newConnectionsWait)
}

func newConnectionsWait(t *testing.T, template *corev1.Pod) {
	s := NewSpace(t)
	pod := s.StartSet(template)
	service := s.Expose("db")
	var dialling sync.WaitGroup
	var opened atomic.Int32
	moving, moved := context.WithCancel(t.Context())
	defer dialling.Wait()
	defer moved()
	for _, node := range Lab.Nodes {
		dial := func() error {
			ctx, cancel := context.WithTimeout(t.Context(), Patience)
			defer cancel()
			conn, err := node.DialContext(ctx, "tcp", service)
			if err != nil {
				return err
			}
			opened.Add(1)
			return conn.Close()
		}
		Eventually(t, dial)
		dialling.Go(func() {
			for tick := time.Tick(100 * time.Millisecond); moving.Err() == nil; <-tick {
				dialling.Go(func() { assert.NoError(t, dial(), "from %s, at %s", node.Name, time.Now().Format(time.StampMilli)) })
			}
		})
	}

	s.MoveAsGiven(pod, Node2)

	moved()
	dialling.Wait()
	assert.Greater(t, int(opened.Load()), 10*len(Lab.Nodes))
	Eventually(t, func() error {
		left := s.Kubectl("get", "endpointslices", "-o", "name", "-l", "endpointslice.kubernetes.io/managed-by=drover.dev")
		return Expect(left == "", "%s is left", left)
	})
}
