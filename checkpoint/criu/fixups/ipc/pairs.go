package ipc

import (
	"errors"
	"fmt"

	skopts "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-opts"
	skpacket "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-packet"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

type packet = image.Record[*skpacket.SkPacketEntry]

// makePairs makes each connection anew, with what is unread at either end, for
// CRIU to inherit in place of the dumped sockets.
func (p *plan) makePairs(pairs [][2]end) error {
	if len(pairs) == 0 {
		return nil
	}
	unread := map[Container]map[uint32][]packet{}
	for _, pair := range pairs {
		for _, e := range pair {
			if unread[e.container] != nil {
				continue
			}
			_, packets, err := image.ReadRecords(e.container.Images.File("sk-queues"), (*skpacket.SkPacketEntry).GetLength)
			if err != nil {
				return err
			}
			queues := map[uint32][]packet{}
			for _, queued := range packets {
				queues[queued.Entry.GetIdFor()] = append(queues[queued.Entry.GetIdFor()], queued)
			}
			unread[e.container] = queues
		}
	}
	// The next dump looks for sockets in the pod's network namespace.
	return pairs[0][0].container.Bundle.InNamespace(specs.NetworkNamespace, func() error {
		for _, pair := range pairs {
			if err := p.makePair(pair, unread); err != nil {
				return fmt.Errorf("socket %d: %w", pair[0].entry.GetIno(), err)
			}
		}
		return nil
	})
}

func (p *plan) makePair(pair [2]end, unread map[Container]map[uint32][]packet) error {
	fds, err := unix.Socketpair(unix.AF_UNIX, int(pair[0].entry.GetType())|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _, _ = unix.Close(fds[0]), unix.Close(fds[1]) }()
	for i, e := range pair {
		if err := send(fds[1-i], unread[e.container][e.entry.GetId()]); err != nil {
			return err
		}
	}
	for i, e := range pair {
		if err := e.configure(fds[i]); err != nil {
			return err
		}
		if err := p.inheritance.add(e.container, fmt.Sprintf("socket:[%d]", e.entry.GetIno()), fds[i]); err != nil {
			return err
		}
		// CRIU would remove the name's file, and make a peer for a datagram socket.
		e.disconnect()
		e.entry.Name, e.entry.Deleted, e.entry.Type = []byte{}, nil, new(uint32(unix.SOCK_STREAM))
	}
	return nil
}

func send(fd int, packets []packet) error {
	const unlimited = 1 << 29
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, unlimited); err != nil {
		return err
	}
	for _, p := range packets {
		if len(p.Entry.GetScm()) > 0 {
			return errors.New("a descriptor is on its way to another container")
		}
		if n, err := unix.SendmsgN(fd, p.Data, nil, nil, unix.MSG_DONTWAIT); err != nil {
			return fmt.Errorf("queue unread data: %w", err)
		} else if n < len(p.Data) {
			return fmt.Errorf("only %d of %d unread bytes could be queued", n, len(p.Data))
		}
	}
	return nil
}

// configure does what CRIU leaves undone for an inherited socket.
func (e end) configure(fd int) error {
	options := e.entry.GetOpts()
	set := func(option int, value uint32) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, int(value))
	}
	setTimeout := func(option int, seconds, microseconds uint64) error {
		return unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, option, &unix.Timeval{Sec: int64(seconds), Usec: int64(microseconds)})
	}
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, int(e.entry.GetFlags()))
	err = errors.Join(err,
		// The kernel doubles what it is given.
		set(unix.SO_SNDBUFFORCE, options.GetSoSndbuf()/2),
		set(unix.SO_RCVBUFFORCE, options.GetSoRcvbuf()/2),
		set(unix.SO_RCVLOWAT, options.GetSoRcvlowat()),
		setTimeout(unix.SO_SNDTIMEO, options.GetSoSndTmoSec(), options.GetSoSndTmoUsec()),
		setTimeout(unix.SO_RCVTIMEO, options.GetSoRcvTmoSec(), options.GetSoRcvTmoUsec()))
	if options.GetSoPasscred() {
		err = errors.Join(err, set(unix.SO_PASSCRED, 1))
	}
	directions := map[skopts.SkShutdown]int{skopts.SkShutdown_READ: unix.SHUT_RD, skopts.SkShutdown_WRITE: unix.SHUT_WR, skopts.SkShutdown_BOTH: unix.SHUT_RDWR}
	if direction, shut := directions[e.entry.GetShutdown()]; shut {
		err = errors.Join(err, unix.Shutdown(fd, direction))
	}
	return err
}
