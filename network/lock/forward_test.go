package lock

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/networktest"
)

// eachPath runs a test for each CNI and family, with clients that use the pod's address or a Service.
func eachPath(t *testing.T, test func(t *testing.T, i int, old, replacement, client network.Pod, entry netip.Addr)) {
	for name, plugin := range map[string]networktest.CNI{"bridge": networktest.BridgeCNI, "routed": networktest.RoutedCNI} {
		t.Run(name+"/direct", func(t *testing.T) {
			networktest.EachFamily(t, func(t *testing.T, i int) {
				old := networktest.NewPod(t, plugin)
				test(t, i, old, networktest.NewPod(t, plugin), networktest.NewPod(t, plugin), old.Addrs[i])
			})
		})
		t.Run(name+"/service", func(t *testing.T) {
			networktest.EachFamily(t, func(t *testing.T, i int) {
				old := networktest.NewPod(t, plugin)
				test(t, i, old, networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewService(t, old.Addrs[i]))
			})
		})
	}
}

func TestTheForwardReachesAReplacementThatWearsTheOldAddress(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, _, client network.Pod, entry netip.Addr) {
		replacement := networktest.NewPod(t, networktest.RoutedCNI) // As on another node.
		require.NoError(t, address.Wear(replacement, old.Addrs))
		listener, datagrams := networktest.Listen(t, replacement, ":80"), networktest.ListenUDP(t, replacement, ":53")

		require.NoError(t, Forward(old, replacement.Addrs))

		networktest.Converse(t, networktest.Dial(t, client, "tcp", networktest.At(entry, 80)), networktest.AcceptOne(t, listener))
		networktest.ConverseUDP(t, networktest.Dial(t, client, "udp", networktest.At(entry, 53)), datagrams)
	})
}

func TestForward(t *testing.T) {
	eachPath(t, func(t *testing.T, i int, old, replacement, client network.Pod, entry netip.Addr) {
		oldListener, oldDatagrams := networktest.Listen(t, old, ":80"), networktest.ListenUDP(t, old, ":53")
		listener, datagrams := networktest.Listen(t, replacement, ":80"), networktest.ListenUDP(t, replacement, ":53")
		lock := prepare(t, old)
		idle := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		networktest.Converse(t, idle, networktest.AcceptOne(t, oldListener))
		waiting := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		networktest.AcceptOne(t, oldListener)
		unaccepted := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		upstream := networktest.Listen(t, client, ":5432")
		networktest.Dial(t, old, "tcp", networktest.At(client.Addrs[i], 5432))
		outbound := networktest.AcceptOne(t, upstream)
		udp := networktest.Dial(t, client, "udp", networktest.At(entry, 53))
		networktest.ConverseUDP(t, udp, oldDatagrams)

		require.NoError(t, lock.Engage())
		connected := dialOnce(t, client, lock, i, netip.AddrPortFrom(entry, 80))
		networktest.Send(t, waiting, "request")
		networktest.Send(t, udp, "held")
		networktest.Timed(t, "Forward", func() error { return lock.Forward(replacement.Addrs) })

		for _, conn := range []net.Conn{idle, waiting, unaccepted, outbound} {
			networktest.ExpectError(t, conn, syscall.ECONNRESET, networktest.Patience)
		}
		held, heldServed := connected(), networktest.AcceptOne(t, listener)
		networktest.Converse(t, held, heldServed)
		networktest.ExpectDatagram(t, datagrams, "held")
		networktest.ConverseUDP(t, udp, datagrams)

		require.NoError(t, lock.Close())
		require.NoError(t, Forward(old, replacement.Addrs))
		networktest.Converse(t, held, heldServed)
		networktest.Converse(t, networktest.Dial(t, client, "tcp", networktest.At(entry, 80)), networktest.AcceptOne(t, listener))
	})
}

func TestResetForwarded(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, replacement, client network.Pod, entry netip.Addr) {
		listener := networktest.Listen(t, replacement, ":80")
		require.NoError(t, ResetForwarded(old), "without a forward")
		require.NoError(t, Forward(old, replacement.Addrs))
		var ends []net.Conn
		for range 50 {
			a, b := networktest.Dial(t, client, "tcp", networktest.At(entry, 80)), networktest.AcceptOne(t, listener)
			networktest.Converse(t, a, b)
			ends = append(ends, a, b)
		}
		download, source := networktest.Dial(t, client, "tcp", networktest.At(entry, 80)), networktest.AcceptOne(t, listener)
		ended := make(chan error, 2)
		go func() {
			for chunk := make([]byte, 4096); ; {
				if _, err := source.Write(chunk); err != nil {
					ended <- err
					return
				}
			}
		}()
		go func() { _, err := io.Copy(io.Discard, download); ended <- err }()
		require.NoError(t, download.SetDeadline(time.Now().Add(networktest.Patience)))
		require.NoError(t, source.SetDeadline(time.Now().Add(networktest.Patience)))

		networktest.Timed(t, "ResetForwarded", func() error { return ResetForwarded(old) })
		for _, conn := range ends {
			networktest.ExpectError(t, conn, syscall.ECONNRESET, networktest.Patience)
		}
		require.ErrorIs(t, <-ended, syscall.ECONNRESET)
		require.ErrorIs(t, <-ended, syscall.ECONNRESET)
		require.ErrorIs(t, networktest.TryDial(client, networktest.At(entry, 80), networktest.Patience), syscall.ECONNREFUSED)
		require.NoError(t, ResetForwarded(old))
	})
}

func TestForwardToALockedReplacement(t *testing.T) {
	old, replacement, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	parked := prepare(t, replacement)
	require.NoError(t, parked.Engage())
	require.NoError(t, Forward(old, replacement.Addrs))
	connected := dialOnce(t, client, parked, 0, netip.AddrPortFrom(old.Addrs[0], 80))
	listener := networktest.Listen(t, replacement, ":80")
	require.NoError(t, parked.Release())
	networktest.Converse(t, connected(), networktest.AcceptOne(t, listener))
}

func TestForwardNeedsACommonFamily(t *testing.T) {
	old := networktest.NewPod(t, networktest.BridgeCNI)
	v6 := old.Addrs[1:]
	old.Addrs = old.Addrs[:1]
	require.ErrorContains(t, Forward(old, v6), "no family in common")
}

func TestForwardEndsThoughASparedFlowHasHeldPackets(t *testing.T) {
	old, replacement, client := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	listener, lock := networktest.Listen(t, old, ":80"), prepare(t, old)
	conn := networktest.Dial(t, client, "tcp", networktest.At(old.Addrs[0], 80))
	networktest.Converse(t, conn, networktest.AcceptOne(t, listener))
	require.NoError(t, lock.Engage())
	census, err := flows.TakeCensus(old, noStrangers)
	require.NoError(t, err)
	require.NoError(t, lock.Spare(census.Flows, nil))
	networktest.Send(t, conn, "held")

	require.NoError(t, lock.Forward(replacement.Addrs))

	closed := make(chan error, 1)
	go func() { closed <- lock.Close() }()
	select {
	case err := <-closed:
		require.NoError(t, err)
	case <-time.After(networktest.Patience):
		t.Fatal("the packet goes round and round")
	}
}
