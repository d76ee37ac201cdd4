package e2e

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

// reaches reports whether one of the addresses takes a connection from the pod.
func reaches(s *Space, from *talker, addresses []string) bool {
	return slices.ContainsFunc(addresses, func(address string) bool {
		ctx, cancel := context.WithTimeout(s.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := from.remote().Open(ctx, "probe-"+time.Now().Format(time.RFC3339Nano), talk.Spec{Network: "tcp", Address: address, Echo: true})
		return err == nil
	})
}

func TestANetworkPolicyHoldsThroughMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, knowingItsAddress(talkerPod("mover", Node1)), talkerPod("friend", Node3), talkerPod("stranger", Node2))
	mover, friend, stranger := talkers[0], talkers[1], talkers[2]
	_, service := mover.service(corev1.ServiceTypeClusterIP)
	// The lab has policies for IPv4 only.
	known := []string{mover.at(talk.EchoPort)[0], service[0]}
	admitted := []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{MatchLabels: friend.Labels}}}
	// The test gives its orders from node3, which under flannel has its range's first address.
	for _, addr := range []netip.Addr{Node3.IPs[0], Node3.PodCIDRs[0].Addr()} {
		admitted = append(admitted, networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: addr.String() + "/32"}})
	}
	s.Create(&networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: "friends-only"}, Spec: networkingv1.NetworkPolicySpec{
		PodSelector: metav1.LabelSelector{MatchLabels: mover.Labels}, Ingress: []networkingv1.NetworkPolicyIngressRule{{From: admitted}},
	}})
	Eventually(t, func() error {
		return errors.Join(Expect(!reaches(s, stranger, known), "the policy does not hold yet"), Expect(reaches(s, friend, known), "the friend is kept out"))
	})
	streams := slices.Concat(friend.dial("tcp", known...), friend.dial("udp", known...), mover.dial("tcp", stranger.at(talk.EchoPort)...))

	for _, to := range []*cluster.Machine{Node2, Node3} {
		requireFlowing(s, streams)
		stop := keepTrying(s, stranger, known)
		assert.Empty(t, mover.moveTo(to).Resets)
		assert.False(t, stop() || reaches(s, stranger, mover.at(talk.EchoPort)[:1]), "the stranger got in")
		streams = append(streams, friend.dial("tcp", known...)...)
	}
	requireFlowing(s, streams)
}

// keepTrying dials until stop is called, which reports whether it ever got through.
func keepTrying(s *Space, from *talker, addresses []string) (stop func() bool) {
	stopping, cancel := context.WithCancel(s.Context())
	reached := make(chan bool, 1)
	go func() {
		defer close(reached)
		for tick := time.Tick(20 * time.Millisecond); stopping.Err() == nil; <-tick {
			if reaches(s, from, addresses) {
				reached <- true
				return
			}
		}
	}()
	return func() bool { cancel(); return <-reached }
}
