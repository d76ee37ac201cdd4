package lock

import (
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
	"drover.dev/drover/network/setup"
)

func control(t *testing.T, conn net.Conn, f func(fd int)) {
	t.Helper()
	raw, err := conn.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { f(int(fd)) }))
}

func sockaddr(a net.Addr) unix.Sockaddr {
	at := netip.MustParseAddrPort(a.String())
	if at.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

// restore does what CRIU does, for a connection whose queues are empty.
func restore(t *testing.T, conn net.Conn, into network.Pod) net.Conn {
	t.Helper()
	const receiveQueue, sendQueue = 1, 2
	set := func(fd, option, value int) { require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_TCP, option, value)) }
	var fd int
	require.NoError(t, into.Enter(func() (err error) {
		fd, err = unix.Socket(int(kernel.FamilyOf(addrOf(conn.LocalAddr())).Proto), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	set(fd, unix.TCP_REPAIR, 1)
	control(t, conn, func(old int) {
		mark, err := unix.GetsockoptInt(old, unix.SOL_SOCKET, unix.SO_MARK)
		require.NoError(t, err)
		require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark))
		set(old, unix.TCP_REPAIR, 1)
		for _, queue := range []int{receiveQueue, sendQueue} {
			set(old, unix.TCP_REPAIR_QUEUE, queue)
			seq, err := unix.GetsockoptInt(old, unix.SOL_TCP, unix.TCP_QUEUE_SEQ)
			require.NoError(t, err)
			set(fd, unix.TCP_REPAIR_QUEUE, queue)
			set(fd, unix.TCP_QUEUE_SEQ, seq)
		}
		set(old, unix.TCP_REPAIR, 0)
	})
	require.NoError(t, unix.Bind(fd, sockaddr(conn.LocalAddr())))
	require.NoError(t, unix.Connect(fd, sockaddr(conn.RemoteAddr())))
	set(fd, unix.TCP_REPAIR, 0)
	file := os.NewFile(uintptr(fd), "restored")
	defer func() { _ = file.Close() }()
	return networktest.Open(t, into, func() (net.Conn, error) { return net.FileConn(file) })
}

// patientTimers keeps the pod's sockets from sending anything again within a test. It also turns
// off window scaling, which restore leaves out.
func patientTimers(t *testing.T, pod network.Pod) {
	t.Helper()
	networktest.RunIn(t, pod, `echo 0 >/proc/sys/net/ipv4/tcp_early_retrans; echo 0 >/proc/sys/net/ipv4/tcp_window_scaling
for family in -4 -6; do ip $family route | while read -r route; do ip $family route change $route rto_min 60s; done; done`)
}

// move is a move in its pause, with one node for all pods.
type move struct {
	t                *testing.T
	node             flows.Node
	old, replacement network.Pod
	source, target   *Lock
	census           flows.Census
	routes           []flows.Route
}

func pause(t *testing.T, old, replacement network.Pod, peers ...network.Pod) *move {
	t.Helper()
	m := &move{t: t, node: peers, old: old, replacement: replacement, source: prepare(t, old), target: prepare(t, replacement)}
	used, err := flows.UsedAddresses(old, noneHeld)
	require.NoError(t, err)
	require.NoError(t, address.Adopt(replacement, used, setup.HasFirewall))
	require.NoError(t, m.target.Engage())
	require.NoError(t, m.source.Engage())
	m.census, err = flows.TakeCensus(old, noStrangers)
	require.NoError(t, err)
	ends, err := m.node.Locate(m.census.Flows, replacement.Addrs)
	require.NoError(t, err)
	for i, end := range ends {
		require.True(t, end.Next.Valid(), "%v has no end", m.census.Flows[i])
		m.routes = append(m.routes, flows.Route{Flow: m.census.Flows[i], Next: end.Next})
	}
	require.NoError(t, m.source.Spare(m.census.Flows, m.census.Closing))
	return m
}

func (m *move) commit() {
	t := m.t
	t.Helper()
	for range 2 {
		switched, err := m.node.Switch(m.routes)
		require.NoError(t, err)
		require.NotContains(t, switched, false)
		require.NoError(t, flows.Carry(m.replacement, m.routes, m.census.Loops))
	}
	require.NoError(t, m.target.Release())
	inlet, err := OpenInlet(m.replacement)
	require.NoError(t, err)
	defer inlet.Close()
	frames, err := m.source.Held(0)
	require.NoError(t, err)
	for _, frame := range frames {
		for _, r := range m.routes {
			if frame.Tuple() == r.Wire.Reverse() {
				inlet.Deliver(frame, r.Next.Reverse())
			}
		}
	}
	require.NoError(t, m.source.Forward(m.replacement.Addrs))
	require.NoError(t, flows.Forget(m.census.Flows))
}

// settle waits until all that the connection has sent is acknowledged.
func settle(t *testing.T, conn net.Conn) {
	t.Helper()
	control(t, conn, func(fd int) {
		require.Eventually(t, func() bool { n, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ); return err == nil && n == 0 }, networktest.Patience, time.Millisecond)
	})
}

