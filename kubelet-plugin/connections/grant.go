package connections

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
)

var errDenied = status.Error(codes.PermissionDenied, "you take no part in a running migration of the pod that has this address")

// terms is what the API server says about an attempt.
type terms struct {
	read                 time.Time
	sourceNode           string
	sourceKey, targetKey ed25519.PublicKey
	sourceIPs, targetIPs []netip.Addr
}

// grant is what the nodes of one attempt may ask of this one.
type grant struct {
	mu    sync.Mutex
	terms terms
	// node and located spare a switch, which is inside the pause, the API server and containerd.
	node    flows.Node
	located map[flows.Route]bool
}

func (e *ends) readTerms(ctx context.Context, id attempt.ID) (terms, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	var m v1alpha1.PodMigration
	if err := e.api.Get(ctx, id.Name, &m); apierrors.IsNotFound(err) {
		return terms{}, errDenied
	} else if err != nil {
		return terms{}, fmt.Errorf("read the PodMigration: %w", err)
	}
	if m.UID != id.UID || m.Status.Attempt != id.Number || m.Status.Phase.Final() || m.Status.CurrentSource().CleanedUp {
		return terms{}, errDenied
	}
	t := terms{read: time.Now(), sourceNode: m.Status.SourceNode, sourceIPs: parseAddrs(m.Status.SourceIPs), targetIPs: parseAddrs(m.Status.TargetIPs)}
	key := func(name string) (ed25519.PublicKey, error) {
		var node v1alpha1.MigrationNode
		if name == "" {
			return nil, nil
		}
		err := e.api.Get(ctx, client.ObjectKey{Name: name}, &node)
		return node.Status.PublicKey, client.IgnoreNotFound(err)
	}
	var sourceErr, targetErr error
	t.sourceKey, sourceErr = key(m.Status.SourceNode)
	t.targetKey, targetErr = key(m.Status.TargetNode)
	return t, errors.Join(sourceErr, targetErr)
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
func (t terms) covers(node string, f flows.Flow) bool {
	return slices.Contains(t.sourceIPs, f.Far.Src.Addr()) && (!f.Hidden || node == t.sourceNode)
}

// grant returns an attempt's grant, locked.
func (e *ends) grant(id attempt.ID) *grant {
	e.mu.Lock()
	g, ok := e.grants[id]
	if !ok {
		g = &grant{located: map[flows.Route]bool{}}
		e.grants[id] = g
	}
	e.mu.Unlock()
	g.mu.Lock()
	return g
}

// authorize checks a call against terms that are fresh, and lists the node's pods anew.
func (e *ends) authorize(ctx context.Context, g *grant, id attempt.ID, caller ed25519.PublicKey, listed []flows.Flow) error {
	if time.Since(g.terms.read) > grantFreshness || len(g.terms.addrsOf(caller)) == 0 {
		fresh, err := e.readTerms(ctx, id)
		if err != nil {
			return err
		}
		g.terms = fresh
	}
	if len(g.terms.addrsOf(caller)) == 0 || slices.ContainsFunc(listed, func(f flows.Flow) bool { return !g.terms.covers(e.node, f) }) {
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
		return time.Since(g.terms.read) > grantLifetime
	})
}
