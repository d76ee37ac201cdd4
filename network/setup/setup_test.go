package setup_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/lock"
	"drover.dev/drover/network/networktest"
	"drover.dev/drover/network/setup"
)

// lacking is all that preflight learns about a move from pod to fresh.
func lacking(t *testing.T, pod, fresh network.Pod) []string {
	t.Helper()
	found, err := setup.Own(pod)
	require.NoError(t, err)
	routes, err := setup.Routes(pod)
	require.NoError(t, err)
	freshRoutes, err := setup.Routes(fresh)
	require.NoError(t, err)
	return append(found, routes.Diff(freshRoutes)...)
}

func TestPlainPodHasNoSetup(t *testing.T) {
	for _, plugin := range []networktest.CNI{networktest.BridgeCNI, networktest.RoutedCNI} {
		pod, fresh := networktest.NewPod(t, plugin), networktest.NewPod(t, plugin)
		require.Empty(t, lacking(t, pod, fresh))
		networktest.RunIn(t, pod, "iptables-legacy -t nat -nL; ip6tables-legacy -nL; nft add table ip empty")
		locked, err := lock.Prepare(pod)
		require.NoError(t, err)
		defer locked.Close()
		require.NoError(t, locked.Engage())
		require.NoError(t, address.Adopt(pod, []netip.Addr{netip.MustParseAddr("10.7.0.2"), netip.MustParseAddr("fd00:7::2")}, setup.HasFirewall))
		require.Empty(t, lacking(t, pod, fresh))
	}
}

func TestOwnSetupIsNamed(t *testing.T) {
	fresh := networktest.NewPod(t, networktest.BridgeCNI)
	for script, want := range map[string]string{
		"iptables-nft -t nat -A OUTPUT -p tcp -m owner --uid-owner 5 -j REDIRECT --to-port 15001": `firewall rules in the nftables table "nat"`,
		"nft 'table inet mine { chain in { type filter hook input priority 0; policy drop; }; }'": `firewall rules in the nftables table "mine"`,

		"iptables-legacy -t nat -A OUTPUT -j RETURN": `firewall rules in the legacy iptables table "nat"`,
		"ip6tables-legacy -P FORWARD DROP":           `firewall rules in the legacy ip6tables table "filter"`,
		"ip -6 rule add fwmark 1 table 9 pref 100":   "an ipv6 policy-routing rule with priority 100",
		"ip link add br9 type bridge":                "the bridge link br9",
		"ip addr add 10.8.0.1/32 dev lo":             "the address 10.8.0.1 on lo",
		"ip route add 10.8.0.0/16 via 10.1.0.9":      "an ipv4 route to 10.8.0.0/16 via 10.1.0.9",
		"ip route add 10.0.0.0/8 via 10.1.0.1":       "an ipv4 route to the pod's network via the gateway",
		"ip route add blackhole 10.8.0.0/16":         "an ipv4 route to 10.8.0.0/16 that does not forward",
		"ip route add local default dev lo table 9":  "an ipv4 route to everywhere that delivers locally in table 9",
	} {
		pod := networktest.NewPod(t, networktest.BridgeCNI)
		networktest.RunIn(t, pod, script)
		require.Equal(t, []string{want}, lacking(t, pod, fresh), script)
	}
}
