package e2e

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

// egressCNI stands in for the plugin that gives EKS's IPv6 pods the link v4if0, here for one destination.
const egressCNI = `#!/bin/sh
config=$(cat)
echo '{"cniVersion": "1.0.0", "name": "egress", "type": "ptp", "ipMasq": true, "ipam": {"type": "host-local",
	"ranges": [[{"subnet": "169.254.172.0/22"}]], "routes": [{"dst": "10.77.0.10/32"}]}}' | CNI_IFNAME=v4if0 "$CNI_PATH"/ptp >/dev/null
printf %s "$config" | "$CNI_PATH"/bridge`

func withEgressLinks(s *Space, nodes ...*cluster.Machine) {
	for _, node := range nodes {
		On(s.T, node, `printf %s "$1" >/usr/lib/cni/egress; chmod +x /usr/lib/cni/egress; cd /etc/cni/net.d
			sed 's|"type": "bridge"|"type": "egress"|' 10-lab.conflist >05-egress.conflist`, egressCNI)
		Restart(s.T, node, cluster.Containerd)
	}
	s.Cleanup(func() {
		s.DeleteWorkloads()
		s.AwaitNoPods()
		for _, node := range nodes {
			On(s.T, node, `rm -rf /etc/cni/net.d/05-egress.conflist /usr/lib/cni/egress /var/lib/cni/networks/egress`)
		}
	})
}

func TestAFurtherLinkThatTheCNIMakesAgainMoves(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	withEgressLinks(s, Node1, Node2)
	// So that the two nodes give different addresses.
	On(t, Node1, `mkdir -p "$1"; printf 169.254.172.40 >"$1"/last_reserved_ip.0`, "/var/lib/cni/networks/egress")
	talkers := startTalkers(s, talkerPod("mover", Node1), talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	outside := echoOn(s, Lab.ControlPlane)[0]
	kept := peer.dial("tcp", mover.at(talk.EchoPort)...)

	for _, to := range []*cluster.Machine{Node2, Node1} {
		egress := mover.dial("tcp", outside)
		requireFlowing(s, egress)
		requireResets(t, mover.moveTo(to), v1alpha1.ResetFurtherLink, 1)
		requireBroken(s, egress, syscall.ECONNABORTED)
		requireFlowing(s, kept)
	}

	refused := s.FailedWith(s.Begin(Live(mover.Pod, Node3.Name)), v1alpha1.ReasonOwnNetworkSetup)
	assert.Contains(t, refused.Status.Message, "link v4if0")
	own := netip.MustParsePrefix(mover.inNamespace(`set -- $(ip -4 -brief address show v4if0); echo $3`)).Addr()
	mover.open(talk.Spec{Network: "udp", Local: net.JoinHostPort(own.String(), "7003"), Address: outside, Echo: true})
	refused = s.FailedWith(s.Begin(Live(mover.Pod, Node2.Name)), v1alpha1.ReasonOwnNetworkSetup)
	assert.Contains(t, refused.Status.Message, "a socket at the address "+own.String())
}
