package flows

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
)

const listening = "127.0.0.1:2379"

// dialItself returns a pod's connection to itself, and what its client sends.
func dialItself(t *testing.T) (network.Pod, net.Conn, network.Tuple) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	listener := networktest.Listen(t, pod, listening)
	client := networktest.Dial(t, pod, "tcp", listening)
	networktest.AcceptOne(t, listener)
	return pod, client, network.Tuple{Protocol: network.TCP, Src: netip.MustParseAddrPort(client.LocalAddr().String()), Dst: netip.MustParseAddrPort(listening)}
}

// Aborting one end of a pod's connection to itself ends the other before its turn.
func TestAbortSparesTheListener(t *testing.T) {
	// The kernel refuses to destroy a multipath listener, so only a plain one can be lost.
	for _, setting := range []string{"multipathtcp=0", "multipathtcp=2"} {
		t.Run(setting, func(t *testing.T) {
			t.Setenv("GODEBUG", setting)
			pod, client, sends := dialItself(t)

			require.NoError(t, pod.Enter(func() error { return kernel.Abort([]network.Tuple{sends, sends.Reverse()}) }))

			networktest.ExpectError(t, client, syscall.ECONNABORTED, time.Minute)
			require.NoError(t, pod.Enter(func() error { return kernel.Abort([]network.Tuple{sends.Reverse()}) }), "only the listener is left")
			require.NoError(t, networktest.TryDial(pod, listening, time.Minute))
		})
	}
}

func TestAbortReportsAConnectionThatGoesOn(t *testing.T) {
	pod, _, sends := dialItself(t)

	err := pod.Enter(func() error {
		thread := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var own [2]unix.CapUserData
		if err := unix.Capget(thread, &own[0]); err != nil {
			return err
		}
		fewer := own
		fewer[0].Effective &^= 1 << unix.CAP_NET_ADMIN
		return errors.Join(unix.Capset(thread, &fewer[0]), kernel.Abort([]network.Tuple{sends}), unix.Capset(thread, &own[0]))
	})

	require.ErrorIs(t, err, unix.EPERM)
	require.ErrorContains(t, err, "reset a connection of "+sends.Src.String())
}
