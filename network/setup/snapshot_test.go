package setup_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/networktest"
	"drover.dev/drover/network/setup"
)

func TestSetupArrivesAsIfItWereMadeThere(t *testing.T) {
	noise := regexp.MustCompile(`(?m)^#.*$|\[\d+:\d+\]|^.*fe80::.*$|^.*stable_secret.*$`)
	show := func(pod network.Pod) string {
		return noise.ReplaceAllString(networktest.RunIn(t, pod, "exec 2>&1; "+showSetup+" || :"), "")
	}
	for _, plugin := range []networktest.CNI{networktest.BridgeCNI, networktest.RoutedCNI} {
		old, replacement := networktest.NewPod(t, plugin), networktest.NewPod(t, plugin)
		networktest.Configure(t, old, elaborateSetup)
		var in setup.Installer
		networktest.CarrySetup(t, &in, old, replacement)
		// A second look finds what was changed and removed meanwhile.
		networktest.Configure(t, old, "ip route del blackhole 10.9.0.0/16; ip rule add pref 102 to 10.7.0.1 prohibit; iptables-nft -F INPUT; echo 0 >/proc/sys/net/ipv4/conf/eth0/route_localnet")
		networktest.CarrySetup(t, &in, old, replacement)

		gateway := func(pod network.Pod) string { return strings.TrimSpace(networktest.Configure(t, pod, "echo $GATEWAY")) }
		want := show(old)
		for from, to := range map[string]string{
			old.Addrs[0].String(): replacement.Addrs[0].String(), old.Addrs[1].String(): replacement.Addrs[1].String(), gateway(old): gateway(replacement),
		} {
			want = regexp.MustCompile(regexp.QuoteMeta(from)+`\b`).ReplaceAllString(want, to)
		}
		require.Contains(t, want, "--uid-owner 1337")
		require.Equal(t, strings.Fields(want), strings.Fields(show(replacement)))
	}
}

func TestWhatCannotArriveIsNamed(t *testing.T) {
	for script, want := range map[string]string{
		"ip link add br9 type bridge":                                     "the bridge link br9",
		"ip addr add 10.8.0.1/32 dev lo":                                  "the address 10.8.0.1 on lo",
		"tc qdisc add dev eth0 root tbf rate 1mbit burst 32k latency 1s":  "the tbf qdisc on eth0",
		"tc qdisc add dev lo ingress":                                     "the ingress qdisc on lo",
		"ip neigh add 10.1.0.9 lladdr 02:00:00:00:00:09 dev eth0":         "a permanent neighbour entry for 10.1.0.9",
		"ip route add 10.8.0.0/16 via 10.1.0.9":                           "an ipv4 route to 10.8.0.0/16 via 10.1.0.9, a neighbour on this node",
		"ip rule add pref 1 fwmark 1 table 9":                             "an ipv4 policy-routing rule with priority 1, which Drover needs for the old address",
		"ip rule add pref 100 table local; ip rule del pref 0":            "moved the policy-routing rule of the local table",
		"iptables-nft -A OUTPUT -m cgroup --cgroup 5 -j DROP":             `a rule in the nftables table "filter" that matches a cgroup`,
		"iptables-legacy -t mangle -A OUTPUT -m cgroup --cgroup 5":        `a rule in the legacy iptables table "mangle" that matches a cgroup`,
		"iptables-legacy -t nat -A OUTPUT -p tcp -j REDIRECT --to-port 7": "a NAT rule that leads to 10.1.",
		"iptables-nft -t nat -A OUTPUT -p tcp -j DNAT --to $V4:7":         "a NAT rule that leads to 10.1.",
	} {
		pod := networktest.NewPod(t, networktest.BridgeCNI)
		networktest.Listen(t, pod, networktest.At(pod.Addrs[0], 7))
		networktest.Configure(t, pod, script)
		found, err := setup.Unportable(pod, networktest.AllPowers)
		require.NoError(t, err)
		require.Len(t, found, 1, script)
		require.Contains(t, found[0], want)
	}
}

func TestInstallRefusesWhatTheNodeLacks(t *testing.T) {
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	for want, s := range map[string]*setup.Setup{
		"the sysctl vm.max_map_count":   {NodeLimits: map[string]string{"vm/max_map_count": "9999999999"}},
		"has no such setting":           {Sysctls: map[string]string{"net/ipv4/from_the_future": "1"}},
		"the sysctl net.core.somaxconn": {Sysctls: map[string]string{"net/core/somaxconn": "many"}},
	} {
		require.ErrorContains(t, new(setup.Installer).Install(pod, networktest.AllPowers, s), want)
	}
}

