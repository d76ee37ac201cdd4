package kernel

import (
	"errors"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

const (
	// tupleMemory covers a client's first two retransmissions.
	tupleMemory = 4 * time.Second
	// elementsAtOnce keeps a list of set elements within the 64 KiB of a netlink attribute.
	elementsAtOnce = 512
)

// TupleSet is a set of tuples, one for each address family.
type TupleSet struct {
	Table *nftables.Table
	Name  string
	// Forgets makes a tuple leave it after a few seconds.
	Forgets bool
}

// Set returns that of one family.
func (s TupleSet) Set(f Family) *nftables.Set {
	set := &nftables.Set{
		Table: s.Table, Name: s.Name + "-" + f.Name,
		KeyType: nftables.MustConcatSetType(f.AddrType, f.AddrType, nftables.TypeInetService, nftables.TypeInetService, nftables.TypeInetProto),
	}
	if s.Forgets {
		set.HasTimeout, set.Timeout = true, tupleMemory
	}
	return set
}

// LoadAddresses fills the registers from 1 on with both addresses, and returns the next free one.
func (f Family) LoadAddresses() (Clause, uint32) {
	destination := &expr.Payload{DestRegister: unix.NFT_REG32_00 + f.Size/4, Base: expr.PayloadBaseNetworkHeader, Offset: f.Daddr, Len: f.Size}
	return append(f.Load(f.Saddr), destination), unix.NFT_REG32_00 + f.Size/2
}

func (f Family) loadTuple() Clause {
	load, next := f.LoadAddresses()
	return append(load,
		&expr.Payload{DestRegister: next, Base: expr.PayloadBaseTransportHeader, Offset: 0, Len: 2},
		&expr.Payload{DestRegister: next + 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: next + 2})
}

// Has matches the packets whose tuple is in the set.
func (s TupleSet) Has(f Family) Clause {
	return append(f.loadTuple(), &expr.Lookup{SourceRegister: 1, SetName: s.Set(f).Name})
}

func element(t network.Tuple) nftables.SetElement {
	return nftables.SetElement{Key: slices.Concat(t.Src.Addr().AsSlice(), t.Dst.Addr().AsSlice(),
		Big16(t.Src.Port()), []byte{0, 0}, Big16(t.Dst.Port()), []byte{0, 0, protocolNumber(t.Protocol), 0, 0, 0})}
}

// Edit adds or deletes tuples.
func (s TupleSet) Edit(conn *nftables.Conn, change func(*nftables.Set, []nftables.SetElement) error, tuples []network.Tuple) error {
	for _, f := range Families {
		own := slices.DeleteFunc(slices.Clone(tuples), func(t network.Tuple) bool { return TupleFamily(t) != f })
		for chunk := range slices.Chunk(own, elementsAtOnce) {
			if err := errors.Join(change(s.Set(f), Collect(chunk, element)), conn.Flush()); err != nil {
				return err
			}
		}
	}
	return nil
}
