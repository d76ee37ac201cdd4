package connections

import (
	"context"
	"crypto/ed25519"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	"drover.dev/drover/transfer"
)

// The addresses are from the ranges for documentation, so that no test finds an end.
const (
	oldAt   = "192.0.2.1:80"
	newAt   = "192.0.2.2:80"
	otherAt = "192.0.2.3:80"
	peerAt  = "198.51.100.1:4000"
)

var id = attempt.ID{Name: types.NamespacedName{Namespace: "shop", Name: "move"}, UID: "uid", Number: 1}

func secretOf(node string) ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed(slices.Concat([]byte(node), make([]byte, ed25519.SeedSize-len(node))))
}

func keyOf(node string) ed25519.PublicKey { return secretOf(node).Public().(ed25519.PublicKey) }

func tcp(from, to string) network.Tuple {
	return network.Tuple{Protocol: network.TCP, Src: netip.MustParseAddrPort(from), Dst: netip.MustParseAddrPort(to)}
}

func route(old, next network.Tuple) flows.Route {
	return flows.Route{Flow: flows.Flow{Socket: old, Wire: old, Far: old}, Next: next}
}

// peerNode returns the keeper of a third node, during a migration.
func peerNode(t *testing.T) (*Keeper, *v1alpha1.PodMigration) {
	t.Helper()
	scheme := runtime.NewScheme()
	require.NoError(t, v1alpha1.AddToScheme(scheme))
	m := &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "move", UID: id.UID},
		Status: v1alpha1.PodMigrationStatus{
			Phase: v1alpha1.PhaseCopying, Attempt: 1, SourceNode: "source", TargetNode: "target",
			SourceIPs: []string{"192.0.2.1"}, TargetIPs: []string{"192.0.2.2"},
		},
	}
	var nodes []v1alpha1.MigrationNode
	for name, networks := range map[string][]string{"source": {"10.0.0.0/16", "junk"}, "target": {"10.0.1.7/32"}, "bystander": nil} {
		nodes = append(nodes, v1alpha1.MigrationNode{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.MigrationNodeStatus{PublicKey: keyOf(name), Networks: networks},
		})
	}
	directory := func(context.Context) ([]v1alpha1.MigrationNode, error) { return nodes, nil }
	noPods := func(context.Context) ([]network.Pod, error) { return nil, nil }
	return NewKeeper("peer", fake.NewClientBuilder().WithScheme(scheme).WithObjects(m).Build(), directory, &transfer.Identity{Public: keyOf("peer")}, nil, noPods), m
}

// masked is a flow that leaves the source node from an address, with a node's voucher for that.
func masked(from, signer string) flows.Route {
	r := route(tcp(from, peerAt), tcp(newAt, peerAt))
	r.Hidden, r.Masked = true, r.Far
	copy(r.Voucher[:], ed25519.Sign(secretOf(signer), statement(id, r.Far)))
	return r
}

