package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/google/nftables/expr"
)

const (
	// pathTestPort is the pod's port in a path test. It is reserved, so no socket should have it.
	pathTestPort = 1023
	// pathTestWindow is how long the nodes let a test's segments pass.
	pathTestWindow = 5 * time.Second
	pathTestWait   = 150 * time.Millisecond
	pathTestRounds = 3
)

var answersPathTest = slices.Concat(tcpFlags(flagRST, flagRST), clause{
	&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, equals(big16(pathTestPort)),
})

// pathTest returns the tuple with which to test the path of a flow that is to be sent as next.
func pathTest(next Tuple) Tuple {
	return Tuple{TCP, netip.AddrPortFrom(next.Src.Addr(), pathTestPort), next.Dst}
}

// passingTest returns the entry that lets a test's segments pass. Policy has admitted another tuple, and
// perhaps another protocol or direction, so no connection can be opened through this one.
func passingTest(t Tuple) entry {
	e := joining(t, t.Reverse(), pathTestWindow)
	e.status, e.ended = e.status|statusFixedTimeout, true
	return e
}

// AdmitPathTest is Admit for the test of a route's path. Both nodes must call it before TestPath.
func AdmitPathTest(r Route) error {
	if !r.Admitted {
		return nil
	}
	node, err := openStack()
	if err != nil {
		return err
	}
	defer node.close()
	return node.put([]entry{passingTest(pathTest(r.Next))})
}

// TestPath reports whether a flow that is sent as next would get through, although no device on
// the way has seen its handshake. It sends the peer a segment from the middle of a connection that
// does not exist, and waits for the reset. The pod may be locked.
func TestPath(pod Pod, next Tuple) (bool, error) {
	t := pathTest(next)
	var s rawTCP
	err := pod.enter(func() error {
		inside, err := openStack()
		if err != nil {
			return err
		}
		defer inside.close()
		// To the pod's own rules the test is an established flow, which they neither redirect nor drop.
		if err = inside.put([]entry{passingTest(t)}); err == nil {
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
		if s.send(leg{pathTestPort, t.Dst}, flagACK, nonce, nonce) != nil {
			return false, nil //nolint:nilerr // The pod has no route there, which is the answer.
		}
		err := s.conn.SetReadDeadline(time.Now().Add(pathTestWait))
		for err == nil {
			var n int
			n, _, err = s.conn.ReadFromIP(answer)
			if n >= tcpHeaderSize && answer[13]&flagRST != 0 && binary.BigEndian.Uint32(answer[4:]) == nonce {
				return true, nil
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return false, fmt.Errorf("test the path to %s: %w", t.Dst.Addr(), err)
		}
	}
	return false, nil
}
