package network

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
func restore(t *testing.T, conn net.Conn, into Pod) net.Conn {
	t.Helper()
	const receiveQueue, sendQueue = 1, 2
	set := func(fd, option, value int) { require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_TCP, option, value)) }
	var fd int
	require.NoError(t, into.enter(func() (err error) {
		fd, err = unix.Socket(int(familyOf(addrOf(conn.LocalAddr())).proto), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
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
	return open(t, into, func() (net.Conn, error) { return net.FileConn(file) })
}

// patientTimers keeps the pod's sockets from sending anything again within a test. It also turns
// off window scaling, which restore leaves out.
func patientTimers(t *testing.T, pod Pod) {
	t.Helper()
	runIn(t, pod, `echo 0 >/proc/sys/net/ipv4/tcp_early_retrans; echo 0 >/proc/sys/net/ipv4/tcp_window_scaling
for family in -4 -6; do ip $family route | while read -r route; do ip $family route change $route rto_min 60s; done; done`)
}

// move is a move in its pause, with one node for all pods.
type move struct {
	t                *testing.T
	node             Node
	old, replacement Pod
	source, target   *Lock
	census           Census
	routes           []Route
}

func pause(t *testing.T, old, replacement Pod, peers ...Pod) *move {
	t.Helper()
	m := &move{t: t, node: Node{peers}, old: old, replacement: replacement, source: prepare(t, old), target: prepare(t, replacement)}
	used, err := UsedAddresses(old)
	require.NoError(t, err)
	require.NoError(t, AdoptAddresses(replacement, used))
	require.NoError(t, m.target.Engage())
	require.NoError(t, m.source.Engage())
	m.census, err = TakeCensus(old)
	require.NoError(t, err)
	ends, err := m.node.Locate(m.census.Flows, replacement.Addrs)
	require.NoError(t, err)
	for i, end := range ends {
		require.True(t, end.Next.Valid(), "%v has no end", m.census.Flows[i])
		m.routes = append(m.routes, Route{m.census.Flows[i], end.Next})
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
		require.NoError(t, Carry(m.replacement, m.routes, m.census.Loops))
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
	require.NoError(t, Forget(m.census.Flows))
}

// settle waits until all that the connection has sent is acknowledged.
func settle(t *testing.T, conn net.Conn) {
	t.Helper()
	control(t, conn, func(fd int) {
		require.Eventually(t, func() bool { n, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ); return err == nil && n == 0 }, patience, time.Millisecond)
	})
}

func TestCarryDeliversHeldSegments(t *testing.T) {
	eachPath(t, func(t *testing.T, i int, old, replacement, client Pod, entry netip.Addr) {
		patientTimers(t, client)
		listener := listen(t, old, ":80")
		remote := dial(t, client, "tcp", at(entry, 80))
		served := acceptOne(t, listener)

		for _, replacement := range []Pod{replacement, newPod(t, bridgeCNI)} {
			patientTimers(t, replacement)
			m := pause(t, old, replacement, client)
			require.Len(t, m.routes, 1)
			bulk := strings.Repeat("held", 1000)
			send(t, remote, bulk)
			awaitHeld(t, m.source, i)
			served = restore(t, served, replacement)
			m.commit()
			require.NoError(t, run("ip link del "+old.UID))
			expect(t, served, bulk)
			converse(t, remote, served)
			settle(t, served)
			old = replacement
		}

		left, err := Sweep(client)
		require.NoError(t, err)
		require.Equal(t, 1, left)
		require.NoError(t, served.(*net.TCPConn).SetLinger(0))
		require.NoError(t, served.Close())
		expectError(t, remote, syscall.ECONNRESET, patience)
		for _, pod := range []Pod{client, old} {
			left, err = Sweep(pod)
			require.NoError(t, err)
			require.Zero(t, left)
			require.NotContains(t, runIn(t, pod, "nft list ruleset"), carryTable.Name)
		}
	})
}

func TestCarryKeepsTwoFlowsFromOnePortApart(t *testing.T) {
	old, replacement, client := newPod(t, routedCNI), newPod(t, routedCNI), newPod(t, routedCNI)
	patientTimers(t, client)
	listener := listen(t, old, ":80")
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{Port: 4000}, Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
	}}
	from4000 := func(to netip.Addr) net.Conn {
		return open(t, client, func() (net.Conn, error) { return dialer.Dial("tcp", at(to, 80)) })
	}
	direct, directServed := from4000(old.Addrs[0]), acceptOne(t, listener)
	indirect, indirectServed := from4000(newService(t, old.Addrs[0])), acceptOne(t, listener)

	listener = listen(t, replacement, ":80")
	m := pause(t, old, replacement, client)
	directServed, indirectServed = restore(t, directServed, replacement), restore(t, indirectServed, replacement)
	m.commit()
	// This one asks for the very tuple that the first now has on the wire.
	fresh := from4000(replacement.Addrs[0])
	converse(t, fresh, acceptOne(t, listener))
	converse(t, direct, directServed)
	converse(t, indirect, indirectServed)
}

func TestEndsOutlastConntrackTimeouts(t *testing.T) {
	pod := newPod(t, bridgeCNI)
	conn := dial(t, pod, "udp", "10.1.0.1:53")
	sends := Tuple{UDP, netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort("10.1.0.1:53")}
	aging := joining(sends, sends.Reverse(), 0).whileSocketLasts()
	aging.timeout = time.Hour
	require.NoError(t, pod.putEnds([]entry{aging}))
	_, err := Sweep(pod)
	require.NoError(t, err)
	send(t, conn, "would set the timeout to two minutes")

	inside, err := pod.openStack()
	require.NoError(t, err)
	defer inside.close()
	entries, err := inside.get([]Tuple{sends})
	require.NoError(t, err)
	require.Greater(t, entries[0].timeout, endLifetime-time.Hour)
}

func TestReleasePromptsWhatTheLockRefused(t *testing.T) {
	eachFamily(t, func(t *testing.T, i int) {
		pod, client := newPod(t, bridgeCNI), newPod(t, routedCNI)
		patientTimers(t, pod)
		listener := listen(t, pod, ":80")
		remote := dial(t, client, "tcp", at(pod.Addrs[i], 80))
		served := acceptOne(t, listener)
		lock := prepare(t, pod)
		require.NoError(t, lock.Engage())
		send(t, served, "answer")
		require.NoError(t, lock.Release())
		expect(t, remote, "answer")
	})
}

func TestClosingConnectionsFinishAtTheOldAddress(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, replacement, client Pod, entry netip.Addr) {
		listener := listen(t, old, ":80")
		remote := dial(t, client, "tcp", at(entry, 80))
		served := acceptOne(t, listener)
		require.NoError(t, served.SetWriteDeadline(time.Now().Add(silence)))
		written, _ := served.Write(make([]byte, 64<<20))
		require.NoError(t, served.Close())

		m := pause(t, old, replacement, client)
		require.Len(t, m.census.Closing, 1)
		m.commit()
		require.NoError(t, remote.SetReadDeadline(time.Now().Add(patience)))
		read, err := io.Copy(io.Discard, remote)
		require.NoError(t, err)
		require.EqualValues(t, written, read)
	})
}

