package e2e

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

const pinnedAddress = "10.79.200.5"

// pinningCNI stands in for Calico. It gives the address to a pod that asks for it, and by itself to a lucky pod on node1.
// Any other gets what the lab's CNI would give.
const pinningCNI = `#!/bin/sh
config=$(cat)
case $(uname -n):$config in *cni.projectcalico.org/ipAddrs*` + pinnedAddress + `* | node1:*` + lucky + `*)
	echo '{"cniVersion": "1.0.0", "name": "pinned", "type": "bridge", "bridge": "pin0", "isDefaultGateway": true, "ipam": {"type": "static",
		"addresses": [{"address": "` + pinnedAddress + `/24", "gateway": "10.79.200.1"}]}}'
	;;
*) printf %s "$config" | sed s/calico-ipam/host-local/
esac | "$CNI_PATH"/bridge`

const lucky = "lab.local/lucky"

// withPinningCNI also stands in for BGP, by telling the other machines which node has that address.
func withPinningCNI(s *Space) {
	for _, node := range Lab.Nodes {
		On(s.T, node, `printf %s "$1" >/usr/lib/cni/pinning; chmod +x /usr/lib/cni/pinning; cd /etc/cni/net.d
			sed 's|"type": "bridge"|"type": "pinning", "capabilities": {"io.kubernetes.cri.pod-annotations": true}|; s/host-local/calico-ipam/' 10-lab.conflist >05-pinning.conflist`, pinningCNI)
		Restart(s.T, node, cluster.Containerd)
	}
	var routing sync.WaitGroup
	routing.Go(func() {
		for tick := time.Tick(PollInterval); s.Context().Err() == nil; <-tick {
			for _, node := range Lab.Nodes {
				if _, err := node.Run(s.Context(), "sh", "-c", "ip link show master pin0 | grep -q veth"); err == nil {
					routeVia(s.Context(), node)
				}
			}
		}
	})
	s.Cleanup(func() {
		routing.Wait()
		s.DeleteWorkloads()
		s.AwaitNoPods()
		for _, machine := range Lab.Machines() {
			On(s.T, machine, `rm -f /etc/cni/net.d/05-pinning.conflist /usr/lib/cni/pinning; ip route flush "$1"; ip link delete pin0 2>/dev/null || :`, pinnedAddress)
		}
	})
}

func routeVia(ctx context.Context, node *cluster.Machine) {
	for _, other := range Lab.Machines() {
		route := []string{"route", "replace", pinnedAddress, "via", node.IPs[0].String()}
		if other == node {
			route = []string{"route", "flush", pinnedAddress}
		}
		_, _ = other.Run(ctx, "ip", route...) // It is tried again.
	}
}

func TestAPodThatAsksItsCNIForAnAddressGetsItAgain(t *testing.T) {
	Long(t)
	requireSameAddressFromTheCNI(t, map[string]string{v1alpha1.CalicoPin: `["` + pinnedAddress + `"]`})
}

func TestCalicoIsAskedForTheAddressThatAPodKnows(t *testing.T) {
	Long(t)
	requireSameAddressFromTheCNI(t, map[string]string{lucky: "true"})
}

func requireSameAddressFromTheCNI(t *testing.T, annotations map[string]string) {
	s := NewSpace(t)
	withPinningCNI(s)
	template := Preferring(Node1, knowingItsAddress(talkerPod("pinned", Node1)))
	template.Annotations = annotations
	talkers := startTalkers(s, template, talkerPod("peer", Node3))
	mover, peer := talkers[0], talkers[1]
	known := netip.AddrPortFrom(netip.MustParseAddr(pinnedAddress), talk.EchoPort).String()
	streams := slices.Concat(peer.dial("tcp", known), peer.dial("udp", known), mover.dial("tcp", peer.at(talk.EchoPort)[0]))
	requireFlowing(s, streams)

	for _, to := range []*cluster.Machine{Node2, Node3} {
		var m *Migration
		m, mover.Pod = s.Succeeded(s.Begin(Live(mover.Pod, to.Name)), v1alpha1.StrategyLive)

		assert.Equal(t, pinnedAddress, mover.Status.PodIP)
		assert.Zero(t, m.Status.Connections.Reset, m.Status.Message)
		s.AwaitListener(known)
		streams = slices.Concat(streams, peer.dial("tcp", known), mover.dial("tcp", known))
		requireFlowing(s, streams)
	}
	assert.Empty(t, keptAddresses(s))
}
