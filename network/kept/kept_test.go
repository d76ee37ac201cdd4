package kept

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/networktest"
)

func TestMain(m *testing.M) { networktest.Main(m) }

func addrOf(a net.Addr) netip.Addr { return netip.MustParseAddrPort(a.String()).Addr().Unmap() }

var earlier = []netip.Addr{netip.MustParseAddr("10.1.9.9"), netip.MustParseAddr("fd00:1::999")}

// keep gives the pod the earlier addresses, until the test ends.
func keep(t *testing.T, pod network.Pod) *Translator {
	t.Helper()
	translator := &Translator{}
	for range 2 {
		require.NoError(t, address.Wear(pod, earlier))
		require.NoError(t, translator.Apply(Routes{earlier[0]: pod.Addrs[0], earlier[1]: pod.Addrs[1]}, pod.Addrs, nil))
		require.NoError(t, Answer(earlier))
	}
	t.Cleanup(func() {
		require.NoError(t, Forget("", nil))
		left, err := exec.Command("sh", "-ec", "nft list tables; ip route; ip -6 route; ip neigh show proxy").Output()
		require.NoError(t, err)
		assert.NotRegexp(t, `drover|10\.1\.9\.9|::999`, string(left))
	})
	return translator
}

func TestAKeptAddressIsThePodsOwn(t *testing.T) {
	for name, plugin := range map[string]networktest.CNI{"bridge": networktest.BridgeCNI, "routed": networktest.RoutedCNI} {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, networktest.Run("echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables"))
			pod := networktest.NewPod(t, plugin)
			peers := []network.Pod{networktest.NewPod(t, networktest.BridgeCNI), networktest.NewPod(t, networktest.RoutedCNI)}
			keep(t, pod)
			networktest.EachFamily(t, func(t *testing.T, i int) {
				known, present := earlier[i], pod.Addrs[i]
				listeners := map[uint16]*net.TCPListener{80: networktest.Listen(t, pod, ":80"), 81: networktest.Listen(t, pod, networktest.At(known, 81))}
				datagrams := networktest.ListenUDP(t, pod, ":53")
				restarted := networktest.Listen(t, pod, networktest.At(present, 82))
				for _, from := range append(peers, pod) {
					for _, to := range []netip.Addr{known, present} {
						for port, listener := range listeners {
							conn, accepted := networktest.Dial(t, from, "tcp", networktest.At(to, port)), networktest.AcceptOne(t, listener)
							networktest.Converse(t, conn, accepted)
							if from.UID != pod.UID || to == known {
								assert.Equal(t, []netip.Addr{known, addrOf(conn.LocalAddr())}, []netip.Addr{addrOf(accepted.LocalAddr()), addrOf(accepted.RemoteAddr())})
							}
						}
						client := networktest.Dial(t, from, "udp", networktest.At(to, 53))
						networktest.ConverseUDP(t, client, datagrams)
						large := strings.Repeat("fragments ", 900)
						networktest.Send(t, client, large)
						_, err := datagrams.WriteTo([]byte(large), networktest.ExpectDatagram(t, datagrams, large))
						require.NoError(t, err)
						networktest.Expect(t, client, large)

						require.ErrorIs(t, networktest.TryDial(from, networktest.At(to, 84), networktest.Patience), syscall.ECONNREFUSED)
						closed := networktest.Dial(t, from, "udp", networktest.At(to, 54))
						networktest.Send(t, closed, "anyone")
						networktest.ExpectError(t, closed, syscall.ECONNREFUSED, networktest.Patience)
					}
					networktest.Converse(t, networktest.Dial(t, from, "tcp", networktest.At(present, 82)), networktest.AcceptOne(t, restarted))
				}
				for _, peer := range peers {
					listener := networktest.Listen(t, peer, ":80")
					conn := networktest.Dial(t, pod, "tcp", networktest.At(peer.Addrs[i], 80))
					networktest.Converse(t, conn, networktest.AcceptOne(t, listener))
					assert.Equal(t, known, addrOf(conn.LocalAddr()))
					closed := networktest.Dial(t, pod, "udp", networktest.At(peer.Addrs[i], 54))
					networktest.Send(t, closed, "anyone")
					networktest.ExpectError(t, closed, syscall.ECONNREFUSED, networktest.Patience)
				}
			})
		})
	}
}

// Operators, firewalls and kube-proxy read a node's rules with it.
func TestNftListsTheRules(t *testing.T) {
	pod := networktest.NewPod(t, networktest.RoutedCNI)
	ranges := []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("fd00:1::/64")}
	require.NoError(t, keep(t, pod).Apply(Routes{earlier[0]: pod.Addrs[0], earlier[1]: pod.Addrs[1]}, pod.Addrs, ranges))

	for _, format := range []string{"--numeric", "--json"} {
		listed, err := exec.Command("nft", format, "list", "ruleset").CombinedOutput()
		require.NoError(t, err, "%s", listed)
		assert.Contains(t, string(listed), earlier[1].String())
	}
}

