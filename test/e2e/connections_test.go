package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

const (
	sidecarPort = 7002
	agentPort   = 9478
)

// between opens every kind of stream between two talkers, in both families.
func between(a, b *talker, aService, bService []string) []stream {
	return slices.Concat(
		a.dial("tcp", slices.Concat(b.at(talk.EchoPort), bService)...), b.dial("tcp", slices.Concat(a.at(talk.EchoPort), aService)...),
		a.dial("udp", slices.Concat(b.at(talk.EchoPort), bService)...), b.dial("udp", slices.Concat(a.at(talk.EchoPort), aService)...))
}

// associate connects a UDP socket of each talker to one of the other's.
func associate(a, b *talker) (streams []stream) {
	const port = 7003
	for i := range a.at(port) {
		b.open(talk.Spec{Network: "udp", Local: b.at(port)[i], Address: a.at(port)[i], Echo: true})
		spec := busy("udp", b.at(port)[i])
		spec.Local = a.at(port)[i]
		streams = append(streams, a.open(spec))
	}
	return streams
}

func TestConnectionsSurviveThreeMovesAndTheSourceNode(t *testing.T) {
	s := NewSpace(t)
	two := talkerPod("mover", Node1)
	two.Spec.Containers = append(two.Spec.Containers, corev1.Container{Name: "sidecar", Image: talkerImage, Args: []string{fmt.Sprint("-echo=", sidecarPort), "-control=false"}})
	talkers := startTalkers(s, two, talkerPod("far", Node3), talkerPod("near", Node1))
	mover, far, near := talkers[0], talkers[1], talkers[2]
	_, moverService := mover.service(corev1.ServiceTypeClusterIP)
	_, farService := far.service(corev1.ServiceTypeClusterIP)
	_, nearService := near.service(corev1.ServiceTypeClusterIP)
	streams := slices.Concat(
		between(mover, far, moverService, farService), associate(mover, far),
		dialFrom(s, Node3, slices.Concat(mover.at(talk.EchoPort), moverService)...), mover.dial("tcp", echoOn(s, Node2)...),
		mover.dial("tcp", fmt.Sprint("127.0.0.1:", sidecarPort), fmt.Sprint("[::1]:", sidecarPort)),
		mover.dial("tcp", slices.Concat(mover.at(sidecarPort), moverService)...), mover.dial("udp", mover.at(sidecarPort)...))
	onSource := slices.Concat(between(mover, near, moverService, nearService), dialFrom(s, Node1, mover.at(talk.EchoPort)...))
	requireFlowing(s, slices.Concat(streams, onSource))

	for i, node := range []*cluster.Machine{Node2, Node3, Node1} {
		report := mover.moveTo(node)
		assert.Empty(t, report.Resets)
		assert.Zero(t, report.Relayed)
		assert.GreaterOrEqual(t, int(report.Kept), 38)
		requireFlowing(s, slices.Concat(streams, onSource))
		if i == 0 {
			plug := s.Unplug(Node1)
			requireFlowing(s, streams)
			plug()
			requireFlowing(s, onSource)
		}
	}

	t.Log("the peers move too, both at once")
	first, second := s.Begin(Live(mover.Pod, Node2.Name)), s.Begin(Live(far.Pod, Node1.Name))
	assert.Empty(t, mover.finish(first).Resets)
	assert.Empty(t, far.finish(second).Resets)
	requireFlowing(s, slices.Concat(streams, onSource))
}

