package e2e

import (
	"errors"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/game"
	. "drover.dev/drover/test/harness"
)

type player struct {
	where  string
	server netip.AddrPort
	heard  func() game.Tally
}

func playFrom(s *Space, machine *cluster.Machine, servers ...netip.AddrPort) (players []player) {
	for _, server := range servers {
		var conn *net.UDPConn
		require.NoError(s, machine.InNetwork(func() (err error) { conn, err = net.ListenUDP("udp", nil); return err }))
		s.Cleanup(func() { _ = conn.Close() })
		players = append(players, player{machine.Name, server, game.Play(conn, server).Heard})
	}
	return players
}

func playIn(s *Space, pod *corev1.Pod, servers ...netip.AddrPort) (players []player) {
	for _, server := range servers {
		path := "/game/" + server.String()
		_, err := Request(s.Context(), http.MethodPost, AddressOf(pod, SubjectPort), path)
		require.NoError(s, err)
		players = append(players, player{pod.Name, server, func() game.Tally { return getJSON[game.Tally](s, pod, path) }})
	}
	return players
}

// requirePlaying requires that each player is answered, and has never heard another address than the one it dials.
func requirePlaying(s *Space, players []player) {
	s.Helper()
	var before []int
	for _, p := range players {
		before = append(before, p.heard()[p.server])
	}
	Eventually(s.T, func() (err error) {
		for i, p := range players {
			heard := p.heard()
			require.Subset(s, []netip.AddrPort{p.server}, heard.Addresses(), "the player on %s", p.where)
			err = errors.Join(err, Expect(heard[p.server] > before[i], "the player on %s hears nothing from %s", p.where, p.server))
		}
		return err
	})
}

func TestAUDPServerKeepsItsPlayers(t *testing.T) {
	Long(t)
	for name, keepsName := range map[string]bool{"of a Deployment": false, "bare": true} {
		t.Run(name, func(t *testing.T) {
			s := NewSpace(t)
			if keepsName {
				s.Create(SubjectPod("server"))
			} else {
				s.Create(DeploymentOf(Preferring(Node1, SubjectPod("server")), 1))
			}
			keepPlayers(s)
		})
	}
}

// gatherPlayers returns how many there are, and a check that a pod still has them all.
func gatherPlayers(s *Space) (count int, requireAll func(server *corev1.Pod)) {
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "game"}, Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeNodePort, Selector: map[string]string{"app": "server"}, IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		Ports: []corev1.ServicePort{{Name: "udp", Port: game.Port, Protocol: corev1.ProtocolUDP}, {Name: "tcp", Port: SubjectPort}},
	}}
	s.Create(service)
	pod, server := s.Start(StockPodOn("player", Node3)), s.PodOf("server")
	require.Equal(s, Node1.Name, server.Spec.NodeName)
	s.State(server)
	_, err := Request(s.Context(), http.MethodPost, AddressOf(server, SubjectPort), "/game/server")
	require.NoError(s, err)
	var inCluster, nodePorts []netip.AddrPort
	for i, addr := range addrsOf(server) {
		clusterIP := netip.MustParseAddr(service.Spec.ClusterIPs[i])
		awaitRouted(s, subjectAt(clusterIP))
		inCluster = append(inCluster, netip.AddrPortFrom(addr, game.Port), netip.AddrPortFrom(clusterIP, game.Port))
		nodePorts = append(nodePorts, netip.AddrPortFrom(Node3.IPs[i], uint16(service.Spec.Ports[0].NodePort)))
	}
	fromNode := inCluster
	if Lab.CNI == cluster.CNIFlannel {
		// A node's route to the first node's pods goes with that node, and an unbound socket then sends from another address.
		fromNode = []netip.AddrPort{inCluster[1], inCluster[3]}
	}
	players := slices.Concat(playIn(s, pod, inCluster...), playFrom(s, Node2, fromNode...), playFrom(s, Lab.ControlPlane, nodePorts...))
	requirePlaying(s, players)
	known := getJSON[game.Tally](s, server, "/game/server").Addresses()
	require.Len(s, known, len(players))
	return len(players), func(server *corev1.Pod) {
		requirePlaying(s, players)
		require.Equal(s, known, getJSON[game.Tally](s, server, "/game/server").Addresses(), "the server's players")
	}
}

func keepPlayers(s *Space) {
	players, requireAll := gatherPlayers(s)
	server := s.PodOf("server")
	for _, to := range []*cluster.Machine{Node2, Node3} {
		var m *Migration
		m, server = s.Succeeded(s.BeginAsGiven(Spec{PodName: server.Name, TargetNode: to.Name}), v1alpha1.StrategyLive)
		requireAll(server)
		assert.EqualValues(s, players, m.Status.Connections.UDPKept, m.Status.Message)
		assert.Zero(s, m.Status.Connections.UDPLost)
	}
	s.RemoveNode(Node1)
	requireAll(server)
}
