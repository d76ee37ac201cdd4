package connections

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

func FuzzDecodeOffer(f *testing.F) {
	for _, ends := range [][2]string{{"10.0.0.1:80", "10.0.0.2:4000"}, {"[fd00::1]:80", "[fd00::2]:4000"}} {
		tuple := network.Tuple{Protocol: network.TCP, Src: netip.MustParseAddrPort(ends[0]), Dst: netip.MustParseAddrPort(ends[1])}
		seed, err := proto.Marshal(&connectionsv1.OfferRequest{
			Flows: []*connectionsv1.Flow{encodeRoute(flows.Route{Flow: flows.Flow{Socket: tuple, Wire: tuple, Far: tuple}, Next: tuple})},
			Loops: []*connectionsv1.Loop{encodeLoop(flows.Loop{Client: tuple, Server: tuple.Reverse()})},
		})
		require.NoError(f, err)
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var offer connectionsv1.OfferRequest
		if proto.Unmarshal(data, &offer) != nil {
			return
		}
		if routes, err := decodeRoutes(offer.GetFlows()); err == nil {
			again, err := decodeRoutes(kernel.Collect(routes, encodeRoute))
			require.NoError(t, err)
			require.Equal(t, routes, again)
			for _, r := range routes {
				// Rules are made from these, with one size of address.
				for _, tuple := range []network.Tuple{r.Socket, r.Wire, r.Far} {
					require.True(t, tuple.Src.Addr().BitLen() == r.Wire.Src.Addr().BitLen() && tuple.Dst.Addr().BitLen() == r.Wire.Src.Addr().BitLen())
				}
			}
		}
		if loops, err := decodeLoops(offer.GetLoops()); err == nil {
			again, err := decodeLoops(kernel.Collect(loops, encodeLoop))
			require.NoError(t, err)
			require.Equal(t, loops, again)
		}
	})
}
