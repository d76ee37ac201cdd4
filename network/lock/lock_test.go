package lock

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/networktest"
)

func prepare(t *testing.T, pod network.Pod) *Lock {
	t.Helper()
	lock, err := Prepare(pod)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, lock.Close()) })
	return lock
}

// dialOnce starts a connection and waits until the lock holds its SYN. The client's firewall
// drops any further SYN, so only the held one can open the connection.
func dialOnce(t *testing.T, client network.Pod, lock *Lock, i int, to netip.AddrPort) func() net.Conn {
	t.Helper()
	networktest.RunIn(t, client, `nft 'table inet once { chain out { type filter hook output priority 0; tcp flags syn limit rate over 1/day burst 1 packets drop; }; }'`)
	var conn net.Conn
	done := make(chan error, 1)
	go func() {
		done <- client.Enter(func() (err error) {
			conn, err = net.DialTimeout("tcp", to.String(), networktest.Patience)
			return err
		})
	}()
	awaitHeld(t, lock, i)
	return func() net.Conn {
		require.NoError(t, <-done)
		t.Cleanup(func() { _ = conn.Close() })
		networktest.RunIn(t, client, "nft delete table inet once")
		return conn
	}
}

func awaitHeld(t *testing.T, lock *Lock, i int) {
	t.Helper()
	require.Eventually(t, func() bool {
		n, err := unix.IoctlGetInt(lock.holds[0].queues[i], unix.SIOCINQ)
		return err == nil && n > 0
	}, networktest.Patience, time.Millisecond)
}

func TestLockHoldsTrafficUntilRelease(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
		listener, datagrams := networktest.Listen(t, pod, ":80"), networktest.ListenUDP(t, pod, ":53")
		remote := networktest.Dial(t, client, "tcp", networktest.At(pod.Addrs[i], 80))
		served := networktest.AcceptOne(t, listener)
		local := networktest.Dial(t, pod, "tcp", []string{"127.0.0.1:80", "[::1]:80"}[i])
		servedLocal := networktest.AcceptOne(t, listener)
		udp := networktest.Dial(t, client, "udp", networktest.At(pod.Addrs[i], 53))

		lock := prepare(t, pod)
		networktest.Converse(t, remote, served)
		networktest.ConverseUDP(t, udp, datagrams)
		networktest.Timed(t, "Engage", lock.Engage)
		require.NoError(t, lock.Engage())

		connected := dialOnce(t, client, lock, i, netip.AddrPortFrom(pod.Addrs[i], 80))
		bulk := strings.Repeat("in", 5000)
		networktest.Send(t, remote, bulk)
		networktest.Send(t, served, "out")
		networktest.Send(t, local, "loop")
		networktest.Send(t, udp, bulk) // in fragments
		for _, conn := range []net.Conn{served, remote, servedLocal, datagrams.(net.Conn)} {
			networktest.ExpectError(t, conn, os.ErrDeadlineExceeded, networktest.Silence)
		}

		networktest.Timed(t, "Release", func() error { return lock.Release() })
		require.NoError(t, lock.Release())
		networktest.Converse(t, connected(), networktest.AcceptOne(t, listener))
		networktest.Expect(t, served, bulk)
		networktest.Expect(t, remote, "out")
		networktest.Expect(t, servedLocal, "loop")
		networktest.ExpectDatagram(t, datagrams, bulk)
		networktest.ConverseUDP(t, udp, datagrams) // a duplicate would come first
	})
}

func TestLockReplaysOffloadedSegments(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI)
		listener := networktest.Listen(t, pod, ":80")
		remote := networktest.Dial(t, client, "tcp", networktest.At(pod.Addrs[i], 80))
		served := networktest.AcceptOne(t, listener)
		lock := prepare(t, pod)
		require.NoError(t, lock.Engage())
		bulk := strings.Repeat("x", 5000)
		networktest.Send(t, remote, bulk)
		awaitHeld(t, lock, i)
		networktest.RunIn(t, client, `nft 'table inet mute { chain out { type filter hook output priority 0; meta l4proto tcp drop; }; }'`)
		require.NoError(t, lock.Release())
		networktest.Expect(t, served, bulk)
	})
}