func TestDrainWaitsForAcceptAndHoldsNewConnections(t *testing.T) {
	pod, client := newPod(t, bridgeCNI), newPod(t, routedCNI)
	listener := listen(t, pod, ":80")
	lock := prepare(t, pod)
	waiting := dial(t, client, "tcp", at(pod.Addrs[0], 80))
	ctx, cancel := context.WithTimeout(t.Context(), silence)
	defer cancel()
	require.NoError(t, lock.Drain(ctx))
	require.Error(t, ctx.Err(), "it did not wait")
	census, err := TakeCensus(pod)
	require.NoError(t, err)
	require.Len(t, census.Unaccepted, 1)

	converse(t, waiting, acceptOne(t, listener))
	connected := dialOnce(t, client, lock, 0, netip.AddrPortFrom(pod.Addrs[0], 80))
	require.NoError(t, lock.Drain(t.Context()))
	require.NoError(t, lock.Release())
	converse(t, connected(), acceptOne(t, listener))
}

func TestDrainHoldsConnectionsInsideThePodToo(t *testing.T) {
	pod := newPod(t, bridgeCNI)
	listener := listen(t, pod, ":80")
	lock := prepare(t, pod)
	require.NoError(t, lock.Drain(t.Context()))
	require.ErrorContains(t, tryDial(pod, "127.0.0.1:80", silence), "timeout")
	require.NoError(t, lock.Release())
	converse(t, dial(t, pod, "tcp", "127.0.0.1:80"), acceptOne(t, listener))
}

