package network

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// eachPath runs a test for each CNI and family, with clients that use the pod's address or a Service.
func eachPath(t *testing.T, test func(t *testing.T, i int, old, replacement, client Pod, entry netip.Addr)) {
	for name, plugin := range map[string]cni{"bridge": bridgeCNI, "routed": routedCNI} {
		t.Run(name+"/direct", func(t *testing.T) {
			eachFamily(t, func(t *testing.T, i int) {
				old := newPod(t, plugin)
				test(t, i, old, newPod(t, plugin), newPod(t, plugin), old.Addrs[i])
			})
		})
		t.Run(name+"/service", func(t *testing.T) {
			eachFamily(t, func(t *testing.T, i int) {
				old := newPod(t, plugin)
				test(t, i, old, newPod(t, routedCNI), newPod(t, routedCNI), newService(t, old.Addrs[i]))
			})
		})
	}
}

func TestForward(t *testing.T) {
	eachPath(t, func(t *testing.T, i int, old, replacement, client Pod, entry netip.Addr) {
		oldListener, oldDatagrams := listen(t, old, ":80"), listenUDP(t, old, ":53")
		listener, datagrams := listen(t, replacement, ":80"), listenUDP(t, replacement, ":53")
		lock := prepare(t, old)
		idle := dial(t, client, "tcp", at(entry, 80))
		converse(t, idle, acceptOne(t, oldListener))
		waiting := dial(t, client, "tcp", at(entry, 80))
		acceptOne(t, oldListener)
		unaccepted := dial(t, client, "tcp", at(entry, 80))
		upstream := listen(t, client, ":5432")
		dial(t, old, "tcp", at(client.Addrs[i], 5432))
		outbound := acceptOne(t, upstream)
		udp := dial(t, client, "udp", at(entry, 53))
		converseUDP(t, udp, oldDatagrams)

		require.NoError(t, lock.Engage())
		connected := dialOnce(t, client, lock, i, netip.AddrPortFrom(entry, 80))
		send(t, waiting, "request")
		send(t, udp, "held")
		timed(t, "Forward", func() error { return lock.Forward(replacement.Addrs) })

		for _, conn := range []net.Conn{idle, waiting, unaccepted, outbound} {
			expectError(t, conn, syscall.ECONNRESET, patience)
		}
		held, heldServed := connected(), acceptOne(t, listener)
		converse(t, held, heldServed)
		expectDatagram(t, datagrams, "held")
		converseUDP(t, udp, datagrams)

		require.NoError(t, lock.Close())
		require.NoError(t, Forward(old, replacement.Addrs))
		converse(t, held, heldServed)
		converse(t, dial(t, client, "tcp", at(entry, 80)), acceptOne(t, listener))
	})
}

func TestResetForwarded(t *testing.T) {
	eachPath(t, func(t *testing.T, _ int, old, replacement, client Pod, entry netip.Addr) {
		listener := listen(t, replacement, ":80")
		require.NoError(t, ResetForwarded(old), "without a forward")
		require.NoError(t, Forward(old, replacement.Addrs))
		var ends []net.Conn
		for range 50 {
			a, b := dial(t, client, "tcp", at(entry, 80)), acceptOne(t, listener)
			converse(t, a, b)
			ends = append(ends, a, b)
		}
		download, source := dial(t, client, "tcp", at(entry, 80)), acceptOne(t, listener)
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
		require.NoError(t, download.SetDeadline(time.Now().Add(patience)))
		require.NoError(t, source.SetDeadline(time.Now().Add(patience)))

		timed(t, "ResetForwarded", func() error { return ResetForwarded(old) })
		for _, conn := range ends {
			expectError(t, conn, syscall.ECONNRESET, patience)
		}
		require.ErrorIs(t, <-ended, syscall.ECONNRESET)
		require.ErrorIs(t, <-ended, syscall.ECONNRESET)
		require.ErrorIs(t, tryDial(client, at(entry, 80), patience), syscall.ECONNREFUSED)
		require.NoError(t, ResetForwarded(old))
	})
}

func TestForwardToALockedReplacement(t *testing.T) {
	old, replacement, client := newPod(t, bridgeCNI), newPod(t, routedCNI), newPod(t, routedCNI)
	parked := prepare(t, replacement)
	require.NoError(t, parked.Engage())
	require.NoError(t, Forward(old, replacement.Addrs))
	connected := dialOnce(t, client, parked, 0, netip.AddrPortFrom(old.Addrs[0], 80))
	listener := listen(t, replacement, ":80")
	require.NoError(t, parked.Release())
	converse(t, connected(), acceptOne(t, listener))
}

func TestForwardNeedsACommonFamily(t *testing.T) {
	old := newPod(t, bridgeCNI)
	v6 := old.Addrs[1:]
	old.Addrs = old.Addrs[:1]
	require.ErrorContains(t, Forward(old, v6), "no family in common")
}

func TestForwardEndsThoughASparedFlowHasHeldPackets(t *testing.T) {
	old, replacement, client := newPod(t, routedCNI), newPod(t, routedCNI), newPod(t, routedCNI)
	listener, lock := listen(t, old, ":80"), prepare(t, old)
	conn := dial(t, client, "tcp", at(old.Addrs[0], 80))
	converse(t, conn, acceptOne(t, listener))
	require.NoError(t, lock.Engage())
	census, err := TakeCensus(old)
	require.NoError(t, err)
	require.NoError(t, lock.Spare(census.Flows, nil))
	send(t, conn, "held")

	require.NoError(t, lock.Forward(replacement.Addrs))

	closed := make(chan error, 1)
	go func() { closed <- lock.Close() }()
	select {
	case err := <-closed:
		require.NoError(t, err)
	case <-time.After(patience):
		t.Fatal("the packet goes round and round")
	}
}