func TestStockRuntimeKeepsConnections(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	stock := talkerPod("mover", Node1)
	stock.Spec.RuntimeClassName = nil
	talkers := startTalkers(s, stock, talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	_, service := mover.service(corev1.ServiceTypeClusterIP)
	streams := between(mover, peer, service, nil)
	requireFlowing(s, streams)

	assert.Empty(t, mover.moveTo(Node2).Resets)
	requireFlowing(s, streams)
}

func TestHalfOpenAndHalfClosedConnections(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	mover := startTalkers(s, talkerPod("mover", Node1))[0]
	var listener *net.TCPListener
	require.NoError(t, Node3.InNetwork(func() (err error) { listener, err = net.ListenTCP("tcp", nil); return err }))
	defer func() { _ = listener.Close() }()
	halfClosed := map[string]*net.TCPConn{}
	for _, address := range portOf(Node3, netip.MustParseAddrPort(listener.Addr().String()).Port()) {
		idle := mover.open(talk.Spec{Network: "tcp", Address: address})
		conn, err := listener.AcceptTCP()
		require.NoError(t, err)
		require.NoError(t, conn.CloseWrite())
		defer func() { _ = conn.Close() }()
		halfClosed[idle.name] = conn
	}
	slow := echoOn(s, Node3)[0]
	firewall(s, fmt.Sprintf("chain deaf { type filter hook input priority 0; tcp dport %d drop; }", netip.MustParseAddrPort(slow).Port()), Node3)
	opened := make(chan error, 1)
	go func(old talk.Remote) { _, err := old.Open(t.Context(), "slow", busy("tcp", slow)); opened <- err }(mover.remote())
	Eventually(t, func() error {
		sockets := mover.inNamespace("ss -tn")
		return Expect(strings.Count(sockets, "CLOSE-WAIT") == len(halfClosed) && strings.Contains(sockets, "SYN-SENT"), "the sockets are %s", sockets)
	})

	assert.Empty(t, mover.moveTo(Node2).Resets)
	On(t, Node3, `nft flush table inet "$1"`, s.Namespace)
	require.NoError(t, <-opened)
	for name, conn := range halfClosed {
		_, err := mover.remote().Flood(t.Context(), name, 1000)
		require.ErrorContains(t, err, "EOF")
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(Patience)))
		_, err = io.ReadFull(conn, make([]byte, 1000))
		require.NoError(t, err)
	}
}

func TestConnectionsFromOutside(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	mover := startTalkers(s, talkerPod("mover", Node1))[0]
	service, _ := mover.service(corev1.ServiceTypeNodePort)
	nodePort := uint16(service.Spec.Ports[0].NodePort)
	outside := Lab.ControlPlane
	viaNode3 := dialFrom(s, outside, portOf(Node3, nodePort)...)
	relayed := slices.Concat(viaNode3, dialFrom(s, outside, portOf(Node1, nodePort)...), mover.dial("tcp", echoOn(s, outside)...))
	// These peers know the pod's own address, and no agent can tell them another.
	inbound := dialFrom(s, outside, mover.at(talk.EchoPort)...)
	lost := len(inbound)
	requireFlowing(s, slices.Concat(relayed, inbound))

	assert.Contains(t, s.Kubectl("drover", "check", mover.Name), fmt.Sprint(lost, " reset because ", v1alpha1.ResetPeerUnknown.Explain()))
	requireFlowing(s, slices.Concat(relayed, inbound))

	report := mover.moveTo(Node2)
	assert.EqualValues(t, len(relayed), report.Relayed)
	assert.Equal(t, []string{Node1.Name, Node3.Name}, report.RelayNodes)
	requireResets(t, report, v1alpha1.ResetPeerUnknown, lost)
	requireBroken(s, inbound, syscall.ECONNRESET)
	requireFlowing(s, relayed)

	assert.EqualValues(t, len(relayed), mover.moveTo(Node3).Relayed)
	requireFlowing(s, relayed)
}

func requireResets(t *testing.T, report v1alpha1.ConnectionReport, reason v1alpha1.ResetReason, count int) {
	t.Helper()
	require.Len(t, report.Resets, 1)
	assert.Equal(t, reason, report.Resets[0].Reason)
	assert.EqualValues(t, count, report.Resets[0].Count)
	assert.EqualValues(t, count, report.Reset)
	assert.NotEmpty(t, report.Resets[0].Peers)
}

func TestResetPolicyResetsIdlePeers(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	// It only reads, so nothing but a reset can end it.
	idle := peer.open(talk.Spec{Network: "tcp", Address: mover.at(talk.EchoPort)[0], Echo: true})
	outbound, internal := mover.dial("tcp", peer.at(talk.EchoPort)...), mover.dial("tcp", fmt.Sprint("127.0.0.1:", talk.EchoPort))
	requireFlowing(s, outbound)

	how := Live(mover.Pod, Node2.Name)
	how.Connections = v1alpha1.ConnectionsReset
	requireResets(t, mover.finish(s.Begin(how)), v1alpha1.ResetRequested, 3)
	requireBroken(s, []stream{idle}, syscall.ECONNRESET)
	requireBroken(s, outbound, syscall.ECONNABORTED)
	requireFlowing(s, internal)
	assert.Empty(t, peer.inNamespace("nft list tables"))

	t.Log("the program still has the sockets that were reset, and only they have its first address")
	mover.moveTo(Node3)
}

