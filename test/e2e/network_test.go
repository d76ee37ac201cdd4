package e2e

import (
	"context"
	"fmt"
	"net"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/image"
	. "drover.dev/drover/test/harness"
)

const netToolsImage = "lab.local/net-tools:1"

var loadNetTools = sync.OnceValue(func() error {
	return Lab.LoadImage(context.Background(), image.Spec{Name: netToolsImage, Root: Lab.Parts.NodeRoot, Pick: []string{
		"bin", "sbin", "lib", "lib64", "etc/protocols", "run", "usr/bin/sh", "usr/bin/sleep", "usr/bin/cat", "usr/sbin/ip", "usr/sbin/tc", "usr/sbin/nft",
		"usr/sbin/ip*tables-nft*", "usr/sbin/ip*tables-legacy*", "usr/lib/*/xtables",
	}})
})

// netTools returns a container that runs a script with CAP_NET_ADMIN, and the pod's addresses in $V4 and $V6.
func netTools(s *Space, name, text string) corev1.Container {
	require.NoError(s, loadNetTools())
	return corev1.Container{
		Name: name, Image: netToolsImage, Command: Script("V4=${IPS%,*} V6=${IPS#*,}\n" + text).Command,
		Env:             []corev1.EnvVar{{Name: "IPS", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIPs"}}}},
		SecurityContext: &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"NET_ADMIN"}}},
	}
}

// meshScript redirects as Istio does, but knows the sidecar by its mark: not every lab can move other users than root.
// Its filter goes by the pod's address and keeps no state.
const meshScript = `for pair in iptables/$V4 ip6tables/$V6; do
	tables=${pair%/*}-BACK own=${pair#*/}
	$tables -t nat -A PREROUTING -d $own -p tcp --dport 8080 -j REDIRECT --to-port 15006
	$tables -t nat -A OUTPUT -o lo -j RETURN
	$tables -t nat -A OUTPUT -m owner --uid-owner 1337 -j RETURN
	$tables -t nat -A OUTPUT -p tcp -m mark ! --mark 1337 -j REDIRECT --to-port 15001
	$tables -A INPUT -i eth0 -p tcp ! -d $own -j DROP
done
nft add table inet mine; nft add chain inet mine in '{ type filter hook input priority 0; }'
nft add rule inet mine in ip daddr $V4 tcp dport 9999 reject
ip route add blackhole 10.79.200.0/24; ip route add 10.79.201.0/24 dev eth0 src $V4 table 7; ip -6 rule add pref 7 fwmark 7 table 7
echo 1234 >/proc/sys/net/core/somaxconn; echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; echo 4321 >/proc/sys/kernel/msgmax`

const showMesh = `for tables in iptables-BACK ip6tables-BACK; do $tables -S; $tables -t nat -S; done; nft list table inet mine
ip route show type blackhole; ip route show table 7; ip -6 rule show pref 7
cd /proc/sys; cat net/core/somaxconn net/ipv4/conf/eth0/route_localnet kernel/msgmax`

