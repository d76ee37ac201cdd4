package node

import (
	"context"
	"fmt"
	"net/url"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/network/kernel"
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
	sockets, err := kernel.ListSockets(unix.IPPROTO_TCP, 1<<unix.BPF_TCP_ESTABLISHED, 0)
	for _, socket := range sockets {
		if socket.Local().Port() == port {
			open.sockets.Insert(socket.Inode)
		}
	}
	return open, err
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
