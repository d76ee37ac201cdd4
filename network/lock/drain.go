package lock

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// acceptPatience is how long Drain waits for a program that accepts nothing.
const acceptPatience = 200 * time.Millisecond

// Drain holds back new connections, and waits until the program has accepted those that the kernel has
// answered: a checkpoint has only accepted ones. It gives up when the program stops accepting, or ctx ends.
// Release undoes it.
func (l *Lock) Drain(ctx context.Context) error {
	return l.change("drain", func() error {
		// To serve a client, a program may need a connection inside the pod, so those are stopped last.
		for _, s := range []stage{stageDraining, stageDrainingLoopback} {
			if err := errors.Join(s.begin(l.conn), l.conn.Flush()); err != nil {
				return err
			}
			left := 0
			err := network.EnterNamespace(l.ns, func() (err error) { left, err = awaitAccepted(ctx); return err })
			if left > 0 || err != nil {
				return err
			}
		}
		return nil
	})
}

func awaitAccepted(ctx context.Context) (left int, err error) {
	for fewest, since := -1, time.Now(); ; time.Sleep(time.Millisecond) {
		// Half-open ones first, since they become the others.
		halfOpen, halfErr := kernel.ListSockets(unix.IPPROTO_TCP, 1<<unix.BPF_TCP_SYN_RECV, 0)
		listeners, err := kernel.ListSockets(unix.IPPROTO_TCP, 1<<unix.BPF_TCP_LISTEN, 0)
		left = len(halfOpen)
		for _, s := range listeners {
			left += int(s.Queued)
		}
		if fewest < 0 || left < fewest {
			fewest, since = left, time.Now()
		}
		if left == 0 || ctx.Err() != nil || time.Since(since) > acceptPatience {
			return left, errors.Join(halfErr, err)
		}
	}
}
