package sockets

import (
	"bytes"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// socketState is how a socket differs from a fresh one.
type socketState struct {
	At       proc.Descriptor
	Settings []setting
	Groups   []membership
}

type setting struct {
	Option option
	Value  []byte
	// Interface is the name of the one that the value stands for, which has another index and address on the target.
	Interface string
}

// freshValue is what an option is until a program sets it.
type freshValue struct {
	option option
	scope  scope
	value  []byte
}

// socketReader must be used inside the sockets' network namespace.
type socketReader struct {
	fresh  map[reach.SocketKind][]freshValue
	groups joinedGroups
	buffer [longestValue]byte
}

func readSockets(c reach.Container, all []proc.Descriptor) (states []socketState, err error) {
	if len(all) == 0 {
		return nil, nil
	}
	err = c.InNamespace("net", func() error {
		r := &socketReader{fresh: map[reach.SocketKind][]freshValue{}}
		return c.BorrowEach(all, func(d proc.Descriptor, fd int) error {
			state := socketState{At: d}
			err := r.read(fd, &state)
			if len(state.Settings)+len(state.Groups) > 0 {
				states = append(states, state)
			}
			return err
		})
	})
	return states, err
}

func (r *socketReader) read(fd int, state *socketState) error {
	kind, err := reach.KindOf(fd)
	if err != nil {
		return err
	}
	if r.fresh[kind] == nil {
		r.fresh[kind] = r.freshValues(kind, fd)
	}
	scopes := scopesOf(fd, kind)
	for _, fresh := range r.fresh[kind] {
		if !slices.Contains(scopes, fresh.scope) {
			continue
		}
		value, err := fresh.option.get(fd, r.buffer[:])
		if err != nil {
			return fmt.Errorf("read option %d of level %d: %w", fresh.option.Number, fresh.option.Level, err)
		}
		if !bytes.Equal(value, fresh.value) {
			s := setting{Option: fresh.option, Value: slices.Clone(value)}
			s.Interface = s.interfaceName()
			state.Settings = append(state.Settings, s)
		}
	}
	if kind.Style != unix.SOCK_STREAM && kind.IsInternet() {
		state.Groups, err = r.groups.of(fd)
	}
	return err
}

// freshValues lists the options that a kind of socket has. If no fresh socket is to be had, it asks the
// sample, and no value counts as fresh.
func (r *socketReader) freshValues(kind reach.SocketKind, sample int) (values []freshValue) {
	asked := sample
	// Closing a packet socket takes the kernel tens of milliseconds.
	if kind.Family != unix.AF_PACKET {
		if fd, err := unix.Socket(kind.Family, kind.Style|unix.SOCK_CLOEXEC, kind.Protocol); err == nil {
			defer reach.Close(fd)
			asked = fd
		}
	}
	for _, group := range carriedOptions {
		for _, number := range group.numbers {
			o := option{group.level, number}
			if value, err := o.get(asked, r.buffer[:]); err == nil && asked == sample {
				values = append(values, freshValue{o, group.scope, nil})
			} else if err == nil {
				values = append(values, freshValue{o, group.scope, slices.Clone(value)})
			}
		}
	}
	return values
}

func scopesOf(fd int, kind reach.SocketKind) []scope {
	if kind.Style != unix.SOCK_STREAM {
		if _, err := unix.Getpeername(fd); err == nil {
			return []scope{anySocket, notStream}
		}
		return []scope{anySocket, notStream, unconnected}
	}
	// The state is the first byte of TCP_INFO.
	state, err := option{unix.SOL_TCP, unix.TCP_INFO}.get(fd, make([]byte, 1))
	switch {
	case err != nil:
	case state[0] == unix.BPF_TCP_LISTEN:
		return []scope{anySocket, unconnected}
	case state[0] == unix.BPF_TCP_CLOSE && !hasSent(fd):
		return []scope{anySocket, unconnected, unused}
	}
	return []scope{anySocket}
}

// hasSent tells a TCP connection that has ended from a socket that was never used.
func hasSent(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	return err != nil || info.Segs_out > 0
}

func setSockets(c reach.Container, states []socketState) error {
	buffer := make([]byte, longestValue)
	var all []proc.Descriptor
	for _, state := range states {
		all = append(all, state.At)
	}
	next := -1
	return c.BorrowEach(all, func(_ proc.Descriptor, fd int) error { next++; return states[next].set(fd, buffer) })
}

func (state socketState) set(fd int, buffer []byte) error {
	for _, s := range state.Settings {
		value, err := s.localValue()
		// What CRIU has kept is left alone, since some options cannot be set any more.
		if now, _ := s.Option.get(fd, buffer); err == nil && !bytes.Equal(now, value) {
			err = s.Option.set(fd, value)
		}
		if err != nil {
			return fmt.Errorf("set option %d of level %d: %w", s.Option.Number, s.Option.Level, err)
		}
	}
	for _, m := range state.Groups {
		if err := m.join(fd); err != nil {
			return fmt.Errorf("join the multicast group %s on %s: %w", m.Group, m.Interface, err)
		}
	}
	return nil
}

var udpCork = option{unix.SOL_UDP, unix.UDP_CORK}

// isCorked refuses a datagram that is half written, which the kernel shows to nobody.
func isCorked(fd int) (bool, error) {
	if corked, err := unix.GetsockoptInt(fd, udpCork.Level, udpCork.Number); corked == 0 {
		return false, err
	}
	unsent, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if unsent > 0 {
		return true, reach.Refusal("has a corked UDP socket with a datagram that is not complete")
	}
	return true, err
}
