// Package lock stops a pod's traffic for the pause, holds what arrives meanwhile, and then delivers or forwards it.
package lock

import (
	"errors"
	"fmt"
	"sync"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"k8s.io/apimachinery/pkg/util/sets"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// Lock stops all traffic to and from a pod's sockets, loopback included, except CRIU's repair
// packets. It stays as it is when the process dies; only the held packets are lost then.
// Its methods are safe for concurrent use.
type Lock struct {
	pod    network.Pod
	outfit address.Outfit

	mu        sync.Mutex
	ns        netns.NsHandle
	conn      *nftables.Conn // nil once closed
	holds     []*hold
	replaying sync.WaitGroup
}

// Prepare does the slow part of locking, ahead of the pause. It does not affect traffic, and
// a lock that an earlier process engaged or forwarded stays so.
func Prepare(pod network.Pod) (*Lock, error) {
	l := &Lock{pod: pod, ns: netns.None()}
	if err := l.prepare(); err != nil {
		return nil, errors.Join(fmt.Errorf("prepare the network lock: %w", err), l.Close())
	}
	return l, nil
}

func (l *Lock) prepare() (err error) {
	if err := l.pod.CheckAddrs(); err != nil {
		return err
	}
	if l.ns, err = l.pod.OpenNamespace(); err != nil {
		return err
	}
	var links []netlink.Link
	err = network.EnterNamespace(l.ns, func() (err error) {
		if links, err = kernel.LinksWith(l.pod.Addrs); err != nil {
			return err
		}
		if l.outfit, err = address.Worn(l.pod.Addrs); err != nil {
			return err
		}
		l.conn, err = kernel.OpenNftables()
		return err
	})
	if err != nil {
		return err
	}
	var names []string
	for _, link := range links {
		names = append(names, link.Attrs().Name)
		h, err := openHold(l.ns, link)
		if err != nil {
			return fmt.Errorf("hold packets on %s: %w", link.Attrs().Name, err)
		}
		if h != nil {
			l.holds = append(l.holds, h)
		}
	}
	return installLock(l.conn, names, l.outfit)
}

// Engage stops the traffic and starts to hold the TCP and UDP packets that arrive. A process
// that still runs gets EPERM when it sends a datagram; TCP just waits.
func (l *Lock) Engage() error {
	return l.change("engage", func() error {
		// A packet replayed into an engaged lock would be held and replayed without end.
		l.replaying.Wait()
		return errors.Join(stageEngaged.begin(l.conn), l.conn.Flush())
	})
}

// Release lets traffic flow again. In the background it delivers the held packets, and prompts
// the connections that had something to send. unheard are the tuples of the sockets whose peers' packets nobody has held.
func (l *Lock) Release(unheard ...network.Tuple) error {
	return l.change("release", func() error {
		stifled, err := stifledSegments(l.conn)
		if err != nil {
			return err
		}
		for _, set := range lockSets() {
			l.conn.FlushSet(set)
		}
		if err := l.conn.Flush(); err != nil {
			return err
		}
		l.replay()
		l.replaying.Go(func() {
			_ = network.EnterNamespace(l.ns, func() error { return prompt(stifled, sets.New(unheard...)) })
		})
		return nil
	})
}

func (l *Lock) change(verb string, f func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn == nil {
		return fmt.Errorf("%s the network lock: it is closed", verb)
	}
	if err := f(); err != nil {
		return fmt.Errorf("%s the network lock: %w", verb, err)
	}
	return nil
}

func (l *Lock) replay() {
	l.replaying.Wait()
	for _, h := range l.holds {
		l.replaying.Go(h.replay)
	}
}

// Close frees the handles, which keep the pod's namespace alive, and leaves the rules as they
// are. It takes tens of milliseconds, so it belongs after the pause.
func (l *Lock) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.replaying.Wait()
	var errs []error
	for _, h := range l.holds {
		errs = append(errs, h.close())
	}
	if l.conn != nil {
		errs = append(errs, l.conn.CloseLasting())
	}
	if l.ns.IsOpen() {
		errs = append(errs, l.ns.Close())
	}
	l.holds, l.conn = nil, nil
	return errors.Join(errs...)
}

// Remove removes the lock and the forward, whatever their state. It succeeds if there is
// none, or if the namespace is gone.
func Remove(pod network.Pod) error {
	err := pod.Enter(func() error {
		return kernel.WithNftables(func(conn *nftables.Conn) error {
			kernel.DeleteTable(conn, lockTable)
			return conn.Flush()
		})
	})
	if network.IgnoreGone(err) != nil {
		return fmt.Errorf("remove the network lock: %w", err)
	}
	return nil
}
