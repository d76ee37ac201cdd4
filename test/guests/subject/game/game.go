// Package game is a UDP server and its players, all on unconnected sockets, who know each other only by address.
package game

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// Port is the server's.
const Port = 7000

const turnInterval = 20 * time.Millisecond

// Tally counts the datagrams from each address.
type Tally map[netip.AddrPort]int

// Addresses lists them in order.
func (t Tally) Addresses() []netip.AddrPort {
	return slices.SortedFunc(maps.Keys(t), netip.AddrPort.Compare)
}

// Party is a server or a player. It ends when its socket is closed.
type Party struct {
	mu    sync.Mutex
	heard Tally
}

// Heard returns a copy.
func (p *Party) Heard() Tally {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.heard)
}

func listen(conn *net.UDPConn, answer func(netip.AddrPort)) *Party {
	p := &Party{heard: Tally{}}
	go func() {
		for datagram := make([]byte, 64); ; {
			_, from, err := conn.ReadFromUDPAddrPort(datagram)
			if err != nil {
				return
			}
			p.mu.Lock()
			p.heard[netip.AddrPortFrom(from.Addr().Unmap(), from.Port())]++
			p.mu.Unlock()
			answer(from)
		}
	}()
	return p
}

// Serve answers each turn.
func Serve(conn *net.UDPConn) *Party {
	return listen(conn, func(player netip.AddrPort) { _, _ = conn.WriteToUDPAddrPort([]byte("seen"), player) })
}

// Play keeps sending turns.
func Play(conn *net.UDPConn, server netip.AddrPort) *Party {
	go func() {
		for turn, tick := 0, time.Tick(turnInterval); conn.SetWriteDeadline(time.Time{}) == nil; turn++ {
			_, _ = conn.WriteToUDPAddrPort(fmt.Append(nil, turn), server) // A game goes on after a lost turn.
			<-tick
		}
	}()
	return listen(conn, func(netip.AddrPort) {})
}