func TestAFlowFollowsItsAddress(t *testing.T) {
	first, second, peer := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	translator := keep(t, first)
	client := networktest.Dial(t, peer, "udp", networktest.At(earlier[0], 53))
	networktest.ConverseUDP(t, client, networktest.ListenUDP(t, first, ":53"))

	require.NoError(t, translator.Apply(Routes{earlier[0]: {}}, nil, nil))
	require.True(t, os.IsTimeout(networktest.TryDial(peer, networktest.At(earlier[0], 80), networktest.Silence)), "a pause is silent")

	require.NoError(t, translator.Apply(Routes{earlier[0]: second.Addrs[0]}, nil, nil))
	networktest.ConverseUDP(t, client, networktest.ListenUDP(t, second, ":53"))
}

func TestAServiceConnectionWaitsForAPodThatRunsNowhere(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		old, moved, peer := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
		translator, service := keep(t, moved), networktest.NewService(t, old.Addrs[i])
		networktest.Listen(t, moved, ":80")
		results := make(chan error, 3)
		dial := func() {
			go func() { results <- networktest.TryDial(peer, networktest.At(service, 80), networktest.Patience) }()
			require.True(t, os.IsTimeout(networktest.TryDial(peer, networktest.At(service, 80), networktest.Silence)))
		}

		networktest.RunIn(t, old, "nft 'table inet lock { chain in { type filter hook input priority 0; tcp dport 80 drop; }; }'")
		dial()
		require.NoError(t, translator.Apply(Routes{old.Addrs[i]: {}}, nil, nil))
		networktest.RunIn(t, old, "nft flush ruleset")
		dial()
		require.NoError(t, translator.Apply(Routes{old.Addrs[i]: moved.Addrs[i]}, nil, nil))
		dial()
		family := kernel.FamilyOf(service).Name
		require.NoError(t, networktest.Run(fmt.Sprintf("nft 'flush map inet proxy %s; add element inet proxy %[1]s { %s : %s }'", family, service, moved.Addrs[i])))

		for range cap(results) {
			assert.NoError(t, <-results)
		}
	})
}

func TestAnUnansweredSYNIsLeftToTheMoveAtFirst(t *testing.T) {
	first, second, peer := networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI), networktest.NewPod(t, networktest.RoutedCNI)
	translator := keep(t, first)
	syn := network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(peer.Addrs[0], 4000), Dst: netip.AddrPortFrom(earlier[0], 80)}
	entry := kernel.Joining(syn, network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(first.Addrs[0], 80), Dst: syn.Src}, time.Minute)
	entry.Status &^= kernel.StatusSeenReply
	require.NoError(t, kernel.PutEntries([]kernel.Entry{entry}))
	tracked := func() bool {
		entries, err := kernel.GetEntries([]network.Tuple{syn})
		require.NoError(t, err)
		return entries[0] != nil
	}

	moved := Routes{earlier[0]: second.Addrs[0]}
	require.NoError(t, translator.Apply(moved, nil, nil))
	require.True(t, tracked())

	require.NoError(t, translator.stale.forget(moved, moved, time.Now().Add(2*relayPatience)))
	require.False(t, tracked())
}

func TestAFlowThatAMoveHasSwitchedIsLeftUntilItsOwnAddressFollows(t *testing.T) {
	own, other := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
	earlier, next := netip.MustParseAddr("198.51.100.3"), netip.MustParseAddr("198.51.100.4")
	var translator Translator
	require.NoError(t, translator.Apply(Routes{own: earlier, other: earlier}, nil, nil))
	t.Cleanup(func() { assert.NoError(t, translator.Apply(nil, nil, nil)) })
	player := netip.MustParseAddrPort("198.51.100.5:5000")
	sends := network.Tuple{Protocol: network.UDP, Src: player, Dst: netip.AddrPortFrom(own, 7000)}
	require.NoError(t, kernel.PutEntries([]kernel.Entry{
		kernel.Joining(sends, network.Tuple{Protocol: network.UDP, Src: netip.AddrPortFrom(next, 7000), Dst: player}, time.Minute),
	}))
	requireTracked := func(when string) {
		found, err := kernel.GetEntries([]network.Tuple{sends})
		require.NoError(t, err)
		require.NotNil(t, found[0], when)
	}

	require.NoError(t, translator.Apply(Routes{own: earlier, other: next}, nil, nil))
	requireTracked("after another address has changed")
	require.NoError(t, translator.stale.forget(translator.applied, translator.applied, time.Now().Add(2*relayPatience)))
	requireTracked("after the time for an earlier move's SYNs")
}

func TestAReservationOutlastsItsSandbox(t *testing.T) {
	store := HostLocal(t.TempDir())
	running, ended, free := netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.0.3"), netip.MustParseAddr("fd00::4")
	require.NoError(t, os.WriteFile(store.file(running), []byte("running\r\neth0"), 0o600))
	require.NoError(t, os.WriteFile(store.file(ended), []byte("ended\r\neth0"), 0o600))
	runs := func(sandbox string) (bool, error) { return sandbox == "running", nil }

	for range 2 {
		leases, err := store.Reserve(map[netip.Addr]bool{running: true, ended: true, free: true}, runs)
		require.NoError(t, err)
		assert.Equal(t, map[netip.Addr]Lease{running: {true, "running\r\neth0"}, ended: {true, "ended\r\neth0"}, free: {Reserved: true}}, leases)
	}
	_, err := store.Reserve(nil, runs)
	require.NoError(t, err)

	leases, err := store.Leases()
	require.NoError(t, err)
	assert.Equal(t, map[netip.Addr]Lease{running: {holder: "running\r\neth0"}}, leases)
}
