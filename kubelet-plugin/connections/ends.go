package connections

import (
	"context"
	"crypto/ed25519"
	"slices"
	"sync"

	"google.golang.org/grpc"

	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	"drover.dev/drover/transfer"
)

// ends looks after the ends that this node has of other pods' flows.
type ends struct {
	*Keeper
	mu     sync.Mutex
	grants map[attempt.ID]*grant
}

func (e *ends) locate(ctx context.Context, caller ed25519.PublicKey, request *connectionsv1.LocateRequest) (*connectionsv1.LocateResponse, error) {
	listed, err := decodeFlows(request.GetFlows())
	if err != nil {
		return nil, err
	}
	id := decodeAttempt(request.GetAttempt())
	g := e.grant(id)
	defer g.mu.Unlock()
	if err := e.authorize(ctx, g, id, caller, listed); err != nil {
		return nil, err
	}
	found, err := g.node.Locate(listed, g.terms.addrsOf(caller))
	if err != nil {
		return nil, err
	}
	response := &connectionsv1.LocateResponse{}
	for i, end := range found {
		moving := end.Pod != "" && g.terms.targetKey.Equal(caller) && !e.turns.pin(end.Pod, id)
		if end.Next.Valid() && !moving {
			g.located[flows.Route{Flow: listed[i], Next: end.Next}] = true
		}
		response.Ends = append(response.Ends, &connectionsv1.End{Next: encodeTuple(end.Next), Relayed: end.Relayed, Moving: moving})
	}
	return response, nil
}

func (e *ends) admit(caller ed25519.PublicKey, request *connectionsv1.AdmitRequest) (*connectionsv1.AdmitResponse, error) {
	routes, err := decodeRoutes([]*connectionsv1.Flow{request.GetFlow()})
	if err != nil {
		return nil, err
	}
	g := e.grant(decodeAttempt(request.GetAttempt()))
	defer g.mu.Unlock()
	if !g.offered(caller, routes[0]) {
		return nil, errDenied
	}
	return &connectionsv1.AdmitResponse{}, lock.AdmitPathTest(routes[0])
}

// offered reports whether Locate gave the caller this route.
func (g *grant) offered(caller ed25519.PublicKey, r flows.Route) bool {
	return g.located[r] && slices.Contains(g.terms.addrsOf(caller), r.Next.Src.Addr())
}

func (e *ends) switchOver(ctx context.Context, caller ed25519.PublicKey, request *connectionsv1.SwitchRequest) (*connectionsv1.SwitchResponse, error) {
	routes, err := decodeRoutes(request.GetFlows())
	if err != nil {
		return nil, err
	}
	id := decodeAttempt(request.GetAttempt())
	g := e.grant(id)
	defer g.mu.Unlock()
	// After a restart of this agent, the API server has to vouch for the routes.
	if g.terms.targetKey == nil || slices.ContainsFunc(routes, func(r flows.Route) bool { return !g.offered(caller, r) }) {
		if err := e.authorize(ctx, g, id, caller, kernel.Collect(routes, flowOf)); err != nil {
			return nil, err
		}
	}
	astray := func(r flows.Route) bool {
		return !r.Next.Valid() || !slices.Contains(g.terms.targetIPs, r.Next.Src.Addr()) || !r.Hidden && r.Next.Dst.Addr() != r.Far.Dst.Addr()
	}
	if !g.terms.targetKey.Equal(caller) || slices.ContainsFunc(routes, astray) {
		return nil, errDenied
	}
	defer e.turns.unpin(id)
	clear(g.located)
	switched, err := g.node.Switch(routes)
	return &connectionsv1.SwitchResponse{Switched: switched}, err
}

// peerService serves ends to other nodes.
type peerService struct {
	connectionsv1.UnimplementedPeerServer
	ends *ends
}

func (s peerService) Locate(ctx context.Context, request *connectionsv1.LocateRequest) (*connectionsv1.LocateResponse, error) {
	return s.ends.locate(ctx, transfer.CallerKey(ctx), request)
}

func (s peerService) Admit(ctx context.Context, request *connectionsv1.AdmitRequest) (*connectionsv1.AdmitResponse, error) {
	return s.ends.admit(transfer.CallerKey(ctx), request)
}

func (s peerService) Switch(ctx context.Context, request *connectionsv1.SwitchRequest) (*connectionsv1.SwitchResponse, error) {
	return s.ends.switchOver(ctx, transfer.CallerKey(ctx), request)
}

// ownEnds serves them to this node, on the same terms.
type ownEnds struct{ *ends }

func (o ownEnds) Locate(ctx context.Context, request *connectionsv1.LocateRequest, _ ...grpc.CallOption) (*connectionsv1.LocateResponse, error) {
	return o.locate(ctx, o.identity.Public, request)
}

func (o ownEnds) Admit(_ context.Context, request *connectionsv1.AdmitRequest, _ ...grpc.CallOption) (*connectionsv1.AdmitResponse, error) {
	return o.admit(o.identity.Public, request)
}

func (o ownEnds) Switch(ctx context.Context, request *connectionsv1.SwitchRequest, _ ...grpc.CallOption) (*connectionsv1.SwitchResponse, error) {
	return o.switchOver(ctx, o.identity.Public, request)
}
