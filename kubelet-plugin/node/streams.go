package node

import (
	"context"
	"fmt"
	"net/url"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/checkpoint/bundle"
)

// Streams are sessions of containerd's streaming server: the attaches, execs and port forwardings of all the node's pods.
type Streams struct {
	port    uint16
	sockets sets.Set[uint32]
}

// Streams returns those that are open. containerd tells where its server is only in answer to a request for a running container.
func (r *Runtime) Streams(ctx context.Context, running bundle.Bundle) (Streams, error) {
	offer, err := r.cri.Attach(ctx, &cri.AttachRequest{ContainerId: running.ID(), Stdout: true})
	if err != nil {
		return Streams{}, fmt.Errorf("ask containerd: %w", err)
	}
	server, err := url.Parse(offer.GetUrl())
	if err != nil {
		return Streams{}, err
	}
	port, err := strconv.ParseUint(server.Port(), 10, 16)
	if err != nil {
		return Streams{}, err
	}
	return streamsAt(uint16(port))
}

func streamsAt(port uint16) (Streams, error) {
	open := Streams{port, sets.New[uint32]()}
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, err := netlink.SocketDiagTCP(family)
		if err != nil && family == unix.AF_INET {
			return Streams{}, fmt.Errorf("list the node's sockets: %w", err)
		}
		for _, socket := range sockets {
			if socket.State == unix.BPF_TCP_ESTABLISHED && socket.ID.SourcePort == port {
				open.sockets.Insert(socket.INode)
			}
		}
	}
	return open, nil
}

// Len counts them.
func (s Streams) Len() int { return len(s.sockets) }

// StillOpen leaves out those that have ended. If it cannot tell, it leaves out none.
func (s Streams) StillOpen() Streams {
	if s.Len() == 0 {
		return s
	}
	if now, err := streamsAt(s.port); err == nil {
		s.sockets = s.sockets.Intersection(now.sockets)
	}
	return s
}
