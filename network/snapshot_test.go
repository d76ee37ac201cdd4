package network

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// With no IPC path, each call has an IPC namespace of its own.
var allPowers = Powers{Network: true, Sysctls: true}

// configure runs a script in a pod that knows its addresses and its gateway.
func configure(t *testing.T, pod Pod, script string) string {
	t.Helper()
	return runIn(t, pod, fmt.Sprintf("V4=%s V6=%s GATEWAY=$(ip route show default | cut -d' ' -f3)\n%s", pod.Addrs[0], pod.Addrs[1], script))
}

func carrySetup(t *testing.T, in *Installer, old, replacement Pod) {
	t.Helper()
	obstacles, err := Unportable(old, allPowers)
	require.NoError(t, err)
	require.Empty(t, obstacles)
	encode := func() []byte {
		s, err := ReadSetup(old, allPowers)
		require.NoError(t, err)
		encoded, err := json.Marshal(s)
		require.NoError(t, err)
		return encoded
	}
	var s Setup
	require.NoError(t, json.Unmarshal(encode(), &s))
	require.Equal(t, encode(), encode())
	require.NoError(t, in.Install(replacement, allPowers, &s))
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

func TestSetupArrivesAsIfItWereMadeThere(t *testing.T) {
	noise := regexp.MustCompile(`(?m)^#.*$|\[\d+:\d+\]|^.*fe80::.*$|^.*stable_secret.*$`)
	show := func(pod Pod) string {
		return noise.ReplaceAllString(runIn(t, pod, "exec 2>&1; "+showSetup+" || :"), "")
	}
	for _, plugin := range []cni{bridgeCNI, routedCNI} {
		old, replacement := newPod(t, plugin), newPod(t, plugin)
		configure(t, old, elaborateSetup)
		var in Installer
		carrySetup(t, &in, old, replacement)
		// A second look finds what was changed and removed meanwhile.
		configure(t, old, "ip route del blackhole 10.9.0.0/16; ip rule add pref 102 to 10.7.0.1 prohibit; iptables-nft -F INPUT; echo 0 >/proc/sys/net/ipv4/conf/eth0/route_localnet")
		carrySetup(t, &in, old, replacement)

		gateway := func(pod Pod) string { return strings.TrimSpace(configure(t, pod, "echo $GATEWAY")) }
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
		pod := newPod(t, bridgeCNI)
		listen(t, pod, at(pod.Addrs[0], 7))
		configure(t, pod, script)
		found, err := Unportable(pod, allPowers)
		require.NoError(t, err)
		require.Len(t, found, 1, script)
		require.Contains(t, found[0], want)
	}
}

func TestInstallRefusesWhatTheNodeLacks(t *testing.T) {
	pod := newPod(t, bridgeCNI)
	for want, s := range map[string]*Setup{
		"the sysctl vm.max_map_count":   {NodeLimits: sysctls{"vm/max_map_count": "9999999999"}},
		"has no such setting":           {Sysctls: sysctls{"net/ipv4/from_the_future": "1"}},
		"the sysctl net.core.somaxconn": {Sysctls: sysctls{"net/core/somaxconn": "many"}},
	} {
		require.ErrorContains(t, new(Installer).Install(pod, allPowers, s), want)
	}
}

// meshSetup redirects to a sidecar, which marks its own connections. It lets nothing else in, and goes by the pod's address.
const meshSetup = `for pair in iptables/$V4 ip6tables/$V6; do
	tables=${pair%/*}-BACK own=${pair#*/}
	$tables -t nat -A PREROUTING -d $own -p tcp --dport 80 -j REDIRECT --to-port 15006
	$tables -t nat -A OUTPUT -o lo -p tcp --dport 82 -j REDIRECT --to-port 81
	$tables -t nat -A OUTPUT -o lo -j RETURN
	$tables -t nat -A OUTPUT -p tcp -m mark ! --mark 1337 -j REDIRECT --to-port 15001
	$tables -t mangle -A PREROUTING -p tcp --syn -j CONNMARK --set-mark 7
	$tables -A INPUT -i lo -j ACCEPT
	$tables -A INPUT -p tcp -d $own --dport 15006 -m connmark --mark 7 -j ACCEPT
	$tables -A INPUT -p tcp -d $own --sport 90 -j ACCEPT
	$tables -A INPUT -p tcp --dport 1023 -m conntrack --ctstate ESTABLISHED -j ACCEPT
	$tables -A INPUT -p tcp -j DROP
	$tables -A OUTPUT -o eth0 -p tcp ! -s $own -m mark --mark 1337 -j DROP
done`

func TestRedirectedConnectionsSurviveMoves(t *testing.T) {
	// The end-to-end test has the other two combinations.
	for i, back := range []string{"nft", "legacy"} {
		t.Run(back+" "+families[i].name, func(t *testing.T) {
			pod, peer := newPod(t, bridgeCNI), newPod(t, routedCNI)
			const unscaled = "echo 0 >/proc/sys/net/ipv4/tcp_window_scaling\n"
			configure(t, pod, unscaled+strings.ReplaceAll(meshSetup, "BACK", back))
			first, remote := pod.Addrs[i], listen(t, peer, ":90")
			// Each pair is two ends of a connection, of which those in the pod are restored.
			var inPod []*net.Conn
			var pairs [][2]*net.Conn
			var inbound, outbound, anywhere, bound *net.TCPListener
			listenIn := func(pod Pod) {
				inbound, outbound, anywhere, bound = listen(t, pod, ":15006"), listen(t, pod, ":15001"), listen(t, pod, ":81"), listen(t, pod, at(first, 80))
			}
			connect := func() {
				add := func(client, server net.Conn, clientMoves, serverMoves bool) {
					converse(t, client, server)
					pairs = append(pairs, [2]*net.Conn{&client, &server})
					for end, moves := range map[*net.Conn]bool{&client: clientMoves, &server: serverMoves} {
						if moves {
							inPod = append(inPod, end)
						}
					}
				}
				sidecar := func(from netip.Addr, to string) net.Conn {
					dialer := net.Dialer{Timeout: patience, KeepAlive: -1, LocalAddr: &net.TCPAddr{IP: from.AsSlice()}, Control: func(_, _ string, c syscall.RawConn) error {
						return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, 1337) })
					}}
					return open(t, pod, func() (net.Conn, error) { return dialer.Dial("tcp", to) })
				}
				passthrough := []netip.Addr{netip.MustParseAddr("127.0.0.6"), netip.IPv6Loopback()}[i]
				add(dial(t, peer, "tcp", at(pod.Addrs[i], 80)), acceptOne(t, inbound), false, true)
				add(sidecar(passthrough, at(pod.Addrs[i], 80)), acceptOne(t, bound), true, true)
				add(sidecar(passthrough, at(pod.Addrs[i], 81)), acceptOne(t, anywhere), true, true)
				add(sidecar(netip.Addr{}, at(pod.Addrs[i], 81)), acceptOne(t, anywhere), true, true)
				add(dial(t, pod, "tcp", at(peer.Addrs[i], 90)), acceptOne(t, outbound), true, true)
				add(dial(t, pod, "tcp", at(passthrough, 82)), acceptOne(t, anywhere), true, true)
				add(sidecar(netip.Addr{}, at(peer.Addrs[i], 90)), acceptOne(t, remote), true, false)
			}
			listenIn(pod)
			connect()
			for range 3 {
				for _, end := range inPod {
					settle(t, *end)
				}
				replacement := newPod(t, bridgeCNI)
				m := pause(t, pod, replacement, peer)
				carrySetup(t, new(Installer), pod, replacement)
				require.NoError(t, AdmitPathTest(m.routes[0]))
				passes, err := TestPath(replacement, m.routes[0].Next)
				require.NoError(t, err)
				require.True(t, passes)
				listenIn(replacement)
				for _, end := range inPod {
					*end = restore(t, *end, replacement)
				}
				m.commit()
				pod = replacement
				for _, pair := range pairs {
					t.Log((*pair[0]).LocalAddr(), "to", (*pair[1]).LocalAddr())
					converse(t, *pair[0], *pair[1])
				}
				connect()
			}
		})
	}
}