func TestCarryDeliversHeldSegments(t *testing.T) {
	eachPath(t, func(t *testing.T, i int, old, replacement, client network.Pod, entry netip.Addr) {
		patientTimers(t, client)
		listener := networktest.Listen(t, old, ":80")
		remote := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		served := networktest.AcceptOne(t, listener)

		for _, replacement := range []network.Pod{replacement, networktest.NewPod(t, networktest.BridgeCNI)} {
			patientTimers(t, replacement)
			m := pause(t, old, replacement, client)
			require.Len(t, m.routes, 1)
			bulk := strings.Repeat("held", 1000)
			networktest.Send(t, remote, bulk)
			awaitHeld(t, m.source, i)
			served = restore(t, served, replacement)
			m.commit()
			require.NoError(t, networktest.Run("ip link del "+old.UID))
			networktest.Expect(t, served, bulk)
			networktest.Converse(t, remote, served)
			settle(t, served)
			old = replacement
		}

		left, err := flows.Sweep(client)
		require.NoError(t, err)
		require.Equal(t, 1, left.Ends)
		require.Len(t, left.Connections, 1)
		require.Contains(t, old.Addrs, left.Connections[0].Via)
		require.NoError(t, served.(*net.TCPConn).SetLinger(0))
		require.NoError(t, served.Close())
		networktest.ExpectError(t, remote, syscall.ECONNRESET, networktest.Patience)
		for _, pod := range []network.Pod{client, old} {
			left, err = flows.Sweep(pod)
			require.NoError(t, err)
			require.Zero(t, left.Ends)
			require.NotContains(t, networktest.RunIn(t, pod, "nft list ruleset"), kernel.CarryTable.Name)
		}
	})
}

func TestAPeerWhoseSegmentsWereLostDoesNotSitOutItsBackOff(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, replacement, client network.Pod, entry netip.Addr) {
		listener := networktest.Listen(t, old, ":80")
		remote := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		served := networktest.AcceptOne(t, listener)
		sender := func() (info *unix.TCPInfo) {
			control(t, remote, func(fd int) { info, _ = unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO) })
			return info
		}
		// An acknowledgement is still due at the pause.
		networktest.RunIn(t, old, `nft 'add table inet mute; add chain inet mute output { type filter hook output priority 0; }; add rule inet mute output tcp sport 80 drop'`)
		networktest.Send(t, remote, "arrived")
		networktest.Expect(t, served, "arrived")
		m := pause(t, old, replacement, client)
		networktest.RunIn(t, old, "nft delete table inet mute")
		networktest.Send(t, remote, "lost")
		served = restore(t, served, replacement)
		require.NoError(t, m.source.Acknowledge())
		require.Eventually(t, func() bool { return sender().Retransmits > 2 }, networktest.Patience, time.Millisecond)
		_, err := m.node.Switch(m.routes)
		require.NoError(t, err)
		require.NoError(t, flows.Carry(replacement, m.routes, nil))
		// While no segment gets through, only the prompt can shorten the timer.
		networktest.RunIn(t, replacement, `nft 'add table inet deaf; add chain inet deaf input { type filter hook input priority 0; }; add rule inet deaf input tcp dport 80 drop'`)
		backoff := sender().Backoff

		require.NoError(t, m.target.Release(m.routes[0].Socket))

		require.Eventually(t, func() bool { return sender().Backoff < backoff }, networktest.Patience, time.Millisecond)
		networktest.RunIn(t, replacement, "nft delete table inet deaf")
		networktest.Expect(t, served, "lost")
		networktest.Converse(t, remote, served)
	})
}