func TestASysctlThatIsTheDefaultOnlyOnTheSourceStaysWhereItWasSet(t *testing.T) {
	const name = "net/core/somaxconn"
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	networktest.Configure(t, pod, "echo 77 >/proc/sys/"+name)

	require.NoError(t, new(setup.Installer).Install(pod, setup.Powers{Sysctls: true}, &setup.Setup{UsualSysctls: map[string]string{name: "77"}}))

	require.Equal(t, "77", strings.TrimSpace(networktest.Configure(t, pod, "cat /proc/sys/"+name)))
}

const elaborateSetup = `
for back in nft legacy; do for pair in iptables/$V4 ip6tables/$V6; do
	tables=${pair%/*}-$back own=${pair#*/}
	$tables -t nat -N MESH
	$tables -t nat -A OUTPUT -p tcp -j MESH
	$tables -t nat -A MESH -m owner --uid-owner 1337 -j RETURN
	$tables -t nat -A MESH -o lo ! -d $own -m comment --comment 'not to itself' -j RETURN
	$tables -t nat -A MESH -p tcp -m multiport --dports 80,443 -j REDIRECT --to-port 15001
	$tables -t nat -A PREROUTING -s $own -d $own -p udp --dport 53 -j DNAT --to-destination $own
	$tables -t mangle -A PREROUTING -p tcp -m conntrack --ctorigdst $own -j TPROXY --on-port 15006 --tproxy-mark 1337
	$tables -t mangle -A OUTPUT -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss 1300
	$tables -t mangle -A OUTPUT -m connmark --mark 1337 -j CONNMARK --restore-mark
	$tables -t raw -A OUTPUT -p udp --dport 5353 -j CT --zone 2
	$tables -A INPUT -p tcp --dport 23 -m limit --limit 5/min -j REJECT --reject-with tcp-reset
	$tables -P FORWARD DROP
done; done
nft -f - <<EOF
table inet mine {
	counter seen {}
	quota budget { over 25 mbytes }
	set friends { type ipv4_addr; flags interval; elements = { 10.0.0.0/24, 10.0.1.0-10.0.1.9, $V4, 10.200.0.0/16 } }
	set many { type inet_service; flags interval; elements = { $(seq -s, 1000 3 9000) } }
	set pairs { type ipv6_addr . inet_service; flags interval; elements = { $V6 . 80-90 } }
	set recent { type ipv4_addr; flags dynamic; size 100; }
	map onward { type inet_service : ipv4_addr; elements = { 81 : $V4 } }
	chain web { counter name seen accept comment "web"; }
	chain in {
		type filter hook input priority 5; policy accept;
		iif eth0 ip saddr $GATEWAY ip daddr $V4 counter accept
		iif { eth0, lo } ip6 daddr . tcp dport @pairs accept
		ip saddr @friends tcp dport vmap { 80 : jump web, 22 : drop }
		tcp dport @many jump { add @recent { ip saddr limit rate 3/second } quota name budget drop; }
		tcp flags syn tcp option maxseg size set 1200
		fib saddr . iif oif missing ct state invalid log prefix "odd" reject
	}
	chain pre { type nat hook prerouting priority 0; dnat ip to tcp dport map @onward; udp dport 54 redirect to :5354; }
}
table netdev early { chain in { type filter hook ingress device eth0 priority 0; udp dport 19 drop; }; }
EOF
ip route add 10.8.0.0/16 via $GATEWAY src $V4 mtu 1300 metric 7
ip route add blackhole 10.9.0.0/16
ip route add local default dev lo table 133
ip -6 route add local default dev lo table 133
ip -6 route add unreachable fd00:8::/64
ip rule add fwmark 1337 lookup 133 pref 100
ip -6 rule add to $V6 ipproto udp uidrange 5-6 prohibit pref 101
ip link set eth0 mtu 1400
cd /proc/sys/net
echo 4000 >core/somaxconn; echo 20000 30000 >ipv4/ip_local_port_range; echo 15001,15006 >ipv4/ip_local_reserved_ports
echo 1 >ipv4/ip_forward; echo 0 >ipv4/conf/eth0/forwarding; echo 1 >ipv4/conf/eth0/route_localnet; echo 9 >ipv6/conf/eth0/hop_limit`

const showSetup = `
for tables in iptables ip6tables; do $tables-legacy-save | sort; $tables-nft-save 2>&1; done
nft -s list table inet mine; nft -s list table netdev early
ip route show table all; ip rule; ip -6 rule; cat /sys/class/net/eth0/mtu
cd /proc/sys/net; grep -r . core/somaxconn ipv4/ip_* ipv4/conf ipv6/conf`
