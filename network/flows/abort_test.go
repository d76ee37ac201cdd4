package flows

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
)

// Aborting one end of a pod's connection to itself ends the other before its turn.
func TestAbortSparesTheListener(t *testing.T) {
	const address = "127.0.0.1:2379"
	t.Setenv("GODEBUG", "multipathtcp=0") // The kernel refuses to destroy a multipath listener.
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	listener := networktest.Listen(t, pod, address)
	client := networktest.Dial(t, pod, "tcp", address)
	networktest.AcceptOne(t, listener)
	sends := network.Tuple{Protocol: network.TCP, Src: netip.MustParseAddrPort(client.LocalAddr().String()), Dst: netip.MustParseAddrPort(address)}

	require.NoError(t, pod.Enter(func() error { return kernel.Abort([]network.Tuple{sends, sends.Reverse()}) }))

	networktest.ExpectError(t, client, syscall.ECONNABORTED, time.Minute)
	require.NoError(t, networktest.TryDial(pod, address, time.Minute))
}
