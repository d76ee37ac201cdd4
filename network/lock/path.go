package lock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
)

const (
	// pathTestWindow is how long the nodes let a test's segments pass.
	pathTestWindow = 5 * time.Second
	pathTestWait   = 150 * time.Millisecond
	pathTestRounds = 3
)

// pathTest returns the tuple with which to test the path of a flow that is to be sent as next.
func pathTest(next network.Tuple) network.Tuple {
	return network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(next.Src.Addr(), kernel.PathTestPort), Dst: next.Dst}
}

// passingTest returns the entry that lets a test's segments pass. Policy has admitted another tuple, and
// perhaps another protocol or direction, so no connection can be opened through this one.
func passingTest(t network.Tuple) kernel.Entry {
	e := kernel.Joining(t, t.Reverse(), pathTestWindow)
	e.Status, e.Ended = e.Status|kernel.StatusFixedTimeout, true
	return e
}

// AdmitPathTest is Admit for the test of a route's path. Both nodes must call it before TestPath.
func AdmitPathTest(r flows.Route) error {
	if !r.Admitted {
		return nil
	}
	return kernel.PutEntries([]kernel.Entry{passingTest(pathTest(r.Next))})
}

// TestPath reports whether a flow that is sent as next would get through, although no device on
// the way has seen its handshake. It sends the peer a segment from the middle of a connection that
// does not exist, and waits for the reset. The pod may be locked.
func TestPath(pod network.Pod, next network.Tuple) (bool, error) {
	t := pathTest(next)
	var s rawTCP
	err := pod.Enter(func() error {
		outfit, err := address.Worn(pod.Addrs)
		if err != nil {
			return err
		}
		t = outfit.Arriving(t.Reverse()).Reverse()
		// To the pod's own rules the test is an established flow, which they neither redirect nor drop.
		if err = kernel.PutEntries([]kernel.Entry{passingTest(t)}); err == nil {
			s, err = listenRawTCP(t.Src.Addr())
		}
		return err
	})
	if err != nil {
		return false, fmt.Errorf("test the path to %s: %w", t.Dst.Addr(), err)
	}
	defer func() { _ = s.conn.Close() }()
	nonce := rand.Uint32()
	answer := make([]byte, 128)
	for range pathTestRounds {
		if s.send(leg{kernel.PathTestPort, t.Dst}, kernel.FlagACK, nonce, nonce) != nil {
			return false, nil //nolint:nilerr // The pod has no route there, which is the answer.
		}
		err := s.conn.SetReadDeadline(time.Now().Add(pathTestWait))
		for err == nil {
			var n int
			n, _, err = s.conn.ReadFromIP(answer)
			if n >= kernel.TCPHeaderSize && answer[13]&kernel.FlagRST != 0 && binary.BigEndian.Uint32(answer[4:]) == nonce {
				return true, nil
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return false, fmt.Errorf("test the path to %s: %w", t.Dst.Addr(), err)
		}
	}
	return false, nil
}
