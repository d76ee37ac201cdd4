package lock

import (
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/networktest"
	"drover.dev/drover/network/setup"
)

func addrOf(a net.Addr) netip.Addr { return netip.MustParseAddrPort(a.String()).Addr().Unmap() }

func TestAdoptAddresses(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		// Other pods already have the two old addresses.
		heirs := []network.Pod{networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)}
		pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI)
		now := pod.Addrs[i]
		for _, heir := range append(heirs, heirs...) {
			require.NoError(t, address.Adopt(pod, heir.Addrs, setup.HasFirewall))
		}
		first, second := heirs[0].Addrs[i], heirs[1].Addrs[i]
		listeners := map[uint16]*net.TCPListener{
			80: networktest.Listen(t, pod, networktest.At(first, 80)), 81: networktest.Listen(t, pod, networktest.At(second, 81)),
			82: networktest.Listen(t, pod, networktest.At(now, 82)), 83: networktest.Listen(t, pod, ":83"),
		}
		datagrams := networktest.ListenUDP(t, pod, networktest.At(first, 53))

		for _, from := range []network.Pod{client, pod, heirs[0], heirs[1]} {
			for port, listener := range listeners {
				conn := networktest.Dial(t, from, "tcp", networktest.At(now, port))
				networktest.Converse(t, conn, networktest.AcceptOne(t, listener))
			}
			networktest.ConverseUDP(t, networktest.Dial(t, from, "udp", networktest.At(now, 53)), datagrams)
			require.ErrorIs(t, networktest.TryDial(from, networktest.At(now, 84), networktest.Patience), syscall.ECONNREFUSED)
		}

		for _, heir := range heirs {
			listener := networktest.Listen(t, heir, ":80")
			conn := networktest.Dial(t, pod, "tcp", networktest.At(heir.Addrs[i], 80))
			require.Equal(t, now, addrOf(conn.LocalAddr()))
			networktest.Converse(t, conn, networktest.AcceptOne(t, listener))
			networktest.Converse(t, networktest.Dial(t, client, "tcp", networktest.At(heir.Addrs[i], 80)), networktest.AcceptOne(t, listener))
		}

		peer := networktest.ListenUDP(t, client, ":53")
		_, err := datagrams.WriteTo([]byte("first"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(client.Addrs[i], 53)))
		require.NoError(t, err)
		from := networktest.ExpectDatagram(t, peer, "first")
		require.Equal(t, now, addrOf(from))
		_, err = peer.WriteTo([]byte("reply"), from)
		require.NoError(t, err)
		networktest.ExpectDatagram(t, datagrams, "reply")

		used, err := flows.UsedAddresses(pod, noneHeld)
		require.NoError(t, err)
		require.ElementsMatch(t, slices.Concat(pod.Addrs, []netip.Addr{first, second}), used)
	})
}

func TestAdoptedAddressIsNotClaimedOnTheLink(t *testing.T) {
	pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI)
	old := []netip.Addr{netip.MustParseAddr("10.1.255.250"), netip.MustParseAddr("fd00:1::ffff")}
	require.NoError(t, address.Adopt(pod, old, setup.HasFirewall))
	networktest.Listen(t, pod, ":80")
	for _, addr := range old {
		require.Error(t, networktest.TryDial(client, networktest.At(addr, 80), networktest.Silence))
		require.NotContains(t, networktest.RunIn(t, client, "ip neigh show "+addr.String()), "lladdr")
	}
}

func TestForwardReachesAdoptedListenersOverTwoMoves(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		first, second, third, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
		to := networktest.At(first.Addrs[i], 80)
		var previous net.Conn
		for _, move := range [][2]network.Pod{{first, second}, {second, third}} {
			require.NoError(t, address.Adopt(move[1], first.Addrs, setup.HasFirewall))
			listener := networktest.Listen(t, move[1], to)
			require.NoError(t, Forward(move[0], move[1].Addrs))
			if previous != nil {
				networktest.ExpectError(t, previous, syscall.ECONNRESET, networktest.Patience)
			}
			previous = networktest.Dial(t, client, "tcp", to)
			networktest.Converse(t, previous, networktest.AcceptOne(t, listener))
		}
		require.NoError(t, ResetForwarded(first))
		networktest.ExpectError(t, previous, syscall.ECONNRESET, networktest.Patience)
	})
}

// A busy client comes back to a port while the server's end is still in TIME_WAIT.
func TestAnAdoptedListenerTakesAPortAgain(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		old, pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI)
		require.NoError(t, address.Adopt(pod, old.Addrs, setup.HasFirewall))
		listener := networktest.Listen(t, pod, networktest.At(old.Addrs[i], 80))
		dialer := net.Dialer{Timeout: networktest.Patience, LocalAddr: &net.TCPAddr{Port: 4000}}
		for range 2 {
			conn := networktest.Open(t, client, func() (net.Conn, error) { return dialer.Dial("tcp", networktest.At(pod.Addrs[i], 80)) })
			require.NoError(t, networktest.AcceptOne(t, listener).Close())
			networktest.ExpectError(t, conn, io.EOF, networktest.Patience)
			require.NoError(t, conn.Close())
			require.Eventually(t, func() bool { return networktest.RunIn(t, client, "ss -Htan") == "" }, networktest.Patience, time.Millisecond)
		}
	})
}
