package e2e

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	agentv1 "drover.dev/drover/proto/agent/v1"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	. "drover.dev/drover/test/harness"
)

// findSecret prints each file, changed since /run/secret-made, that holds $1. Those that
// another user than root can read are marked.
const findSecret = `
	find /var/lib/drover /var/lib/kubelet /var/lib/containerd /var/log /var/tmp /tmp /run \
		\( -name rootfs -o -name '*snapshotter*' -o -name netns \) -prune -o -type f -size +0 -newer /run/secret-made \
		-exec grep -lsF -e "$1" {} + 2>/dev/null | while read -r file; do
		if setpriv --reuid=65534 --regid=65534 --clear-groups test -r "$file"; then echo "PUBLIC $file"; else echo "$file"; fi
	done`

func TestACheckpointIsForRootAndItsTwoNodesOnly(t *testing.T) {
	Long(t)
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		s := NewSpace(t)
		pod := onRuntime(SubjectPod("keeper"))
		w := s.Witness(pod)
		pod = s.Start(pod)
		for _, node := range []*cluster.Machine{Node1, Node2} {
			On(t, node, `touch /run/secret-made`)
			t.Cleanup(func() { On(t, node, `rm /run/secret-made`) })
		}
		secret := rand.Text()
		s.Get(AddressOf(pod, SubjectPort), "/hit/"+secret)
		dumped, restored := StallAt(t, Node1, AfterDump), StallAt(t, Node2, AfterRestore)
		m := s.Begin(Live(pod, Node2.Name))

		dumped.AwaitReached()
		onSource := On(t, Node1, findSecret, secret)
		dumped.Lift()
		restored.AwaitReached()
		onSource += "\n" + On(t, Node1, findSecret, secret)
		onTarget := On(t, Node2, findSecret, secret)
		t.Logf("the secret is in:\n%s\n%s", onSource, onTarget)
		assert.Contains(t, onTarget, "/var/lib/drover/staging/")
		assert.NotContains(t, onSource+onTarget, "PUBLIC")
		assert.NotContains(t, onSource+onTarget, ".log")
		switch engine {
		case v1alpha1.EngineKubelet:
			assert.NotEmpty(t, strings.TrimSpace(onSource), "the search misses the dump")
		case v1alpha1.EngineCRIU:
			requireStrangersRefused(s, s.AwaitPhase(m, v1alpha1.PhaseCopying))
			requirePretenderStartsAfresh(s, m, secret)
		}
		restored.Lift()

		m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
		assert.EqualValues(t, 1, m.Status.Attempt)
		assert.Contains(t, s.State(moved).Hits, secret)
		w.CheckGuarantees(m)
		assert.NotContains(t, fmt.Sprint(m.Status, s.Events(m)), secret)
		for _, node := range []*cluster.Machine{Node1, Node2} {
			Eventually(t, func() error {
				left := On(t, node, findSecret, secret)
				return Expect(left == "", "%s keeps the secret in %s", node.Name, left)
			})
		}
	})
}

// requireStrangersRefused calls the target of a running attempt with every key but the source's.
func requireStrangersRefused(s *Space, m *Migration) {
	s.Helper()
	_, unknown, err := ed25519.GenerateKey(nil)
	require.NoError(s, err)
	attempt := &agentv1.Attempt{MigrationUid: string(m.UID), Number: m.Status.Attempt}
	for _, caller := range []struct {
		name string
		key  ed25519.PrivateKey
		// Another node's agent may connect, since it may have connections to carry.
		want codes.Code
	}{{"no key", nil, codes.Unavailable}, {"an unknown key", unknown, codes.Unavailable}, {"node3's key", keyOf(s, Node3), codes.PermissionDenied}} {
		conn, ctx := dialAgent(s, Node2, caller.key), s.Context()
		target := agentv1.NewTargetClient(conn)
		errs := map[string]error{}
		_, errs["Begin"] = target.Begin(ctx, &agentv1.BeginRequest{Attempt: attempt})
		_, errs["Restore"] = target.Restore(ctx, &agentv1.RestoreRequest{Attempt: attempt})
		_, errs["Ask"] = target.Ask(ctx, &agentv1.AskRequest{Attempt: attempt})
		_, errs["Commit"] = target.Commit(ctx, &agentv1.CommitRequest{Attempt: attempt})
		_, errs["Abort"] = target.Abort(ctx, &agentv1.AbortRequest{Attempt: attempt})
		_, errs["Offer"] = connectionsv1.NewArrivalClient(conn).Offer(ctx, &connectionsv1.OfferRequest{
			Attempt: &connectionsv1.Attempt{Namespace: m.Namespace, Name: m.Name, Uid: string(m.UID), Number: m.Status.Attempt},
		})
		stream, err := target.Stream(ctx)
		if err == nil {
			_ = stream.Send(&agentv1.Frame{Opening: &agentv1.Opening{Attempt: attempt}}) // Recv has the reason if this fails.
			_, err = stream.Recv()
		}
		errs["Stream"] = err
		for call, err := range errs {
			assert.Equal(s, caller.want, status.Code(err), "%s with %s: %v", call, caller.name, err)
		}
	}
}

func keyOf(s *Space, node *cluster.Machine) ed25519.PrivateKey {
	s.Helper()
	block, _ := pem.Decode([]byte(On(s.T, node, `cat /var/lib/drover/key.pem`)))
	require.NotNil(s, block)
	key, err := x509.ParsePKCS8PrivateKey(block.Bytes)
	require.NoError(s, err)
	return key.(ed25519.PrivateKey)
}

func dialAgent(s *Space, node *cluster.Machine, key ed25519.PrivateKey) *grpc.ClientConn {
	s.Helper()
	config := &tls.Config{InsecureSkipVerify: true}
	if key != nil {
		certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, key.Public(), key)
		require.NoError(s, err)
		config.Certificates = []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}
	}
	conn, err := grpc.NewClient("passthrough:///"+s.AwaitSelfTest(node, metav1.ConditionTrue).Status.Address,
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return Node3.DialContext(ctx, "tcp", address)
		}))
	require.NoError(s, err)
	s.Cleanup(func() { _ = conn.Close() })
	return conn
}

// requirePretenderStartsAfresh starts a pod on the target that claims to be the replacement.
func requirePretenderStartsAfresh(s *Space, m *Migration, secret string) {
	s.Helper()
	pretender := SubjectPod("pretender", "--memory=1")
	pretender.Spec.NodeName, pretender.Annotations = Node2.Name, map[string]string{v1alpha1.AnnotationAwaitRestore: m.Name}
	assert.NotContains(s, s.State(s.Start(pretender)).Hits, secret)
	s.Kubectl("delete", "pod", pretender.Name, "--grace-period=1", "--wait=false")
}