func TestHoldIsBounded(t *testing.T) {
	pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.BridgeCNI)
	server := networktest.ListenUDP(t, pod, ":53")
	flood := networktest.Dial(t, client, "udp", networktest.At(pod.Addrs[0], 9))
	udp := networktest.Dial(t, client, "udp", networktest.At(pod.Addrs[0], 53))
	networktest.ConverseUDP(t, udp, server)
	lock := prepare(t, pod)
	require.NoError(t, lock.Engage())
	networktest.Send(t, udp, "early")
	for range holdBytes / 1000 {
		networktest.Send(t, flood, strings.Repeat("x", 1000))
	}
	stats, err := unix.GetsockoptTpacketStats(lock.holds[0].queues[0], unix.SOL_PACKET, unix.PACKET_STATISTICS)
	require.NoError(t, err)
	require.NotZero(t, stats.Drops)
	networktest.Timed(t, "Release", func() error { return lock.Release() })
	networktest.ExpectDatagram(t, server, "early")
}

func TestLockPassesRepairPackets(t *testing.T) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	server := networktest.ListenUDP(t, pod, ":53")
	require.NoError(t, prepare(t, pod).Engage())
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, 0xC114) })
	}}
	networktest.Send(t, networktest.Open(t, pod, func() (net.Conn, error) { return dialer.Dial("udp", networktest.At(pod.Addrs[0], 53)) }), "repair")
	networktest.ExpectDatagram(t, server, "repair")
}

func TestLockOutlivesItsProcess(t *testing.T) {
	pod, client := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.BridgeCNI)
	networktest.Listen(t, pod, ":80")
	address := networktest.At(pod.Addrs[0], 80)
	first := prepare(t, pod)
	require.NoError(t, first.Engage())
	rules := networktest.RunIn(t, pod, "nft list ruleset")
	networktest.Timed(t, "Close", first.Close)
	require.ErrorContains(t, first.Release(), "closed")
	require.ErrorContains(t, networktest.TryDial(client, address, networktest.Silence), "timeout")

	second := prepare(t, pod)
	require.Equal(t, rules, networktest.RunIn(t, pod, "nft list ruleset"))
	require.NoError(t, second.Release())
	require.NoError(t, networktest.TryDial(client, address, networktest.Patience))

	require.NoError(t, second.Engage())
	require.NoError(t, Remove(pod))
	require.NoError(t, Remove(pod))
	require.Empty(t, networktest.RunIn(t, pod, "nft list ruleset"))
	require.NoError(t, networktest.TryDial(client, address, networktest.Patience))
}

func TestCleanUpAfterTheNamespaceIsGone(t *testing.T) {
	unmounted := filepath.Join(t.TempDir(), "unmounted")
	require.NoError(t, os.WriteFile(unmounted, nil, 0o600))
	for _, path := range []string{unmounted, "/run/netns/removed"} {
		pod := network.Pod{NetNS: path, Addrs: []netip.Addr{netip.MustParseAddr("10.1.0.250")}}
		require.NoError(t, Remove(pod))
		require.NoError(t, Forward(pod, []netip.Addr{netip.MustParseAddr("10.1.0.251")}))
		require.NoError(t, ResetForwarded(pod))
		_, err := Prepare(pod)
		require.ErrorContains(t, err, "gone")
	}
}

func TestPrepareLockRefusesBadPods(t *testing.T) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	for want, bad := range map[string]network.Pod{
		"node's network namespace": {NetNS: "/proc/thread-self/ns/net", Addrs: pod.Addrs},
		"no network namespace":     {Addrs: pod.Addrs},
		"no address":               {NetNS: pod.NetNS},
		"not a pod address":        {NetNS: pod.NetNS, Addrs: []netip.Addr{{}}},
		"no interface":             {NetNS: pod.NetNS, Addrs: []netip.Addr{netip.MustParseAddr("10.9.9.9")}},
	} {
		_, err := Prepare(bad)
		require.ErrorContains(t, err, want)
	}
	require.Empty(t, networktest.RunIn(t, pod, "nft list ruleset"))
}
