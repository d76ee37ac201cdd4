package e2e

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

func TestRedisBenchmarkNeverReconnects(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const clients = 20
	redis := SubjectPod("redis")
	redis.Spec.Containers[0].Image = cluster.RedisImage
	redis, ip := s.Serve(redis, 6379)
	// Redis never gives an ID twice, and redis-benchmark exits at the first error.
	connections := func() (found []string) {
		for line := range strings.Lines(s.Shell(redis, "main", "redis-cli client list")) {
			if identity, _, _ := strings.Cut(line, " fd="); strings.Contains(line, "cmd=incr") {
				found = append(found, identity)
			}
		}
		return found
	}
	load := SubjectPod("load", "redis-benchmark", "-h", ip, "-c", fmt.Sprint(clients), "-n", "2000000000", "-t", "incr", "-q")
	load.Spec.NodeName, load.Spec.RestartPolicy, load.Spec.Containers[0].Image = Node3.Name, corev1.RestartPolicyNever, cluster.RedisImage
	// The other tests need the cores too.
	load.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}
	load = s.Start(load)
	var before []string
	Eventually(t, func() error {
		before = connections()
		return Expect(len(before) == clients, "%d clients are at work", len(before))
	})

	for _, node := range []*cluster.Machine{Node2, Node3, Node1} {
		redis = s.Move(redis, node.Name)
		counted := s.Shell(redis, "main", "redis-cli get counter:__rand_int__")
		Eventually(t, func() error {
			return Expect(s.Shell(redis, "main", "redis-cli get counter:__rand_int__") != counted, "the counter stays at %s", counted)
		})
		assert.ElementsMatch(t, before, connections())
	}
	assert.Contains(t, s.Shell(redis, "main", "redis-cli info stats"), "total_error_replies:0")
	assert.True(t, Ready(s.Pod(load.Name)))
	assert.NotContains(t, strings.ToLower(s.Kubectl("logs", load.Name)), "error")
}

func TestNginxDownloadHasTheRightChecksum(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const nginxImage, size = "lab.local/nginx:1", 48 << 20
	root, err := cache.NginxRoot(t.Context())
	require.NoError(t, err)
	require.NoError(t, Lab.LoadImage(t.Context(), image.Spec{Name: nginxImage, Root: root}))
	nginx := SubjectPod("nginx", "sh", "-ec", fmt.Sprintf(`
		mkdir -p /www /tmp /var/lib/nginx; head -c %d /dev/urandom >/www/file
		echo root:x:0:0::/:/bin/sh >/etc/passwd; echo root:x:0: >/etc/group
		echo 'user root; daemon off; pid /tmp/pid; events {} http { access_log off; sendfile on; server { listen 80; root /www; } }' >/tmp/conf
		exec /usr/sbin/nginx -e stderr -c /tmp/conf`, size))
	nginx.Spec.Containers[0].Image = nginxImage
	nginx, ip := s.Serve(nginx, 80)
	want, _, _ := strings.Cut(s.Shell(nginx, "main", "sha256sum /www/file"), " ")

	get, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+ip+"/file", nil)
	require.NoError(t, err)
	response, err := NewConnections.Transport.RoundTrip(get)
	require.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	// The client is slow for as long as nginx moves, so that both their buffers are full.
	var hurry atomic.Bool
	sum, downloaded := sha256.New(), make(chan error, 1)
	go func() {
		var err error
		for tick := time.Tick(50 * time.Millisecond); err == nil && !hurry.Load(); <-tick {
			_, err = io.CopyN(sum, response.Body, 8<<10)
		}
		if err == nil {
			_, err = io.Copy(sum, response.Body)
		}
		downloaded <- err
	}()
	for _, node := range []*cluster.Machine{Node2, Node1} {
		var m *Migration
		m, nginx = s.Succeeded(s.Begin(Live(nginx, node.Name)), v1alpha1.StrategyLive)
		assert.Equal(t, &v1alpha1.ConnectionReport{Kept: 1}, m.Status.Connections)
	}
	hurry.Store(true)
	require.NoError(t, <-downloaded)
	assert.Equal(t, want, hex.EncodeToString(sum.Sum(nil)))
}

