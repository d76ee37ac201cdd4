package connections

import (
	"context"
	"crypto/ed25519"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
)

const (
	// grantFreshness is how long a reading of the API server is taken as true.
	grantFreshness = 2 * time.Second
	// grantLifetime is how long flows that were located may be switched without a new reading.
	grantLifetime = 5 * time.Minute
	// firstReadingWait is how long a call waits for the API server, and freshReadingWait if an earlier reading covers the caller.
	firstReadingWait, freshReadingWait = 2 * time.Second, 100 * time.Millisecond
)

var errDenied = status.Error(codes.PermissionDenied, "you take no part in a running migration of the pod that has this address")

var errAwaitsAPI = status.Error(codes.Aborted, "the API server has not answered yet")

// terms is what the API server says about an attempt.
type terms struct {
	read                 time.Time
	sourceNode           string
	sourceKey, targetKey ed25519.PublicKey
	sourceIPs, targetIPs []netip.Addr
	// sourceNetworks hold the addresses under which the source node may show the pod.
	sourceNetworks []netip.Prefix
}

// grant is what the nodes of one attempt may ask of this one.
type grant struct {
	mu    sync.Mutex
	terms terms
	// used is when the grant was made, or last got terms.
	used time.Time
	// reading is under way, or nil. It outlasts a call, so that the next can have its outcome.
	reading chan terms
	// node and located spare a switch, which is inside the pause, the API server and containerd.
	node    flows.Node
	located map[flows.Route]bool
}

// readTerms returns terms that allow nothing if the attempt is not running.
func (e *ends) readTerms(ctx context.Context, id attempt.ID) (terms, error) {
	var m v1alpha1.PodMigration
	if err := e.api.Get(ctx, id.Name, &m); client.IgnoreNotFound(err) != nil {
		return terms{}, err
	}
	if m.UID != id.UID || m.Status.Attempt != id.Number || m.Status.Over() || m.Status.CurrentSource().CleanedUp {
		return terms{read: time.Now()}, nil
	}
	nodes, err := e.directory(ctx)
	t := terms{read: time.Now(), sourceNode: m.Status.SourceNode, sourceIPs: parseAddrs(m.Status.SourceIPs), targetIPs: parseAddrs(m.Status.TargetIPs)}
	for _, node := range nodes {
		if node.Name == m.Status.SourceNode {
			t.sourceKey, t.sourceNetworks = node.Status.PublicKey, parsePrefixes(node.Status.Networks)
		}
		if node.Name == m.Status.TargetNode {
			t.targetKey = node.Status.PublicKey
		}
	}
	return t, err
}

// refresh reports whether the grant got new terms in time.
func (e *ends) refresh(g *grant, id attempt.ID, wait time.Duration) bool {
	if g.reading == nil {
		reading := make(chan terms, 1)
		g.reading = reading
		go func() {
			ctx, cancel := context.WithTimeout(context.Background(), apiPatience)
			defer cancel()
			defer close(reading)
			_ = attempt.Retry(ctx, "read a peer's PodMigration", func() error {
				t, err := e.readTerms(ctx, id)
				if err == nil {
					reading <- t
				}
				return err
			})
		}()
	}
	select {
	case t, read := <-g.reading:
		if g.reading = nil; read {
			g.terms, g.used = t, t.read
		}
		return read
	case <-time.After(wait):
		return false
	}
}

func parseAddrs(texts []string) []netip.Addr {
	return kernel.Collect(texts, func(text string) netip.Addr { addr, _ := netip.ParseAddr(text); return addr })
}

// addrsOf returns the addresses at which the caller may have flows located: the replacement's for
// the target node, and for the source node, which only predicts, the pod's own.
func (t terms) addrsOf(caller ed25519.PublicKey) []netip.Addr {
	switch {
	case len(caller) == 0:
		return nil
	case t.targetKey.Equal(caller):
		return t.targetIPs
	case t.sourceKey.Equal(caller):
		return t.sourceIPs
	}
	return nil
}

// covers reports whether a flow is the moving pod's, as seen from the given node.
func (t terms) covers(id attempt.ID, node string, f flows.Flow) bool {
	from := f.Far.Src.Addr()
	if f.Hidden && node != t.sourceNode {
		return slices.ContainsFunc(t.sourceNetworks, func(p netip.Prefix) bool { return p.Contains(from) }) && vouchedFor(t.sourceKey, id, f)
	}
	return slices.Contains(t.sourceIPs, from)
}

// grant returns an attempt's grant, locked.
func (e *ends) grant(id attempt.ID) *grant {
	e.mu.Lock()
	g, ok := e.grants[id]
	if !ok {
		g = &grant{used: time.Now(), located: map[flows.Route]bool{}}
		e.grants[id] = g
	}
	e.mu.Unlock()
	g.mu.Lock()
	return g
}

// authorize checks a call against terms that are as fresh as the API server makes possible, and lists the node's pods anew.
func (e *ends) authorize(ctx context.Context, g *grant, id attempt.ID, caller ed25519.PublicKey, listed []flows.Flow) error {
	if len(g.terms.addrsOf(caller)) == 0 {
		if !e.refresh(g, id, firstReadingWait) {
			return errAwaitsAPI
		}
	} else if time.Since(g.terms.read) > grantFreshness {
		e.refresh(g, id, freshReadingWait)
	}
	if len(g.terms.addrsOf(caller)) == 0 || slices.ContainsFunc(listed, func(f flows.Flow) bool { return !g.terms.covers(id, e.node, f) }) {
		return errDenied
	}
	pods, err := e.pods(ctx)
	if err == nil {
		g.node = pods
	}
	return err
}

func (e *ends) forgetOldGrants() {
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.grants, func(_ attempt.ID, g *grant) bool {
		if !g.mu.TryLock() {
			return false
		}
		defer g.mu.Unlock()
		return time.Since(g.used) > grantLifetime
	})
}