func TestAMeshsSetUpArrivesAndItsConnectionsSurvive(t *testing.T) {
	Long(t)
	t.Parallel()
	for back, keepsAddress := range map[string]bool{"nft": true, "legacy": false} {
		t.Run(back, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			upstream := SubjectPod("upstream", "--memory=1")
			upstream.Spec.NodeName = Node3.Name
			s.Create(upstream)
			pod := SubjectPod("meshed", "--memory=1")
			init := netTools(s, "init", strings.ReplaceAll(meshScript, "BACK", back))
			init.SecurityContext.Privileged = new(true)
			pod.Spec.InitContainers = []corev1.Container{init}
			sidecar := netTools(s, "sidecar", "")
			sidecar.Image, sidecar.Command = SubjectImage, []string{"/subject", "--sidecar"}
			if keepsAddress {
				sidecar.Env[0].Name = "INBOUND_IPS"
			}
			pod.Spec.Containers = append(pod.Spec.Containers, sidecar, netTools(s, "admin", "exec sleep 9999"))
			if !keepsAddress {
				pod.Annotations = map[string]string{v1alpha1.AnnotationKeepAddress: "false"}
			}
			pod = s.Start(pod)
			// known has the addresses that the pod sees as its own.
			known, far := pod, s.Expose("upstream")

			show := func() string {
				shown := s.Shell(pod, "admin", strings.ReplaceAll(showMesh, "BACK", back))
				for i, own := range known.Status.PodIPs {
					shown = regexp.MustCompile(regexp.QuoteMeta(own.IP)+`\b`).ReplaceAllString(shown, fmt.Sprint("OWN", i))
				}
				return shown
			}
			// The program calls out over one connection, which the upstream knows by its own end.
			callOut := func() string { return s.Get(AddressOf(pod, SubjectPort), "/call/"+far) }
			before, instance, caller := show(), s.State(pod).Instance, callOut()
			require.Contains(t, before, "-d OWN1/128")
			var inbound []net.Conn
			for _, to := range []string{Node2.Name, Node1.Name} {
				for _, own := range pod.Status.PodIPs {
					inbound = append(inbound, s.DialSubject(&corev1.Pod{Status: corev1.PodStatus{PodIP: own.IP}}))
				}
				m, moved := s.Succeeded(s.Begin(Live(pod, to)), v1alpha1.StrategyLive)
				if pod = moved; !keepsAddress {
					known = moved
				}
				assert.Zero(t, m.Status.Connections.Reset, m.Status.Message)
				assert.Equal(t, before, show())
				for _, conn := range inbound {
					assert.Equal(t, instance, s.AskOver(conn))
				}
				assert.Equal(t, caller, callOut())
				// New connections pass the sidecar too, which learns where they were going.
				passed := s.Kubectl("logs", pod.Name, "-c", "sidecar")
				assert.Contains(t, passed, "15006 for "+AddressOf(known, SubjectPort))
				s.Shell(pod, "main", "wget -qO- "+far+"/hit/meshed")
				assert.Contains(t, s.Kubectl("logs", pod.Name, "-c", "sidecar"), "15001 for "+far)
			}
		})
	}
}

func TestTheLastChangeToTheNetworkArrives(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("restless", "--memory=1")
	// Each rule is numbered, so one that was made just before the pause and lost would leave a gap.
	pod.Spec.Containers = append(pod.Spec.Containers, netTools(s, "admin",
		`n=100; while ip rule add pref $n fwmark $n table 7; do n=$(( n + 1 )); sleep 0.05; done`))
	// CRIU cannot dump ip at the moment that its answer is unread, so this may take a second attempt.
	_, pod = s.Succeeded(s.Begin(Live(s.Start(pod), Node2.Name)), v1alpha1.StrategyLive)
	assert.Zero(t, Restarts(pod))
	rules := strings.Split(s.Shell(pod, "admin", "ip rule show table 7"), "\n")
	require.Greater(t, len(rules), 1)
	for i, rule := range rules {
		require.True(t, strings.HasPrefix(rule, fmt.Sprint(100+i, ":")), "rule %d is %s", 100+i, rule)
	}
}

func TestNetworkSetUpThatCannotArriveIsRefusedByName(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("shaped", "--memory=1")
	pod.Spec.InitContainers = []corev1.Container{netTools(s, "init", "tc qdisc add dev eth0 root tbf rate 1gbit burst 1m latency 1s; ip link add br9 type bridge")}
	pod = s.Start(pod)
	m := requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonOwnNetworkSetup)
	assert.Equal(t, v1alpha1.SourceRefused, m.Status.Source.State)
	assert.Contains(t, m.Status.Message, "the bridge link br9; the tbf qdisc on eth0")
}

func TestWhatOnlyADebugContainerCouldSetIsRefusedByName(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	for name, c := range map[string]struct{ script, refusal string }{
		"idle":      {":", ""},
		"sysctl":    {"echo 77 >/proc/sys/net/core/somaxconn", `the sysctl net.core.somaxconn set to "77"`},
		"neighbour": {"ip neigh add 10.9.9.9 lladdr 02:00:00:00:00:09 dev eth0", "a permanent neighbour entry for 10.9.9.9"},
	} {
		pod, debugger := s.Start(SubjectPod(name, "--memory=1")), netTools(s, "debug", c.script)
		debugger.SecurityContext.Privileged = new(true)
		pod.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: corev1.EphemeralContainerCommon(debugger)}}
		require.NoError(t, API.SubResource("ephemeralcontainers").Update(t.Context(), pod))
		pod = Await(s, pod, "debugged", func(pod *corev1.Pod) bool {
			return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Terminated != nil
		})
		require.Zero(t, pod.Status.EphemeralContainerStatuses[0].State.Terminated.ExitCode, s.Kubectl("logs", name, "-c", "debug"))

		if c.refusal == "" {
			s.Move(pod, Node2.Name)
		} else {
			assert.Contains(t, requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonOwnNetworkSetup).Status.Message, c.refusal)
		}
	}
}
