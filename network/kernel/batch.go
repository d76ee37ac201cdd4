// Package kernel talks to the kernel's network stack for its sibling packages: netlink, conntrack, socket diagnosis and
// nftables. Most of it acts on the calling thread's namespace.
package kernel

import (
	"encoding/binary"
	"errors"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// batchSize is how many requests go in one system call. Their answers must fit the receive buffer,
// and the three requests that replace a conntrack entry must stay together.
const batchSize = 3 * 96

// Batcher is a netlink socket for thousands of small requests, each with an outcome of its own.
// The netlink libraries spend several system calls on each, and stop at the first that fails.
type Batcher struct {
	fd     int
	buffer []byte
}

// Request is a netlink message without its header.
type Request struct {
	Kind, Flags uint16
	Data        []byte
}

type answer struct {
	Messages [][]byte
	Err      error
}

// OpenBatcher connects to the calling thread's namespace.
func OpenBatcher(protocol int) (*Batcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, err
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &Batcher{fd, make([]byte, 32<<10)}, nil
}

// Close does not wait: closing a netfilter socket can take an RCU grace period.
func (b *Batcher) Close() { go func() { _ = unix.Close(b.fd) }() }

// Do performs the requests in order. The kernel has answered by the time that a send returns.
func (b *Batcher) Do(requests []Request) ([]answer, error) { return b.send(requests, batchSize) }

// DoAtOnce is do for a transaction, which must be one system call.
func (b *Batcher) DoAtOnce(requests []Request) ([]answer, error) {
	if err := unix.SetsockoptInt(b.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, largestTransaction); err != nil {
		return nil, err
	}
	return b.send(requests, len(requests))
}

// Dump returns the body of each answer.
func (b *Batcher) Dump(r Request) ([][]byte, error) {
	r.Flags |= unix.NLM_F_DUMP
	answers, err := b.Do([]Request{r})
	if err != nil {
		return nil, err
	}
	return answers[0].Messages, answers[0].Err
}

func (b *Batcher) send(requests []Request, atOnce int) ([]answer, error) {
	answers := make([]answer, len(requests))
	var out []byte
	for i, r := range requests {
		out = binary.NativeEndian.AppendUint32(out, uint32(unix.NLMSG_HDRLEN+len(r.Data)))
		out = binary.NativeEndian.AppendUint16(out, r.Kind)
		out = binary.NativeEndian.AppendUint16(out, r.Flags|unix.NLM_F_REQUEST)
		out = binary.NativeEndian.AppendUint32(out, uint32(i))
		out = append(append(out, 0, 0, 0, 0), r.Data...)
		if (i+1)%atOnce != 0 && i+1 < len(requests) {
			continue
		}
		if _, err := unix.Write(b.fd, out); err != nil {
			return nil, err
		}
		if err := b.receive(answers); err != nil {
			return nil, err
		}
		out = out[:0]
	}
	return answers, nil
}

func (b *Batcher) receive(answers []answer) error {
	for {
		n, _, err := unix.Recvfrom(b.fd, b.buffer, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(slices.Clone(b.buffer[:n]))
		if err != nil {
			return err
		}
		for _, m := range messages {
			to := &answers[m.Header.Seq]
			if m.Header.Type != unix.NLMSG_ERROR && m.Header.Type != unix.NLMSG_DONE {
				to.Messages = append(to.Messages, m.Data)
			} else if code := -int32(binary.NativeEndian.Uint32(m.Data)); code > 0 {
				to.Err = unix.Errno(code)
			}
		}
	}
}

// Attribute encodes a netlink attribute.
func Attribute(kind uint16, parts ...[]byte) []byte {
	out := make([]byte, 4, 64)
	for _, part := range parts {
		out = append(out, part...)
	}
	binary.NativeEndian.PutUint16(out, uint16(len(out)))
	binary.NativeEndian.PutUint16(out[2:], kind)
	return append(out, make([]byte, -len(out)&3)...)
}

// Nested encodes an attribute that holds others.
func Nested(kind uint16, parts ...[]byte) []byte { return Attribute(kind|unix.NLA_F_NESTED, parts...) }

// largestTransaction is twice the largest set-up of a pod.
const largestTransaction = 6 << 20
