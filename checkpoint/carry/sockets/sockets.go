// Package sockets carries what CRIU drops of a container's sockets: options, multicast groups, unread datagrams,
// the names of Unix sockets and who listens on them.
package sockets

import (
	"encoding/binary"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// Notes hold only what differs from a fresh socket.
type Notes struct {
	Sockets      []socketState
	SocketFiles  []socketFile
	Listeners    []listener
	Queues       []datagramQueue
	GappedQueues []fixups.GappedQueue
	UDPQueues    []udpQueue
}

// Read reads all but TCP sockets. The dump changes their options for a moment.
func (n *Notes) Read(c reach.Container, held *reach.Holdings) (err error) {
	if n.Sockets, err = readSockets(c, slices.Concat(held.UDP, held.UnixSockets, held.OtherSockets)); err != nil {
		return err
	}
	names := &socketNames{of: c}
	err = c.BorrowEach(held.UnixSockets, func(d proc.Descriptor, fd int) error {
		err := n.readQueue(d, fd)
		listeners, listenErr := readListener(c, d, fd)
		n.Listeners = append(n.Listeners, listeners...)
		return errors.Join(err, listenErr, names.add(fd))
	})
	if err != nil {
		return err
	}
	n.SocketFiles = names.moved
	return n.readUDPQueues(c, held)
}

// ReadTCP reads the rest. It may run beside the dump.
func (n *Notes) ReadTCP(c reach.Container, held *reach.Holdings) error {
	states, err := readSockets(c, held.TCP)
	n.Sockets = append(n.Sockets, states...)
	return err
}

// TakeCorks uncorks UDP sockets, since CRIU refuses them otherwise. It notes each, and calls record, before that.
func (n *Notes) TakeCorks(c reach.Container, held *reach.Holdings, record func() error) error {
	return c.BorrowEach(held.UDP, func(d proc.Descriptor, fd int) error {
		if corked, err := isCorked(fd); !corked || err != nil {
			return err
		}
		on := setting{Option: udpCork, Value: binary.NativeEndian.AppendUint32(nil, 1)}
		n.Sockets = append(n.Sockets, socketState{At: d, Settings: []setting{on}})
		if err := record(); err != nil {
			return err
		}
		return unix.SetsockoptInt(fd, udpCork.Level, udpCork.Number, 0)
	})
}

// Check returns a function that fails with a reach.Refusal for a Unix socket of the container that Read would fail on.
func Check(c reach.Container) func(fd int) error { return (&socketNames{of: c}).add }

// CheckUDP is like Check's result, for TakeCorks.
func CheckUDP(fd int) error {
	_, err := isCorked(fd)
	return err
}

// Prepare adjusts the images before the restore.
func (n *Notes) Prepare(images image.Dir) error {
	var moved []uint64
	for _, f := range n.SocketFiles {
		moved = append(moved, f.Socket)
	}
	return errors.Join(fixups.KeepSocketFiles(images, moved), readBacklogs(images, n.Listeners), fixups.FillGaps(images, n.GappedQueues))
}

// Set does all but ListenAgain's part, on a frozen container.
func (n *Notes) Set(c reach.Container) error {
	err := placeSocketFiles(c, n.SocketFiles)
	if len(n.Queues)+len(n.Sockets)+len(n.UDPQueues) == 0 {
		return err
	}
	return errors.Join(err, c.InNamespace("net", func() error {
		// Unix datagrams are read once more, and so are queued before the options that would shift that.
		return errors.Join(requeue(c, n.Queues), setSockets(c, n.Sockets), requeueUDP(c, n.UDPQueues))
	}))
}
