package flows

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
)

func TestADeadConnectionIsNotTakenForTheOneThatHasItsClientsPort(t *testing.T) {
	client, database, moving := networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	networktest.Listen(t, database, ":90")
	healthy := networktest.Dial(t, client, "tcp", networktest.At(networktest.NewService(t, database.Addrs[0]), 90))
	dead := network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(moving.Addrs[0], 80), Dst: netip.MustParseAddrPort(healthy.LocalAddr().String())}

	ends, err := Node{client}.Locate([]Flow{{Far: dead, Inbound: true}}, moving.Addrs)

	require.NoError(t, err)
	assert.False(t, ends[0].Next.Valid())
}

func TestOnlyTheEntriesOfClosedConnectionsAreForgotten(t *testing.T) {
	pod, _, open := dialItself(t)
	closed := open
	closed.Src = netip.AddrPortFrom(open.Src.Addr(), 1)
	require.NoError(t, pod.Enter(func() error {
		return kernel.PutEntries([]kernel.Entry{kernel.Joining(open, open.Reverse(), time.Hour), kernel.Joining(closed, closed.Reverse(), time.Hour)})
	}))

	require.NoError(t, ForgetClosed(pod))

	entries, err := entriesIn(pod, []network.Tuple{open, closed})
	require.NoError(t, err)
	assert.NotNil(t, entries[0])
	assert.Nil(t, entries[1])
}

func TestCanariesShareNoTuple(t *testing.T) {
	for _, addresses := range [][]string{{"10.96.0.1:53", "10.96.0.2:53", "10.1.0.1:53", "10.1.0.2:53"}, {"[fd00::1]:53", "[fd00::2]:53", "[fd01::1]:53", "[fd01::2]:53"}} {
		var canaries []kernel.Entry
		for _, dialled := range addresses[:2] {
			for _, answering := range addresses[2:] {
				canaries = append(canaries, canaryOf(network.Pod{}, network.Tuple{Dst: netip.MustParseAddrPort(dialled)}, network.Tuple{Src: netip.MustParseAddrPort(answering)}))
			}
		}
		require.NoError(t, kernel.PutEntries(canaries))
		found, err := kernel.GetEntries(kernel.Collect(canaries, func(e kernel.Entry) network.Tuple { return e.Original }))
		require.NoError(t, err)
		for i, entry := range found {
			require.NotNil(t, entry)
			assert.Equal(t, canaries[i].Reply, entry.Reply)
		}
	}
}
