package kernel

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
)

// The marks that Drover's packages give packets, and the like. They are in one place so that none is given twice.
const (
	// RepairMark is on the packets that CRIU sends to restore a connection.
	RepairMark = 0xC114
	// HeldMark is on packets that arrived while the lock was engaged.
	HeldMark = 0xD207E1
	// ForwardZone keeps forwarded flows apart from those tracked before the commit, so that a UDP
	// peer which never paused counts as new.
	ForwardZone   = 0xD207
	LoopbackIndex = 1
	// AdoptedMark is on packets that were translated to an adopted address. No others are
	// delivered to it.
	AdoptedMark = 1 << 28
	// AfterOwnChains lets the pod's own rules decide first, and keeps Drover's marks from them.
	AfterOwnChains = 10000
)

// ForwardZone as rules use it.
var (
	NativeZone    = binary.NativeEndian.AppendUint16(nil, ForwardZone)
	InForwardZone = Clause{&expr.Ct{Key: expr.CtKeyZONE, Register: 1}, Equals(NativeZone)}
)

// CarryTable has the rules that carried connections need.
var CarryTable = InetTable("drover-carry-v1")

// PathTestPort is a pod's port in the test of a path. It is reserved, so no socket should have it.
const PathTestPort = 1023

// AnswersPathTest matches the reset that such a test asks for.
var AnswersPathTest = append(TCPFlags(FlagRST, FlagRST),
	&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, Equals(Big16(PathTestPort)))
