package networktest

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network"
	"drover.dev/drover/network/setup"
)

// AllPowers has no IPC path, so each call has an IPC namespace of its own.
var AllPowers = setup.Powers{Network: true, Sysctls: true}

// Configure runs a script in a pod that knows its addresses and its gateway.
func Configure(t *testing.T, pod network.Pod, script string) string {
	t.Helper()
	return RunIn(t, pod, fmt.Sprintf("V4=%s V6=%s GATEWAY=$(ip route show default | cut -d' ' -f3)\n%s", pod.Addrs[0], pod.Addrs[1], script))
}

// CarrySetup gives a replacement what the old pod has set up.
func CarrySetup(t *testing.T, in *setup.Installer, old, replacement network.Pod) {
	t.Helper()
	obstacles, err := setup.Unportable(old, AllPowers)
	require.NoError(t, err)
	require.Empty(t, obstacles)
	encode := func() []byte {
		s, err := setup.Read(old, AllPowers)
		require.NoError(t, err)
		encoded, err := json.Marshal(s)
		require.NoError(t, err)
		return encoded
	}
	var s setup.Setup
	require.NoError(t, json.Unmarshal(encode(), &s))
	require.Equal(t, encode(), encode())
	require.NoError(t, in.Install(replacement, AllPowers, &s))
}

// MeshSetup redirects to a sidecar, which marks its own connections. It lets nothing else in, and goes by the pod's address.
const MeshSetup = `for pair in iptables/$V4 ip6tables/$V6; do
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
