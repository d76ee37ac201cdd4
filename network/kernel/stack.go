package kernel

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// Stack reaches the conntrack entries and the sockets of one namespace, from any thread.
type Stack struct {
	conntrack
	Diag *Batcher
}

// OpenStack connects to the calling thread's namespace.
func OpenStack() (*Stack, error) {
	tracker, err := OpenBatcher(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	diag, err := OpenBatcher(unix.NETLINK_SOCK_DIAG)
	if err != nil {
		tracker.Close()
		return nil, err
	}
	return &Stack{conntrack{tracker}, diag}, nil
}

// PodStack opens that of a pod's namespace. Close it.
func PodStack(p network.Pod) (s *Stack, err error) {
	err = p.Enter(func() error { s, err = OpenStack(); return err })
	return s, err
}

// Close lets go of the namespace.
func (s *Stack) Close() {
	s.conntrack.Close()
	s.Diag.Close()
}

// WithStacks runs f with the pod's stack and the node's.
func WithStacks(p network.Pod, f func(pod, node *Stack) error) error {
	pod, err := PodStack(p)
	if err != nil {
		return err
	}
	defer pod.Close()
	node, err := OpenStack()
	if err != nil {
		return err
	}
	defer node.Close()
	return f(pod, node)
}

// DiagRequest names the socket that sends t. For UDP the kernel wants the two ends swapped, except
// to destroy it.
func DiagRequest(kind uint16, t network.Tuple) Request {
	if t.Protocol == network.UDP && kind != unix.SOCK_DESTROY {
		t = t.Reverse()
	}
	var src, dst [16]byte
	copy(src[:], t.Src.Addr().AsSlice())
	copy(dst[:], t.Dst.Addr().AsSlice())
	const noCookie = ^uint32(0)
	return Request{kind, 0, slices.Concat([]byte{TupleFamily(t).Proto, protocolNumber(t.Protocol), 0, 0}, Native32(AllStates),
		Big16(t.Src.Port()), Big16(t.Dst.Port()), src[:], dst[:], Native32(0), Native32(noCookie), Native32(noCookie))}
}

// Presence is what a namespace has for a flow.
type Presence int

// What a tuple can belong to.
const (
	NoSocket Presence = iota
	// UnconnectedSocket is a UDP socket that takes the flow's datagrams among others.
	UnconnectedSocket
	ConnectedSocket
)

// Sockets looks up the socket that sends each tuple.
func (s *Stack) Sockets(tuples []network.Tuple) ([]Presence, error) {
	answers, err := s.Diag.Do(Collect(tuples, func(t network.Tuple) Request { return DiagRequest(unix.SOCK_DIAG_BY_FAMILY, t) }))
	found := make([]Presence, len(tuples))
	for i, a := range answers {
		switch {
		case errors.Is(a.Err, unix.ENOENT):
		case len(a.Messages) == 0:
			return nil, fmt.Errorf("look up the socket of %s: %w", tuples[i], a.Err)
		case DecodeSocket(a.Messages[0]).Remote() == tuples[i].Dst:
			found[i] = ConnectedSocket
		case tuples[i].Protocol == network.UDP:
			found[i] = UnconnectedSocket
		}
	}
	return found, err
}

// Abort ends the TCP connections that send the tuples.
func (s *Stack) Abort(tuples []network.Tuple) error {
	found, err := s.Sockets(tuples)
	if err != nil {
		return err
	}
	var requests []Request
	for i, t := range tuples {
		// Where there is no such connection, the kernel would take the listener.
		if t.Protocol == network.TCP && found[i] == ConnectedSocket {
			requests = append(requests, DiagRequest(unix.SOCK_DESTROY, t))
		}
	}
	_, err = s.Diag.Do(requests)
	return err
}