func TestConnectionsThatCannotBeKeptAreReset(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]

	t.Log("the peer's agent is down")
	streams := peer.dial("tcp", mover.at(talk.EchoPort)...)
	start := Stop(t, Node3, cluster.Agent)
	requireResets(t, mover.moveTo(Node2), v1alpha1.ResetPeerUnreachable, 2)
	requireBroken(s, streams, syscall.ECONNRESET)
	start()
	s.AwaitListener(portOf(Node3, agentPort)[0])

	if Lab.CNI == cluster.CNIFlannel {
		return // No firewall between the nodes sees into VXLAN.
	}
	t.Log("a firewall between the nodes wants to see each handshake")
	firewall(s, fmt.Sprintf(`chain strict {
		type filter hook forward priority 0
		ip daddr %s ct state new tcp flags != syn drop
		ip6 daddr %s ct state new tcp flags != syn drop
	}`, peer.Status.PodIPs[0].IP, peer.Status.PodIPs[1].IP), Lab.ControlPlane)
	streams = peer.dial("tcp", mover.at(talk.EchoPort)...)
	assert.Contains(t, s.Kubectl("drover", "check", mover.Name), "2 reset because "+v1alpha1.ResetPathBlocked.Explain())
	requireResets(t, mover.moveTo(Node1), v1alpha1.ResetPathBlocked, 2)
	requireBroken(s, streams, syscall.ECONNRESET)
}

func TestUndoAndThePauseLoseNothing(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	_, service := mover.service(corev1.ServiceTypeClusterIP)
	streams := slices.Concat(between(mover, peer, service, nil), mover.dial("tcp", mover.at(talk.EchoPort)...))
	requireFlowing(s, streams)

	lift := AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	s.FailedWith(s.Begin(Live(mover.Pod, Node2.Name)), v1alpha1.ReasonRestoreFailed)
	lift()
	requireFlowing(s, streams)
	assert.Empty(t, peer.inNamespace("nft list tables"))

	// Nothing sends a datagram again, so its echo shows that it was held.
	datagrams, err := Node3.DialContext(t.Context(), "udp", mover.at(talk.EchoPort)[0])
	require.NoError(t, err)
	defer func() { _ = datagrams.Close() }()
	requireEcho(t, datagrams, "before", func() {})
	pause := StallAt(t, Node2, AfterRestore)
	m := s.Begin(Live(mover.Pod, Node2.Name))
	pause.AwaitReached()
	requireEcho(t, datagrams, "in the pause", func() {
		// It has to switch its ends without what it knew.
		Restart(t, Node3, cluster.Agent)
		s.AwaitListener(portOf(Node3, agentPort)[0])
		pause.Lift()
	})
	assert.Empty(t, mover.finish(m).Resets)
	requireFlowing(s, streams)
}

func TestARestartedTargetAgentFinishesTheSwitch(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	streams := between(mover, peer, nil, nil)
	requireFlowing(s, streams)

	pause := StallAt(t, Node2, AfterRestore)
	m := s.Begin(Live(mover.Pod, Node2.Name))
	pause.AwaitReached()
	replacement := &talker{s, Await(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.AwaitPhase(m, v1alpha1.PhaseCopying).Status.TargetPod}},
		"running", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })}
	// The target commits, makes its own ends, and then waits for the peer's agent.
	startPeerAgent := Stop(t, Node3, cluster.Agent)
	pause.Lift()
	Eventually(t, func() error {
		return Expect(strings.Contains(replacement.inNamespace("nft list tables"), "drover-carry"), "the switch has not begun")
	})
	require.NoError(t, Node2.Services.Kill(cluster.Agent))
	startTargetAgent := Stop(t, Node2, cluster.Agent)
	startPeerAgent()
	s.AwaitListener(portOf(Node3, agentPort)[0])
	startTargetAgent()
	assert.Empty(t, mover.finish(m).Resets)
	requireFlowing(s, streams)
}

func requireEcho(t *testing.T, conn net.Conn, text string, meanwhile func()) {
	t.Helper()
	_, err := conn.Write([]byte(text))
	require.NoError(t, err)
	meanwhile()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(Patience)))
	echo := make([]byte, 64)
	n, err := conn.Read(echo)
	require.NoError(t, err)
	require.Equal(t, text, string(echo[:n]))
}