func TestOnlyAMigrationsNodesMayAskAndOnlyAboutItsPod(t *testing.T) {
	own := route(tcp(oldAt, peerAt), tcp(newAt, peerAt))
	hidden := own
	hidden.Hidden = true
	for name, c := range map[string]struct {
		caller           string
		id               attempt.ID
		route            flows.Route
		locates, changes bool
	}{
		"the target":                  {"target", id, own, true, true},
		"the source":                  {"source", id, own, true, false},
		"another node":                {"bystander", id, own, false, false},
		"another attempt":             {"target", attempt.ID{Name: id.Name, UID: id.UID, Number: 2}, own, false, false},
		"another migration":           {"target", attempt.ID{Name: id.Name, UID: "other", Number: 1}, own, false, false},
		"no migration":                {"target", attempt.ID{Name: types.NamespacedName{Namespace: "shop", Name: "none"}, UID: id.UID, Number: 1}, own, false, false},
		"another pod's flow":          {"target", id, route(tcp(otherAt, peerAt), own.Next), false, false},
		"to another pod":              {"target", id, route(own.Far, tcp(otherAt, peerAt)), true, false},
		"from another peer":           {"target", id, route(own.Far, tcp(newAt, otherAt)), true, false},
		"hidden, but not the source":  {"target", id, hidden, false, false},
		"masqueraded":                 {"target", id, masked("10.0.0.1:80", "source"), true, true},
		"vouched for by the target":   {"target", id, masked("10.0.0.1:80", "target"), false, false},
		"from a third node's address": {"target", id, masked(otherAt, "source"), false, false},
	} {
		t.Run(name, func(t *testing.T) {
			k, _ := peerNode(t)
			allowed := func(want bool, err error) {
				if t.Helper(); want {
					require.NoError(t, err)
				} else {
					require.ErrorIs(t, err, errDenied)
				}
			}
			listed := []*connectionsv1.Flow{encodeRoute(c.route)}
			_, err := k.ends.locate(t.Context(), keyOf(c.caller), &connectionsv1.LocateRequest{Attempt: encodeAttempt(c.id), Flows: listed})
			allowed(c.locates, err)
			_, err = k.ends.admit(keyOf(c.caller), &connectionsv1.AdmitRequest{Attempt: encodeAttempt(c.id), Flow: listed[0]})
			allowed(false, err) // No end was found.
			response, err := k.ends.switchOver(t.Context(), keyOf(c.caller), &connectionsv1.SwitchRequest{Attempt: encodeAttempt(c.id), Flows: listed})
			allowed(c.changes, err)
			require.NotContains(t, response.GetSwitched(), true)
		})
	}
}

func TestAGrantEndsWithItsMigration(t *testing.T) {
	k, m := peerNode(t)
	request := &connectionsv1.SwitchRequest{Attempt: encodeAttempt(id), Flows: []*connectionsv1.Flow{encodeRoute(route(tcp(oldAt, peerAt), tcp(newAt, peerAt)))}}
	_, err := k.ends.switchOver(t.Context(), keyOf("target"), request)
	require.NoError(t, err)

	m.Status.Phase = v1alpha1.PhaseSucceeded
	require.NoError(t, k.api.Update(t.Context(), m))
	k.ends.grants[id].terms.read = time.Now().Add(-2 * grantFreshness)
	require.Eventually(t, func() bool {
		_, err := k.ends.switchOver(t.Context(), keyOf("target"), request)
		return errors.Is(err, errDenied)
	}, time.Minute, time.Millisecond)
}

func TestASlowAPIServerDeniesNothing(t *testing.T) {
	k, _ := peerNode(t)
	answers := make(chan struct{})
	defer close(answers)
	k.api = interceptor.NewClient(k.api.(client.WithWatch), interceptor.Funcs{
		Get: func(ctx context.Context, api client.WithWatch, key client.ObjectKey, into client.Object, _ ...client.GetOption) error {
			<-answers
			return api.Get(ctx, key, into)
		},
	})
	locate := func() error {
		_, err := k.ends.locate(t.Context(), keyOf("target"), &connectionsv1.LocateRequest{Attempt: encodeAttempt(id)})
		return err
	}

	require.ErrorIs(t, locate(), errAwaitsAPI)
	answers <- struct{}{}
	require.NoError(t, locate(), "the first reading has come meanwhile")
	k.ends.grants[id].terms.read = time.Now().Add(-2 * grantFreshness)
	require.NoError(t, locate(), "no second one comes")
}

func TestANodeHasGoneWhenItIsSilentAndDeletedOrSilentForLong(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	refusing := listener.Addr().String()
	require.NoError(t, listener.Close())
	const silent = "no address"
	longAgo := time.Now().Add(-2 * silencePatience)
	for seen, gone := range map[sighting]bool{
		{"deleted", silent, time.Now()}: true,
		{"listed", silent, longAgo}:     true,
		{"listed", silent, time.Now()}:  false,
		{"listed", silent, time.Time{}}: false,
		{"deleted", refusing, longAgo}:  false,
	} {
		l := lookout{watched: map[netip.Addr]*sighting{{}: &seen}}
		require.Equal(t, gone, l.findGone(t.Context(), roster{agents: map[string]transfer.Peer{"listed": {}}})[&seen], seen)
	}
}