// keepOpening opens connections one after another on each of several goroutines, and has each echo
// once. Every tenth stays open. stop returns those, and the errors.
func keepOpening(s *Space, machine *cluster.Machine, addresses ...string) (stop func() ([]net.Conn, error)) {
	var mu sync.Mutex
	var kept []net.Conn
	var errs []error
	stopping, cancel := context.WithCancel(s.Context())
	var opening sync.WaitGroup
	for _, address := range addresses {
		opening.Go(func() {
			for i, tick := 0, time.Tick(5*time.Millisecond); stopping.Err() == nil; i++ {
				<-tick
				ctx, cancel := context.WithTimeout(s.Context(), Patience)
				conn, err := machine.DialContext(ctx, "tcp", address)
				if cancel(); err == nil {
					if err = echoOnce(conn); err != nil || i%10 != 0 {
						_, conn = conn.Close(), nil
					}
				}
				mu.Lock()
				if errs = append(errs, err); conn != nil {
					kept = append(kept, conn)
				}
				mu.Unlock()
			}
		})
	}
	stop = func() ([]net.Conn, error) {
		cancel()
		opening.Wait()
		return kept, errors.Join(errs...)
	}
	s.Cleanup(func() {
		open, _ := stop()
		for _, conn := range open {
			_ = conn.Close()
		}
	})
	return stop
}

func echoOnce(conn net.Conn) error {
	_, err := io.WriteString(conn, "hello")
	if err = errors.Join(err, conn.SetReadDeadline(time.Now().Add(Patience))); err == nil {
		_, err = io.ReadFull(conn, make([]byte, len("hello")))
	}
	return err
}

const balancerGate = "example.com/load-balancer"

// behindABalancer gives the pod a readiness gate. Until the replacement's is opened, the old address forwards.
func behindABalancer(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: balancerGate}}
	return pod
}

func openGate(s *Space, pod string) {
	s.Helper()
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":%q,"status":"True"}]}}`, balancerGate)
	object := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: pod}}
	require.NoError(s, API.Status().Patch(s.Context(), object, client.RawPatch(types.StrategicMergePatchType, patch)))
}

// It runs alone, since the connections that pile up while a move is slow make it slower still.
func TestNoNewConnectionIsLost(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := behindABalancer(talkerPod("mover", Node1))
	talkers := startTalkers(s, pod, talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	openGate(s, pod.Name)
	service, addresses := mover.service(corev1.ServiceTypeNodePort)
	inside := keepOpening(s, Node3, append(addresses, addresses...)...)
	outside := keepOpening(s, Lab.ControlPlane, portOf(Node3, uint16(service.Spec.Ports[0].NodePort))[0], portOf(Node1, uint16(service.Spec.Ports[0].NodePort))[1])

	m := s.AwaitPhase(s.Begin(Live(mover.Pod, Node2.Name)), v1alpha1.PhaseFinishing)
	Await(s, m, "waiting for the gate", func(m *Migration) bool { return strings.Contains(m.Status.Message, "to be ready") })
	// The Service still leads to the old address alone.
	late := peer.dial("tcp", append(mover.at(talk.EchoPort), addresses...)...)
	requireFlowing(s, late)
	assert.Nil(t, s.Pod(pod.Name).DeletionTimestamp)

	openGate(s, m.Status.TargetPod)
	assert.Empty(t, mover.finish(m).Resets)
	for _, stop := range []func() ([]net.Conn, error){inside, outside} {
		open, err := stop()
		require.NoError(t, err)
		require.NotEmpty(t, open)
		for _, conn := range open {
			require.NoError(t, echoOnce(conn), "after the old sandbox has gone")
		}
	}
	requireFlowing(s, late)
}

// The nodes learn the present address at about the time that the connections from the pause are pointed at it.
// It runs alone, since the connections that pile up while a move is slow make the next one slower.
func TestNoNewConnectionToAKeptAddressIsLost(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	mover := startTalkers(s, knowingItsAddress(talkerPod("mover", Node1)))[0]
	stop := keepOpening(s, Node3, slices.Repeat(mover.at(talk.EchoPort), 4)...)

	for _, node := range []*cluster.Machine{Node2, Node1} {
		assert.Empty(t, mover.moveTo(node).Resets)
	}

	open, err := stop()
	require.NoError(t, err)
	for _, conn := range open {
		require.NoError(t, echoOnce(conn), "after the old sandboxes have gone")
	}
}
