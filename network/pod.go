// Package network names pods and flows, and enters a pod's namespace. The packages below it control a pod's
// traffic during a move.
//
// All state lives in the kernel, so every call may be repeated, also by a restarted process. The
// caller must run in the node's network namespace, with CAP_SYS_ADMIN, CAP_NET_ADMIN and CAP_NET_RAW.
package network

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Pod names a pod's sandbox on this node.
type Pod struct {
	UID string
	// NetNS is the path of the pod's network namespace.
	NetNS string
	// Addrs are the addresses that the CNI gave the pod.
	Addrs []netip.Addr
}

// errNamespaceGone means that the pod's sandbox has been torn down.
var errNamespaceGone = errors.New("the network namespace is gone")

// OpenNamespace refuses the node's own namespace, where a lock would cut the node off.
func (p Pod) OpenNamespace() (netns.NsHandle, error) {
	if p.NetNS == "" {
		return netns.None(), errors.New("the pod has no network namespace path")
	}
	ns, err := netns.GetFromPath(p.NetNS)
	if errors.Is(err, fs.ErrNotExist) {
		return ns, fmt.Errorf("%s: %w", p.NetNS, errNamespaceGone)
	} else if err != nil {
		return ns, fmt.Errorf("open %s: %w", p.NetNS, err)
	}
	// A runtime unmounts the namespace first, which leaves an ordinary file for a moment.
	if kind, err := unix.IoctlRetInt(int(ns), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return netns.None(), errors.Join(fmt.Errorf("%s: %w", p.NetNS, errNamespaceGone), ns.Close())
	}
	return ns, nil
}

// Enter runs f on a thread in the pod's namespace. Sockets and sysctl files that f opens stay
// attached to that namespace; goroutines that it starts do not.
func (p Pod) Enter(f func() error) error {
	ns, err := p.OpenNamespace()
	if err != nil {
		return err
	}
	defer func() { _ = ns.Close() }()
	return EnterNamespace(ns, f)
}

// EnterNamespace is Pod.Enter for a namespace that is open. It refuses the node's own.
func EnterNamespace(ns netns.NsHandle, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		done <- func() error {
			node, err := netns.Get()
			if err != nil {
				return err
			}
			defer func() { _ = node.Close() }()
			if node.Equal(ns) {
				runtime.UnlockOSThread()
				return errors.New("the pod uses the node's network namespace")
			}
			if err := netns.Set(ns); err != nil {
				return fmt.Errorf("enter the pod's network namespace: %w", err)
			}
			result := f()
			// A thread that cannot return stays locked, and so ends with this goroutine.
			if netns.Set(node) == nil {
				runtime.UnlockOSThread()
			}
			return result
		}()
	}()
	return <-done
}

// IgnoreGone is for steps that a pod without a sandbox no longer needs.
func IgnoreGone(err error) error {
	if errors.Is(err, errNamespaceGone) {
		return nil
	}
	return err
}

// CheckAddrs fails for one that no pod can have.
func CheckAddrs(addrs []netip.Addr) error {
	for _, addr := range addrs {
		if !addr.IsGlobalUnicast() || addr.Is4In6() {
			return fmt.Errorf("%q is not a pod address", addr)
		}
	}
	return nil
}

// CheckAddrs also fails if the pod has none.
func (p Pod) CheckAddrs() error {
	if len(p.Addrs) == 0 {
		return errors.New("the pod has no address")
	}
	return CheckAddrs(p.Addrs)
}
