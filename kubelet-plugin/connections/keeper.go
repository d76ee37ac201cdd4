// Package connections carries a pod's connections through a move. The source node lists them
// (Departure), the target node finds their other ends and switches them (Arrival), and every
// node's agent looks after the ends that it has.
//
// Nothing outside the two pods changes before the commit, so an undo has nothing to take back.
// After it, a connection that cannot be carried is reset; the move goes on.
package connections

import (
	"context"
	"crypto/ed25519"
	"net/netip"
	"sync"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/responder"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	"drover.dev/drover/transfer"
)

// sweepInterval is how long an end outlasts its socket.
const sweepInterval = 5 * time.Second

// Keeper is one node's part in all of that.
type Keeper struct {
	node      string
	api       client.Client
	identity  *transfer.Identity
	responder *responder.Responder
	// pods lists the node's pods that have a network namespace of their own.
	pods func(context.Context) ([]network.Pod, error)

	directory Directory
	lookout   lookout
	turns     turns
	ends      *ends
	arrivals  sync.Map // Attempt to *Arrival

	networks networks
}

// NewKeeper contacts nothing yet.
func NewKeeper(node string, api client.Client, directory Directory, identity *transfer.Identity, responder *responder.Responder, pods func(context.Context) ([]network.Pod, error)) *Keeper {
	k := &Keeper{
		node: node, api: api, identity: identity, responder: responder, pods: pods,
		directory: directory, networks: networks{changed: make(chan struct{}, 1)},
		lookout: lookout{own: node, directory: directory, watched: map[netip.Addr]*sighting{}, expected: map[netip.Addr]*sighting{}},
		turns:   turns{pausing: map[string]bool{}, pins: map[pin]time.Time{}},
	}
	k.ends = &ends{Keeper: k, grants: map[attempt.ID]*grant{}}
	return k
}

// Register adds the two services to the agent's server.
func (k *Keeper) Register(server *grpc.Server) {
	connectionsv1.RegisterPeerServer(server, peerService{ends: k.ends})
	connectionsv1.RegisterArrivalServer(server, arrivalService{keeper: k})
}

// Knows reports whether some node has published the key. That lets a peer connect; each call is
// authorized on its own.
func (k *Keeper) Knows(key ed25519.PublicKey) bool { return k.directory.knows(key) }

// Run removes the ends of closed connections, also those from before a restart, and resets those whose node has gone, until ctx ends.
func (k *Keeper) Run(ctx context.Context) error {
	go flows.Insist(ctx, func(err error) { log.FromContext(ctx).Error(err, "Failed to put back the ends of UDP flows") })
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		k.ends.forgetOldGrants()
		k.lookout.takeExpected()
		pods, err := k.pods(ctx)
		if err != nil {
			log.FromContext(ctx).Error(err, "Failed to list the node's pods")
			return
		}
		k.networks.notice(pods)
		carried := make([][]flows.Carried, len(pods))
		for i, pod := range pods {
			swept, err := flows.Sweep(pod)
			if carried[i] = swept.Connections; err != nil {
				log.FromContext(ctx).Error(err, "Failed to remove the rules of closed connections", "podUID", pod.UID)
			}
		}
		if err := k.lookout.look(ctx, pods, carried); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Failed to reset the connections with nodes that have gone")
		}
	}, sweepInterval)
	return ctx.Err()
}