func TestDirectory(t *testing.T) {
	k, _ := peerNode(t)
	require.True(t, k.Knows(keyOf("bystander")))
	require.False(t, k.Knows(keyOf("stranger")))
	nodes, err := k.directory.read(t.Context())
	require.NoError(t, err)
	for addr, node := range map[string]string{"10.0.1.7": "target", "10.0.1.8": "source", "10.1.0.1": "", "fd00::1": ""} {
		require.Equal(t, node, nodes.owner(netip.MustParseAddr(addr)), addr)
	}
}

func TestMalformedFlowsAreRefused(t *testing.T) {
	for name, spoil := range map[string]func(*connectionsv1.Flow){
		"no tuple":     func(f *connectionsv1.Flow) { f.Far = nil },
		"short":        func(f *connectionsv1.Flow) { f.Wire.SourceAddress = []byte{1} },
		"large port":   func(f *connectionsv1.Flow) { f.Socket.SourcePort = 1 << 16 },
		"two families": func(f *connectionsv1.Flow) { f.Next = encodeTuple(tcp("[2001:db8::1]:1", "[2001:db8::2]:2")) },
		"protocol":     func(f *connectionsv1.Flow) { f.Next.Udp = true },
		"kind":         func(f *connectionsv1.Flow) { f.Kind = 9 },
	} {
		flow := encodeRoute(route(tcp(oldAt, peerAt), tcp(newAt, peerAt)))
		spoil(flow)
		_, err := decodeRoutes([]*connectionsv1.Flow{flow})
		require.ErrorIs(t, err, errMalformed, name)
	}
}

func TestPeersTakeTurns(t *testing.T) {
	k, _ := peerNode(t)
	node := &k.turns
	require.True(t, node.pin("a", id))
	require.False(t, node.take("a", false))
	require.True(t, node.take("b", false))
	require.False(t, node.pin("b", id))

	node.unpin(id)
	require.True(t, node.take("a", false))
	node.yield("b")
	require.True(t, node.pin("b", id))
	node.pins[pin{"b", id.UID}] = time.Now().Add(-2 * pinLifetime)
	require.True(t, node.take("b", false), "the pin of an agent that died")
}

func TestTally(t *testing.T) {
	flow := route(tcp(oldAt, peerAt), network.Tuple{}).Flow
	datagrams := flow
	datagrams.Socket.Protocol = network.UDP
	unknown := &connectionsv1.Outcome{ResetReason: string(v1alpha1.ResetPeerUnknown)}
	report := tally(
		flows.Census{Flows: []flows.Flow{flow, flow, flow, flow, datagrams}, Loops: make([]flows.Loop, 1), Unaccepted: []flows.Flow{flow}},
		[]*connectionsv1.Outcome{{}, {Relay: "edge"}, unknown, unknown, unknown})
	require.Equal(t, &v1alpha1.ConnectionReport{Kept: 3, Relayed: 1, RelayNodes: []string{"edge"}, UDPLost: 1, Reset: 3, Resets: []v1alpha1.ConnectionReset{
		{Reason: v1alpha1.ResetPeerUnknown, Message: v1alpha1.ResetPeerUnknown.Explain(), Count: 2, Peers: []string{peerAt}},
		{Reason: v1alpha1.ResetNotAccepted, Message: v1alpha1.ResetNotAccepted.Explain(), Count: 1, Peers: []string{peerAt}},
	}}, report)
}

func TestALookThatFailsForgetsNoNode(t *testing.T) {
	via, seen := netip.MustParseAddr("192.0.2.1"), &sighting{node: "node2", heard: time.Now()}
	l := lookout{watched: map[netip.Addr]*sighting{via: seen}, directory: func(context.Context) ([]v1alpha1.MigrationNode, error) {
		return nil, context.DeadlineExceeded
	}}
	require.Error(t, l.look(t.Context(), []network.Pod{{}}, [][]flows.Carried{{{Via: via}}}))
	assert.Same(t, seen, l.watched[via])
}
