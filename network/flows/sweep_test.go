package flows

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
)

func TestEndsOutlastConntrackTimeouts(t *testing.T) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	conn := networktest.Dial(t, pod, "udp", "10.1.0.1:53")
	sends := network.Tuple{Protocol: network.UDP, Src: netip.MustParseAddrPort(conn.LocalAddr().String()), Dst: netip.MustParseAddrPort("10.1.0.1:53")}
	aging := whileSocketLasts(kernel.Joining(sends, sends.Reverse(), 0))
	aging.Timeout = time.Hour
	require.NoError(t, putEnds(pod, []kernel.Entry{aging}))
	_, err := Sweep(pod)
	require.NoError(t, err)
	networktest.Send(t, conn, "would set the timeout to two minutes")

	entries, err := entriesIn(pod, []network.Tuple{sends})
	require.NoError(t, err)
	require.Greater(t, entries[0].Timeout, endLifetime-time.Hour)
}
