package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/network"
	. "drover.dev/drover/test/harness"
)

// serviceFor returns the address of a Service whose endpoint is on a node's own network, as the API server's is.
func serviceFor(s *Space, endpoint string) string {
	to := netip.MustParseAddrPort(endpoint)
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "on-a-node"}, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 443}}}}
	s.Create(service)
	s.Create(&discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: service.Name, Labels: map[string]string{discoveryv1.LabelServiceName: service.Name}},
		AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{to.Addr().String()}}},
		Ports: []discoveryv1.EndpointPort{{Port: new(int32(to.Port()))}},
	})
	address := net.JoinHostPort(service.Spec.ClusterIP, "443")
	awaitRouted(s, address)
	return address
}

func TestMasqueradedConnectionsOutliveTheSourceOrAreReset(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	mover := startTalkers(s, talkerPod("mover", Node1))[0]
	onNode3 := echoOn(s, Node3)
	toNodes := mover.dial("tcp", slices.Concat(onNode3, echoOn(s, Node2), []string{serviceFor(s, onNode3[0])})...)
	outside := echoOn(s, Lab.ControlPlane)
	toOutside := mover.dial("tcp", outside...)
	// It only reads, so no timer of its own would ever end it.
	idle := mover.open(talk.Spec{Network: "tcp", Address: outside[0], Echo: true})
	requireFlowing(s, slices.Concat(toNodes, toOutside))

	report := mover.moveTo(Node2)

	assert.Empty(t, report.Resets)
	assert.EqualValues(t, len(toOutside)+1, report.Relayed)
	requireFlowing(s, slices.Concat(toNodes, toOutside))
	join := s.RemoveNode(Node1)
	requireBroken(s, append(toOutside, idle), syscall.ECONNABORTED)
	requireFlowing(s, toNodes)

	join()
	assert.Empty(t, mover.moveTo(Node3).Resets)
	requireFlowing(s, toNodes)
}

// A collector of metrics or logs never answers.
func TestDatagramsToASilentCollectorGoOnArriving(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	mover := startTalkers(s, talkerPod("mover", Node1))[0]
	var collector *net.UDPConn
	require.NoError(t, Lab.ControlPlane.InNetwork(func() (err error) { collector, err = net.ListenUDP("udp4", nil); return err }))
	defer collector.Close()
	mover.dial("udp", portOf(Lab.ControlPlane, collector.LocalAddr().(*net.UDPAddr).AddrPort().Port())[0])
	// nextSender passes over what is queued.
	nextSender := func() (from netip.AddrPort) {
		for _, patience := range []time.Duration{time.Millisecond, Patience} {
			require.NoError(t, collector.SetReadDeadline(time.Now().Add(patience)))
			for err := error(nil); err == nil && (patience < Patience || !from.IsValid()); {
				_, from, err = collector.ReadFromUDPAddrPort(make([]byte, 1))
			}
		}
		require.True(t, from.IsValid(), "nothing arrives")
		return from
	}
	before := nextSender()

	assert.EqualValues(t, 1, mover.moveTo(Node2).UDPKept)
	assert.Equal(t, before, nextSender())
	assert.Regexp(t, `^udp +17 \d{1,3} `, mover.inNamespace("conntrack -L -p udp 2>/dev/null"), "the pod's end must expire when the first node's does")

	s.RemoveNode(Node1)
	assert.Equal(t, Node2.IPs[0], nextSender().Addr())
}

func TestEachPeerHasItsOwnPathTest(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("open", Node3), talkerPod("guarded", Node3))
	mover, open, guarded := talkers[0], talkers[1], talkers[2]
	kept, lost := open.dial("tcp", mover.at(talk.EchoPort)[0]), guarded.dial("tcp", mover.at(talk.EchoPort)[0])
	// A policy with a table of its own knows the flow that it has admitted, and no other.
	firewall(s, fmt.Sprintf("chain own { type filter hook forward priority -1; ip daddr %s ip saddr %s drop; }", guarded.Status.PodIP, Node2.PodCIDRs[0]), Node3)

	requireResets(t, mover.moveTo(Node2), v1alpha1.ResetPathBlocked, 1)

	requireFlowing(s, kept)
	requireBroken(s, lost, syscall.ECONNRESET)
}

func TestTheSocketsOfANodesProxyAreNotKept(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	own := mover.dial("tcp", peer.at(talk.EchoPort)[0])
	// The test plays Istio's ztunnel, which makes sockets in the pod's namespace from outside it.
	proxy := network.Pod{NetNS: Node1.Path(mover.namespace())}
	var toPeer, toPod net.Conn
	require.NoError(t, proxy.Enter(func() (err error) {
		if toPeer, err = net.Dial("tcp", peer.at(talk.EchoPort)[0]); err == nil {
			toPod, err = net.Dial("tcp", mover.at(talk.EchoPort)[0])
		}
		return err
	}))
	t.Cleanup(func() { _, _ = toPeer.Close(), toPod.Close() })
	requireEcho(t, toPeer, "out", func() {})
	requireEcho(t, toPod, "in", func() {})

	report := mover.moveTo(Node2)

	requireResets(t, report, v1alpha1.ResetHeldOutside, 2)
	assert.EqualValues(t, 1, report.Kept)
	requireFlowing(s, own)
}

// translateUnseen stands in for Cilium: the client's node rewrites each packet for a Service, and conntrack sees none.
func translateUnseen(s *Space, client, server *talker) (address string) {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "to-" + server.Name, Labels: map[string]string{"service.kubernetes.io/service-proxy-name": "another"}},
		Spec:       corev1.ServiceSpec{Selector: server.Labels, Ports: []corev1.ServicePort{{Port: talk.EchoPort}}},
	}
	s.Create(service)
	firewall(s, fmt.Sprintf(`chain translate {
		type filter hook prerouting priority -350
		ip saddr %[1]s ip daddr %[2]s ip daddr set %[3]s notrack
		ip saddr %[3]s ip daddr %[1]s tcp sport %[4]d ip saddr set %[2]s notrack
	}`, client.Status.PodIP, service.Spec.ClusterIP, server.Status.PodIP, talk.EchoPort), client.node())
	Eventually(s.T, func() error {
		return Expect(endpointsOf(s).Has(server.Status.PodIP), "%s is no endpoint", server.Name)
	})
	return net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(talk.EchoPort))
}

func TestServicesThatConntrackDoesNotSeeKeepTheirConnections(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	streams := slices.Concat(mover.dial("tcp", translateUnseen(s, mover, peer)), peer.dial("tcp", translateUnseen(s, peer, mover)))
	requireFlowing(s, streams)

	for _, to := range []*cluster.Machine{Node2, Node1} {
		assert.Empty(t, mover.moveTo(to).Resets)
		requireFlowing(s, streams)
	}
}
