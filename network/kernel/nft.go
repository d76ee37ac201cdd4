package kernel

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Family holds what differs between IPv4 and IPv6 rules.
type Family struct {
	Name         string
	Proto        byte // NFPROTO_*, which equals AF_*
	EtherType    uint16
	Saddr, Daddr uint32 // offsets in the header
	Size         uint32
	AddrType     nftables.SetDatatype
	Loopback     netip.Prefix
}

// The families.
var (
	IPv4     = Family{"ipv4", unix.NFPROTO_IPV4, unix.ETH_P_IP, 12, 16, 4, nftables.TypeIPAddr, netip.MustParsePrefix("127.0.0.0/8")}
	IPv6     = Family{"ipv6", unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 8, 24, 16, nftables.TypeIP6Addr, netip.MustParsePrefix("::1/128")}
	Families = []Family{IPv4, IPv6}
)

// FamilyOf returns IPv4 or IPv6.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// TCP header flags.
const (
	FlagSYN = 0x02
	FlagRST = 0x04
	flagPSH = 0x08
	FlagACK = 0x10
)

// OpenNftables connects to the calling thread's namespace. Closing the connection after a change
// waits for an RCU grace period, tens of milliseconds.
func OpenNftables() (*nftables.Conn, error) {
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		// The kernel queues the answers to a whole batch before any is read.
		return errors.Join(c.SetReadBuffer(4<<20), c.SetWriteBuffer(16<<20))
	}))
}

// WithNftables does not wait for the connection to close, so it may be used inside the pause.
func WithNftables(f func(*nftables.Conn) error) error {
	conn, err := OpenNftables()
	if err != nil {
		return err
	}
	defer func() { go func() { _ = conn.CloseLasting() }() }()
	return f(conn)
}

// InetTable names a table for both families.
func InetTable(name string) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: name}
}

// DeleteTable queues a deletion that succeeds whether or not the table exists.
func DeleteTable(conn *nftables.Conn, table *nftables.Table) {
	conn.DelTable(conn.AddTable(table))
}

// Clause is one match or statement of a rule. None relies on the registers of another.
type Clause = []expr.Any

// Chain queues rules for one nftables chain.
type Chain struct {
	Conn *nftables.Conn
	*nftables.Chain
}

// AddChain queues a base chain.
func AddChain(conn *nftables.Conn, table *nftables.Table, name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority) Chain {
	return Chain{conn, conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: &priority})}
}

// Rule queues one at the end of the chain.
func (c Chain) Rule(clauses ...Clause) {
	c.Conn.AddRule(&nftables.Rule{Table: c.Table, Chain: c.Chain, Exprs: slices.Concat(clauses...)})
}

// Common clauses.
var (
	Accept     = Clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	Drop       = Clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	Notrack    = Clause{&expr.Notrack{}}
	Masquerade = Clause{&expr.Masq{}}
	IsTCP      = MetaIs(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})
	IsNotTCP   = MetaIsNot(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})
	IsUDP      = MetaIs(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_UDP})
	OpensTCP   = TCPFlags(FlagSYN|FlagACK|FlagRST, FlagSYN)
)

// Native32 encodes as registers hold numbers.
func Native32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }

// Equals compares the first register.
func Equals(data []byte) *expr.Cmp { return &expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: data} }

// MetaIs matches a property of the packet.
func MetaIs(key expr.MetaKey, value []byte) Clause {
	return Clause{&expr.Meta{Key: key, Register: 1}, Equals(value)}
}

// MetaIsNot is the opposite of MetaIs.
func MetaIsNot(key expr.MetaKey, value []byte) Clause {
	return Clause{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Op: expr.CmpOpNeq, Data: value}}
}

// MarkIs matches the packet's whole mark.
func MarkIs(mark uint32) Clause { return MetaIs(expr.MetaKeyMARK, Native32(mark)) }

// SetMark replaces the packet's mark.
func SetMark(mark uint32) Clause {
	return Clause{
		&expr.Immediate{Register: 1, Data: Native32(mark)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// AddMark sets bits in the packet's mark.
func AddMark(bits uint32) Clause {
	return Clause{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: Native32(^bits), Xor: Native32(bits)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// TCPFlags matches the TCP segments whose flags under the mask are those.
func TCPFlags(mask, want byte) Clause {
	return slices.Concat(IsTCP, Clause{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 13, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{mask}, Xor: []byte{0}},
		Equals([]byte{want}),
	})
}

// Matches matches the family's packets.
func (f Family) Matches() Clause { return MetaIs(expr.MetaKeyNFPROTO, []byte{f.Proto}) }

// Load puts the address at offset in register 1, for packets of this family.
func (f Family) Load(offset uint32) Clause {
	return append(f.Matches(), &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.Size})
}

// SourceIs matches an address.
func SourceIs(addr netip.Addr) Clause {
	f := FamilyOf(addr)
	return append(f.Load(f.Saddr), Equals(addr.AsSlice()))
}

// DestinationIs matches an address.
func DestinationIs(addr netip.Addr) Clause {
	f := FamilyOf(addr)
	return append(f.Load(f.Daddr), Equals(addr.AsSlice()))
}

// ToLoopbackAddress matches packets for such an address.
func (f Family) ToLoopbackAddress() Clause {
	return append(f.Load(f.Daddr), Equals(f.Loopback.Addr().AsSlice()[:f.Loopback.Bits()/8]))
}

// Translate gives a new flow of that address's family another source or destination.
func Translate(kind expr.NATType, to netip.Addr) Clause {
	f := FamilyOf(to)
	return append(f.Matches(), &expr.Immediate{Register: 1, Data: to.AsSlice()}, &expr.NAT{Type: kind, Family: uint32(f.Proto), RegAddrMin: 1})
}

// InChunks queues a change of any number of elements.
func InChunks(change func(*nftables.Set, []nftables.SetElement) error, set *nftables.Set, elements []nftables.SetElement) (err error) {
	for chunk := range slices.Chunk(elements, elementsAtOnce) {
		err = errors.Join(err, change(set, chunk))
	}
	return err
}

// HasTable asks the kernel.
func HasTable(conn *nftables.Conn, table *nftables.Table) (bool, error) {
	tables, err := conn.ListTablesOfFamily(table.Family)
	return slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == table.Name }), err
}

// Travels matches tracked packets in the direction of the flow's first one (0), or in the other (1).
func Travels(direction byte) Clause {
	return Clause{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, Equals([]byte{direction})}
}
