package connections

import (
	"context"
	"crypto/ed25519"
	"net/netip"
	"slices"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/transfer"
)

// apiPatience is how long a move waits for an API server that is slow or away, before it gives connections up.
const apiPatience = 30 * time.Second

// Directory lists the MigrationNodes from a cache, and waits until that is filled.
type Directory func(context.Context) ([]v1alpha1.MigrationNode, error)

// roster is the nodes at one moment.
type roster struct {
	agents map[string]transfer.Peer
	owners map[netip.Prefix]string
}

func (d Directory) read(ctx context.Context) (roster, error) {
	ctx, cancel := context.WithTimeout(ctx, apiPatience)
	defer cancel()
	nodes, err := d(ctx)
	r := roster{map[string]transfer.Peer{}, map[netip.Prefix]string{}}
	for _, node := range nodes {
		r.agents[node.Name] = transfer.Peer{Address: node.Status.Address, Key: node.Status.PublicKey}
		for _, prefix := range parsePrefixes(node.Status.Networks) {
			r.owners[prefix] = node.Name
		}
	}
	return r, err
}

func (d Directory) knows(key ed25519.PublicKey) bool {
	ctx, cancel := context.WithTimeout(context.Background(), peerTimeout)
	defer cancel()
	nodes, _ := d(ctx) // Without them, nobody is known.
	return slices.ContainsFunc(nodes, func(node v1alpha1.MigrationNode) bool { return key.Equal(ed25519.PublicKey(node.Status.PublicKey)) })
}

// owner returns the node with the longest prefix that holds addr, or "".
func (r roster) owner(addr netip.Addr) string {
	for bits := addr.BitLen(); bits > 0; bits-- {
		if node, ok := r.owners[netip.PrefixFrom(addr, bits).Masked()]; ok {
			return node
		}
	}
	return ""
}

// parsePrefixes skips what is no prefix: one node's mistake must not stop the others.
func parsePrefixes(texts []string) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}