func TestOldAddressIsFreeAndRulesGoAway(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	old := *mover
	outbound := mover.dial("tcp", peer.at(talk.EchoPort)...)
	streams := slices.Concat(outbound, peer.dial("tcp", mover.at(talk.EchoPort)...), peer.dial("udp", mover.at(talk.EchoPort)...))
	requireFlowing(s, streams)
	require.Empty(t, mover.moveTo(Node2).Resets)

	// host-local gives out the address after the last one that it gave.
	for i, ip := range old.Status.PodIPs {
		Eventually(t, func() error {
			_, err := Node1.Run(t.Context(), "test", "!", "-e", "/var/lib/cni/networks/lab/"+ip.IP)
			return err
		})
		On(t, Node1, `printf %s "$1" >/var/lib/cni/networks/lab/last_reserved_ip.$2`, netip.MustParseAddr(ip.IP).Prev().String(), fmt.Sprint(i))
	}
	// The bridge plugin leaves the node's neighbour entry for the address stale, after any pod.
	On(t, Node1, "ip neigh flush dev cni0")
	heir := startTalkers(s, talkerPod("heir", Node1))[0]
	require.Equal(t, old.Status.PodIPs, heir.Status.PodIPs)
	heir.inNamespace(fmt.Sprintf(`nft 'table inet tally { chain in { type filter hook prerouting priority -500; ip saddr %s counter; ip6 saddr %s counter; }; }'`,
		peer.Status.PodIPs[0].IP, peer.Status.PodIPs[1].IP))
	for _, node := range Lab.Nodes {
		Restart(t, node, cluster.Agent)
	}
	requireFlowing(s, streams)
	assert.Equal(t, 2, strings.Count(heir.inNamespace("nft list table inet tally"), "packets 0 "), "the heir got the mover's packets")

	// The heir's connections include the very tuples that the peer's sockets still have for the mover.
	inherited := slices.Concat(peer.dial("tcp", heir.at(talk.EchoPort)...), mover.dial("tcp", heir.at(talk.EchoPort)...))
	for i, taken := range outbound {
		status, err := taken.status()
		require.NoError(t, err)
		spec := busy("tcp", peer.at(talk.EchoPort)[i])
		spec.Local = status.Local
		inherited = append(inherited, heir.open(spec))
	}
	requireFlowing(s, slices.Concat(streams, inherited))

	require.Contains(t, peer.inNamespace("nft list tables"), "drover-carry")
	for _, stream := range slices.Concat(streams, inherited) {
		require.NoError(t, stream.close())
	}
	// Sockets would wait a minute in TIME_WAIT.
	for _, end := range []*talker{mover, peer} {
		Eventually(t, func() error {
			tables := end.inNamespace("ss -K state time-wait >/dev/null; nft list tables")
			return Expect(!strings.Contains(tables, "drover-carry"), "%s still has %s", end.Name, tables)
		})
	}
}

// The lab's CNI enforces no NetworkPolicy, so the nodes get the rules that a netfilter-based one would write.
func TestStatefulPolicyHolds(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const guarded = 7100
	pod := talkerPod("mover", Node1)
	pod.Spec.Containers[0].Args = []string{fmt.Sprint("-echo=", guarded)}
	talkers := startTalkers(s, pod, talkerPod("friend", Node3), talkerPod("stranger", Node3))
	mover, friend, stranger := talkers[0], talkers[1], talkers[2]
	firewall(s, fmt.Sprintf(`chain guard {
		type filter hook forward priority -1
		ct state established,related accept
		ip saddr %[2]s tcp dport %[1]d tcp flags == syn accept
		ip6 saddr %[3]s tcp dport %[1]d tcp flags == syn accept
		meta l4proto { tcp, udp } th dport %[1]d drop
		meta l4proto { tcp, udp } th sport %[1]d drop
	}`, guarded, friend.Status.PodIPs[0].IP, friend.Status.PodIPs[1].IP), Lab.Nodes...)
	allowed := friend.dial("tcp", mover.at(guarded)...)
	requireFlowing(s, allowed)
	// Two sockets that have chosen each other, and that policy keeps apart.
	mover.open(talk.Spec{Network: "udp", Local: mover.at(7003)[0], Address: stranger.at(guarded)[0], Echo: true})
	spec := busy("udp", mover.at(7003)[0])
	spec.Local = stranger.at(guarded)[0]
	denied := stranger.open(spec)

	assert.Empty(t, mover.moveTo(Node2).Resets)
	requireFlowing(s, slices.Concat(allowed, friend.dial("tcp", mover.at(guarded)...)))
	for _, address := range mover.at(guarded) {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		_, err := stranger.remote().Open(ctx, "denied", busy("tcp", address))
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	status, err := denied.status()
	require.NoError(t, err)
	assert.Zero(t, status.Echoed)
}
