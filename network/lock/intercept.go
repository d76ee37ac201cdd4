package lock

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// InterceptLease is how long an interception outlasts the process that asked for it.
const InterceptLease = 2 * time.Second

// Intercept is Forward for a caller that goes on to take the held frames. It resets and replays nothing, and
// the SYN of each new connection is held too, so that the connection can be pointed at the
// replacement before it exists. Replay hands a frame to the forward instead. The interception ends
// with a later Forward, or unless KeepIntercepting is called.
func (l *Lock) Intercept(to []netip.Addr) error {
	return l.change("forward", func() error { return l.beginForwarding(to, len(l.holds) > 0) })
}

// KeepIntercepting renews the lease.
func (l *Lock) KeepIntercepting() error {
	return l.change("renew", func() error {
		if len(l.holds) == 0 {
			return nil
		}
		l.conn.FlushSet(stageIntercepting.set())
		return errors.Join(stageIntercepting.begin(l.conn), l.conn.Flush())
	})
}

// Held takes the frames that the lock holds. If there are none, it waits that long for one.
// The lock must not be released or closed meanwhile.
func (l *Lock) Held(wait time.Duration) (frames []kernel.Frame, err error) {
	var queues []unix.PollFd
	for _, h := range l.holds {
		for _, fd := range h.queues {
			queues = append(queues, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
		}
	}
	if _, err := unix.Poll(queues, int(wait.Milliseconds())); err != nil && !errors.Is(err, unix.EINTR) {
		return nil, err
	}
	err = l.change("take packets from", func() error {
		for _, h := range l.holds {
			frames = append(frames, h.take()...)
		}
		return nil
	})
	return frames, err
}

// Replay lets frames from Held arrive again, and SYNs among them pass to the forward.
func (l *Lock) Replay(frames []kernel.Frame) error {
	return l.change("replay into", func() error {
		var syns []network.Tuple
		for _, f := range frames {
			if f.Opens() {
				syns = append(syns, f.Tuple())
			}
		}
		err := replayed.Edit(l.conn, l.conn.SetAddElements, syns)
		for _, f := range frames {
			for _, h := range l.holds {
				if slices.Equal(f[kernel.VirtioHeaderSize:][:6], h.ethernet[:6]) {
					h.send(f)
				}
			}
		}
		return err
	})
}