func TestInterceptedSYNFallsBackToTheForward(t *testing.T) {
	old, replacement, client := newPod(t, bridgeCNI), newPod(t, routedCNI), newPod(t, routedCNI)
	listener := listen(t, replacement, ":80")
	lock := prepare(t, old)
	require.NoError(t, lock.Intercept(replacement.Addrs))
	connected := dialOnce(t, client, lock, 0, netip.AddrPortFrom(old.Addrs[0], 80))
	frames, err := lock.Held(patience)
	require.NoError(t, err)
	require.True(t, frames[0].Opens())
	require.NoError(t, lock.Replay(frames))
	converse(t, connected(), acceptOne(t, listener))

	// With nobody to renew the lease, one of the client's later SYNs is forwarded.
	require.NoError(t, lock.Close())
	converse(t, dial(t, client, "tcp", at(old.Addrs[0], 80)), acceptOne(t, listener))
}

func TestPathIsTestedFromALockedPod(t *testing.T) {
	eachFamily(t, func(t *testing.T, i int) {
		pod, peer := newPod(t, bridgeCNI), newPod(t, routedCNI)
		require.NoError(t, prepare(t, pod).Engage())
		next := Tuple{TCP, netip.AddrPortFrom(pod.Addrs[i], 80), netip.AddrPortFrom(peer.Addrs[i], 4000)}
		for _, want := range []bool{true, false} {
			require.NoError(t, AdmitPathTest(Route{Flow{Admitted: true}, next}))
			open, err := TestPath(pod, next)
			require.NoError(t, err)
			require.Equal(t, want, open)
			runIn(t, peer, `nft 'table inet strict { chain in { type filter hook input priority 0; ct state new tcp flags != syn drop; }; }'`)
			next.Dst = netip.AddrPortFrom(peer.Addrs[i], 4001)
		}
	})
}

func TestNoConnectionOpensThroughAPathTest(t *testing.T) {
	eachFamily(t, func(t *testing.T, i int) {
		pod, peer := newPod(t, bridgeCNI), newPod(t, routedCNI)
		own, far := netip.AddrPortFrom(pod.Addrs[i], pathTestPort), netip.AddrPortFrom(peer.Addrs[i], 4000)
		route := Route{Next: Tuple{UDP, netip.AddrPortFrom(pod.Addrs[i], 80), far}}
		connect := func(from, to Pod, local, remote netip.AddrPort) error {
			listener := open(t, to, func() (net.Listener, error) { return net.Listen("tcp", remote.String()) })
			defer func() { _ = listener.Close() }()
			return from.enter(func() error {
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

// Frames come from another node.
func FuzzFrame(f *testing.F) {
	for _, first := range []byte{0x45, 0x4F, 0x41, 0x60} {
		for _, size := range []int{0, 30, 52, 64, 72, 84, 200} {
			frame := make([]byte, 200)
			frame[ipOffset], frame[ipOffset+9] = first, unix.IPPROTO_TCP
			frame[ipOffset+6] = first >> 5 & 1 * unix.IPPROTO_UDP
			f.Add(frame[:size])
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		frame := Frame(data)
		frame.Transmission()
		if tuple := frame.Tuple(); tuple.Valid() {
			require.Equal(t, tuple.Reverse(), frame.readdressed(tuple.Reverse(), make([]byte, 12)).Tuple())
		} else {
			require.False(t, frame.Opens())
		}
	})
}
