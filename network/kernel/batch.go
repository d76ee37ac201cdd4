// Package kernel talks to the kernel's network stack for its sibling packages: netlink, conntrack, socket diagnosis and
// nftables. Most of it acts on the calling thread's namespace.
package kernel

import (
	"encoding/binary"
	"errors"
	"slices"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// batchSize is how many requests go in one system call. Their answers must fit the receive buffer,
	// and the three requests that replace a conntrack entry must stay together.
	batchSize = 3 * 96
	// largestTransaction is twice the largest set-up of a pod.
	largestTransaction = 6 << 20
)

// Request is a netlink message without its length and its number.
type Request struct {
	Kind, Flags uint16
	Data        []byte
}

// Answer is the outcome of one request.
type Answer struct {
	Messages [][]byte
	Err      error
}

// Conn is a netlink socket for thousands of small requests, each with an outcome of its own.
type Conn struct {
	socket *netlink.Conn
	buffer []byte
}

// WithConn connects to the calling thread's namespace. It does not wait for the socket to close, which for
// netfilter can take an RCU grace period.
func WithConn[T any](protocol int, f func(Conn) (T, error)) (result T, err error) {
	socket, err := netlink.Dial(protocol, nil)
	if err != nil {
		return result, err
	}
	defer func() { go func() { _ = socket.Close() }() }()
	if err := errors.Join(socket.SetReadBuffer(4<<20), socket.SetWriteBuffer(largestTransaction), socket.SetOption(netlink.CapAcknowledge, true)); err != nil {
		return result, err
	}
	return f(Conn{socket, make([]byte, 32<<10)})
}

// Do performs the requests in order.
func Do(protocol int, requests []Request) ([]Answer, error) {
	if len(requests) == 0 {
		return nil, nil
	}
	return WithConn(protocol, func(c Conn) ([]Answer, error) { return c.do(requests, batchSize) })
}

// Transact is Do for a transaction of netfilter, which must be one system call.
func Transact(requests []Request) ([]Answer, error) {
	return WithConn(unix.NETLINK_NETFILTER, func(c Conn) ([]Answer, error) { return c.do(requests, len(requests)) })
}

// Dump is [Conn.Dump] on a socket of its own.
func Dump(protocol int, r Request) ([][]byte, error) {
	return WithConn(protocol, func(c Conn) ([][]byte, error) { return c.Dump(r) })
}

// Dump returns the body of each answer.
func (c Conn) Dump(r Request) ([][]byte, error) {
	r.Flags |= unix.NLM_F_DUMP
	answers, err := c.do([]Request{r}, 1)
	if err != nil {
		return nil, err
	}
	return answers[0].Messages, answers[0].Err
}

func (c Conn) do(requests []Request, atOnce int) ([]Answer, error) {
	messages, answers := make([]netlink.Message, len(requests)), make([]Answer, len(requests))
	for i, r := range requests {
		// The library would replace the number 0.
		header := netlink.Header{Type: netlink.HeaderType(r.Kind), Flags: netlink.HeaderFlags(r.Flags) | netlink.Request, Sequence: uint32(i + 1)}
		messages[i] = netlink.Message{Header: header, Data: r.Data}
	}
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	for batch := range slices.Chunk(messages, atOnce) {
		if _, err := c.socket.SendMessages(batch); err != nil {
			return nil, err
		}
		if failed := raw.Control(func(fd uintptr) { err = c.receive(int(fd), answers) }); failed != nil || err != nil {
			return nil, errors.Join(failed, err)
		}
	}
	return answers, nil
}

// receive takes what is there: the kernel has answered by the time that a send returns. The library's Receive
// does not say which request an error is for, and would wait for those that succeed without an answer.
func (c Conn) receive(fd int, answers []Answer) error {
	for {
		n, _, err := unix.Recvfrom(fd, c.buffer, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(slices.Clone(c.buffer[:n]))
		if err != nil {
			return err
		}
		for _, m := range messages {
			to := &answers[m.Header.Seq-1]
			if m.Header.Type != unix.NLMSG_ERROR && m.Header.Type != unix.NLMSG_DONE {
				to.Messages = append(to.Messages, m.Data)
			} else if code := -int32(binary.NativeEndian.Uint32(m.Data)); code > 0 {
				to.Err = unix.Errno(code)
			}
		}
	}
}