func TestCarryKeepsTwoFlowsFromOnePortApart(t *testing.T) {
	old, replacement, client := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	patientTimers(t, client)
	listener := networktest.Listen(t, old, ":80")
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{Port: 4000}, Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
	}}
	from4000 := func(to netip.Addr) net.Conn {
		return networktest.Open(t, client, func() (net.Conn, error) { return dialer.Dial("tcp", networktest.At(to, 80)) })
	}
	direct, directServed := from4000(old.Addrs[0]), networktest.AcceptOne(t, listener)
	indirect, indirectServed := from4000(networktest.NewService(t, old.Addrs[0])), networktest.AcceptOne(t, listener)

	listener = networktest.Listen(t, replacement, ":80")
	m := pause(t, old, replacement, client)
	directServed, indirectServed = restore(t, directServed, replacement), restore(t, indirectServed, replacement)
	m.commit()
	// This one asks for the very tuple that the first now has on the wire.
	fresh := from4000(replacement.Addrs[0])
	networktest.Converse(t, fresh, networktest.AcceptOne(t, listener))
	networktest.Converse(t, direct, directServed)
	networktest.Converse(t, indirect, indirectServed)
}

func TestReleasePromptsWhatTheLockRefused(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
		patientTimers(t, pod)
		listener := networktest.Listen(t, pod, ":80")
		remote := networktest.Dial(t, client, "tcp", networktest.At(pod.Addrs[i], 80))
		served := networktest.AcceptOne(t, listener)
		lock := prepare(t, pod)
		require.NoError(t, lock.Engage())
		networktest.Send(t, served, "answer")
		require.NoError(t, lock.Release())
		networktest.Expect(t, remote, "answer")
	})
}

func TestClosingConnectionsFinishAtTheOldAddress(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, replacement, client network.Pod, entry netip.Addr) {
		listener := networktest.Listen(t, old, ":80")
		remote := networktest.Dial(t, client, "tcp", networktest.At(entry, 80))
		served := networktest.AcceptOne(t, listener)
		require.NoError(t, served.SetWriteDeadline(time.Now().Add(networktest.Silence)))
		written, _ := served.Write(make([]byte, 64<<20))
		require.NoError(t, served.Close())

		m := pause(t, old, replacement, client)
		require.Len(t, m.census.Closing, 1)
		m.commit()
		require.NoError(t, remote.SetReadDeadline(time.Now().Add(networktest.Patience)))
		read, err := io.Copy(io.Discard, remote)
		require.NoError(t, err)
		require.EqualValues(t, written, read)
	})
}

func TestDrainWaitsForAcceptAndHoldsNewConnections(t *testing.T) {
	pod, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
	listener := networktest.Listen(t, pod, ":80")
	lock := prepare(t, pod)
	waiting := networktest.Dial(t, client, "tcp", networktest.At(pod.Addrs[0], 80))
	ctx, cancel := context.WithTimeout(t.Context(), networktest.Silence)
	defer cancel()
	require.NoError(t, lock.Drain(ctx))
	require.Error(t, ctx.Err(), "it did not wait")
	census, err := flows.TakeCensus(pod, noStrangers)
	require.NoError(t, err)
	require.Len(t, census.Unaccepted, 1)

	networktest.Converse(t, waiting, networktest.AcceptOne(t, listener))
	connected := dialOnce(t, client, lock, 0, netip.AddrPortFrom(pod.Addrs[0], 80))
	require.NoError(t, lock.Drain(t.Context()))
	require.NoError(t, lock.Release())
	networktest.Converse(t, connected(), networktest.AcceptOne(t, listener))
}

