package kept

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"drover.dev/drover/network/kernel"
)

// A machine that does not know yet where an address leads, or has no agent, sends to the node whose range has it. If that
// node merely translated, the pod would answer the machine directly, from an address that it had not dialled.

func vacantSet(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: table, Name: "vacant-" + f.Name, KeyType: f.AddrType}
}

// leaveToTheOldSandbox spares what such a machine sends, while a sandbox has the address. That points each new
// connection at the replacement.
func leaveToTheOldSandbox(translate kernel.Chain, ranges []netip.Prefix) {
	for _, own := range ranges {
		f := kernel.FamilyOf(own.Addr())
		translate.Rule(f.Load(f.Saddr), within(own, expr.CmpOpNeq), f.Load(f.Daddr), within(own, expr.CmpOpEq),
			f.Load(f.Daddr), kernel.Clause{&expr.Lookup{SourceRegister: 1, SetName: vacantSet(f).Name, Invert: true}}, kernel.Accept)
	}
}

// bringAnswersBack masquerades what it sends afterwards, if that leaves the node again.
func bringAnswersBack(postrouting kernel.Chain, ranges []netip.Prefix) {
	forwarded := kernel.MetaIsNot(expr.MetaKeyIIF, kernel.Native32(0))
	for _, own := range ranges {
		f := kernel.FamilyOf(own.Addr())
		// No lookup in vacantSet: nft gives this key no length in a table for both families, and aborts on listing one.
		dialled := append(kernel.Clause{&expr.Ct{Key: expr.CtKeyDST, Register: 1}}, within(own, expr.CmpOpEq)...)
		postrouting.Rule(forwarded, f.Load(f.Saddr), within(own, expr.CmpOpNeq), f.Load(f.Daddr), within(own, expr.CmpOpNeq), dialled, kernel.Masquerade)
	}
}

// within compares the network of the address in the first register.
func within(p netip.Prefix, op expr.CmpOp) kernel.Clause {
	size := p.Addr().BitLen() / 8
	return kernel.Clause{
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(size), Mask: net.CIDRMask(p.Bits(), 8*size), Xor: make([]byte, size)},
		&expr.Cmp{Register: 1, Op: op, Data: p.Masked().Addr().AsSlice()},
	}
}

// Vacate follows Apply. It takes the kept addresses of the node's own ranges that no sandbox has any more.
func (t *Translator) Vacate(vacant []netip.Addr) error {
	vacant = slices.SortedFunc(slices.Values(vacant), netip.Addr.Compare)
	if len(t.applied) == 0 || slices.Equal(vacant, t.vacant) {
		return nil
	}
	err := kernel.WithNftables(func(conn *nftables.Conn) (err error) {
		for _, f := range kernel.Families {
			var elements []nftables.SetElement
			for _, addr := range vacant {
				if kernel.FamilyOf(addr) == f {
					elements = append(elements, nftables.SetElement{Key: addr.AsSlice()})
				}
			}
			conn.FlushSet(vacantSet(f))
			err = errors.Join(err, kernel.InChunks(conn.SetAddElements, vacantSet(f), elements))
		}
		return errors.Join(err, conn.Flush())
	})
	if err != nil {
		return fmt.Errorf("translate kept addresses for other machines: %w", err)
	}
	t.vacant = vacant
	return nil
}
