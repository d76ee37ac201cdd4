package main

import (
	"encoding/json"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"drover.dev/drover/test/guests/subject/report"
)

// beat tells a witness that the program runs. Nobody has to ask, so a copy that
// should not run gives itself away.
func (s *subject) beat(witness netip.AddrPort) {
	conn, err := net.ListenUDP("udp4", nil)
	must(err)
	beat, own := report.Beat{Instance: s.instance}, newBelongings()
	for range time.Tick(50 * time.Millisecond) {
		beat.Number++
		beat.Corrupt, beat.Changed = s.memory.sample(), own.check()
		datagram, err := json.Marshal(beat)
		must(err)
		_, _ = conn.WriteToUDPAddrPort(datagram, witness) // A cut link is no reason to stop.
	}
}

func (m *memory) sample() (corrupt string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i := 0; i < 16 && corrupt == ""; i++ {
		corrupt = m.checkPage(rand.IntN(len(m.versions)))
	}
	return corrupt
}