func TestDrainHoldsConnectionsInsideThePodToo(t *testing.T) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	listener := networktest.Listen(t, pod, ":80")
	lock := prepare(t, pod)
	require.NoError(t, lock.Drain(t.Context()))
	require.ErrorContains(t, networktest.TryDial(pod, "127.0.0.1:80", networktest.Silence), "timeout")
	require.NoError(t, lock.Release())
	networktest.Converse(t, networktest.Dial(t, pod, "tcp", "127.0.0.1:80"), networktest.AcceptOne(t, listener))
}

func TestInterceptedSYNFallsBackToTheForward(t *testing.T) {
	old, replacement, client := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	listener := networktest.Listen(t, replacement, ":80")
	lock := prepare(t, old)
	require.NoError(t, lock.Intercept(replacement.Addrs))
	connected := dialOnce(t, client, lock, 0, netip.AddrPortFrom(old.Addrs[0], 80))
	frames, err := lock.Held(networktest.Patience)
	require.NoError(t, err)
	require.True(t, frames[0].Opens())
	require.NoError(t, lock.Replay(frames))
	networktest.Converse(t, connected(), networktest.AcceptOne(t, listener))

	// With nobody to renew the lease, one of the client's later SYNs is forwarded.
	require.NoError(t, lock.Close())
	networktest.Converse(t, networktest.Dial(t, client, "tcp", networktest.At(old.Addrs[0], 80)), networktest.AcceptOne(t, listener))
}

func TestPathIsTestedFromALockedPod(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		pod, peer := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
		require.NoError(t, prepare(t, pod).Engage())
		next := network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(pod.Addrs[i], 80), Dst: netip.AddrPortFrom(peer.Addrs[i], 4000)}
		for _, want := range []bool{true, false} {
			require.NoError(t, AdmitPathTest(flows.Route{Flow: flows.Flow{Admitted: true}, Next: next}))
			open, err := TestPath(pod, next)
			require.NoError(t, err)
			require.Equal(t, want, open)
			networktest.RunIn(t, peer, `nft 'table inet strict { chain in { type filter hook input priority 0; ct state new tcp flags != syn drop; }; }'`)
			next.Dst = netip.AddrPortFrom(peer.Addrs[i], 4001)
		}
	})
}

func TestNoConnectionOpensThroughAPathTest(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		pod, peer := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)
		own, far := netip.AddrPortFrom(pod.Addrs[i], kernel.PathTestPort), netip.AddrPortFrom(peer.Addrs[i], 4000)
		route := flows.Route{Next: network.Tuple{Protocol: network.UDP, Src: netip.AddrPortFrom(pod.Addrs[i], 80), Dst: far}}
		connect := func(from, to network.Pod, local, remote netip.AddrPort) error {
			listener := networktest.Open(t, to, func() (net.Listener, error) { return net.Listen("tcp", remote.String()) })
			defer func() { _ = listener.Close() }()
			return from.Enter(func() error {
				conn, err := (&net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(local), Timeout: 200 * time.Millisecond}).Dial("tcp", remote.String())
				if err == nil {
					_ = conn.Close()
				}
				return err
			})
		}
		passes := func() bool {
			require.NoError(t, AdmitPathTest(route))
			open, err := TestPath(pod, route.Next)
			require.NoError(t, err)
			return open
		}
		policy := func(command string) { require.NoError(t, exec.Command("nft", command).Run()) }
		policy(`table inet guarded { chain guard { type filter hook forward priority -1; ct state established,related accept; tcp dport { 1023, 4000 } drop; }; }`)
		defer policy("delete table inet guarded")

		require.False(t, passes(), "policy has not admitted the flow")
		route.Admitted = true
		for _, arm := range []func(){func() { require.NoError(t, AdmitPathTest(route)) }, func() { require.True(t, passes()) }} {
			arm()
			require.ErrorContains(t, connect(pod, peer, own, far), "timeout")
			arm()
			require.ErrorContains(t, connect(peer, pod, far, own), "timeout")
		}
	})
}

func noStrangers([]uint32) []uint32 { return nil }

func noneHeld() []netip.Addr { return nil }
