package lock

import (
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
	"drover.dev/drover/network/setup"
)

func TestRedirectedConnectionsSurviveMoves(t *testing.T) {
	// The end-to-end test has the other two combinations.
	for i, back := range []string{"nft", "legacy"} {
		t.Run(back+" "+kernel.Families[i].Name, func(t *testing.T) {
			pod, peer := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
			const unscaled = "echo 0 >/proc/sys/net/ipv4/tcp_window_scaling\n"
			networktest.Configure(t, pod, unscaled+strings.ReplaceAll(networktest.MeshSetup, "BACK", back))
			first, remote := pod.Addrs[i], networktest.Listen(t, peer, ":90")
			// Each pair is two ends of a connection, of which those in the pod are restored.
			var inPod []*net.Conn
			var pairs [][2]*net.Conn
			var inbound, outbound, anywhere, bound *net.TCPListener
			listenIn := func(pod network.Pod) {
				inbound, outbound, anywhere, bound = networktest.Listen(t, pod, ":15006"), networktest.Listen(t, pod, ":15001"), networktest.Listen(t, pod, ":81"), networktest.Listen(t, pod, networktest.At(first, 80))
			}
			connect := func() {
				add := func(client, server net.Conn, clientMoves, serverMoves bool) {
					networktest.Converse(t, client, server)
					pairs = append(pairs, [2]*net.Conn{&client, &server})
					for end, moves := range map[*net.Conn]bool{&client: clientMoves, &server: serverMoves} {
						if moves {
							inPod = append(inPod, end)
						}
					}
				}
				sidecar := func(from netip.Addr, to string) net.Conn {
					dialer := net.Dialer{Timeout: networktest.Patience, KeepAlive: -1, LocalAddr: &net.TCPAddr{IP: from.AsSlice()}, Control: func(_, _ string, c syscall.RawConn) error {
						return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, 1337) })
					}}
					return networktest.Open(t, pod, func() (net.Conn, error) { return dialer.Dial("tcp", to) })
				}
				passthrough := []netip.Addr{netip.MustParseAddr("127.0.0.6"), netip.IPv6Loopback()}[i]
				add(networktest.Dial(t, peer, "tcp", networktest.At(pod.Addrs[i], 80)), networktest.AcceptOne(t, inbound), false, true)
				add(sidecar(passthrough, networktest.At(pod.Addrs[i], 80)), networktest.AcceptOne(t, bound), true, true)
				add(sidecar(passthrough, networktest.At(pod.Addrs[i], 81)), networktest.AcceptOne(t, anywhere), true, true)
				add(sidecar(netip.Addr{}, networktest.At(pod.Addrs[i], 81)), networktest.AcceptOne(t, anywhere), true, true)
				add(networktest.Dial(t, pod, "tcp", networktest.At(peer.Addrs[i], 90)), networktest.AcceptOne(t, outbound), true, true)
				add(networktest.Dial(t, pod, "tcp", networktest.At(passthrough, 82)), networktest.AcceptOne(t, anywhere), true, true)
				add(sidecar(netip.Addr{}, networktest.At(peer.Addrs[i], 90)), networktest.AcceptOne(t, remote), true, false)
			}
			listenIn(pod)
			connect()
			for range 3 {
				for _, end := range inPod {
					settle(t, *end)
				}
				replacement := networktest.NewPod(t, networktest.BridgeCNI)
				m := pause(t, pod, replacement, peer)
				networktest.CarrySetup(t, new(setup.Installer), pod, replacement)
				require.NoError(t, AdmitPathTest(m.routes[0]))
				passes, err := TestPath(replacement, m.routes[0].Next)
				require.NoError(t, err)
				require.True(t, passes)
				listenIn(replacement)
				for _, end := range inPod {
					*end = restore(t, *end, replacement)
				}
				m.commit()
				pod = replacement
				for _, pair := range pairs {
					t.Log((*pair[0]).LocalAddr(), "to", (*pair[1]).LocalAddr())
					networktest.Converse(t, *pair[0], *pair[1])
				}
				connect()
			}
		})
	}
}
