package lock

import (
	"errors"

	"github.com/google/nftables/expr"

	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
)

var (
	// Packets of carried flows are held for good, and what their old sockets send is dropped.
	carriedIn  = kernel.TupleSet{Table: lockTable, Name: "carried-in"}
	carriedOut = kernel.TupleSet{Table: lockTable, Name: "carried-out"}
	// Closing connections pass the lock.
	closingIn  = kernel.TupleSet{Table: lockTable, Name: "closing-in"}
	closingOut = kernel.TupleSet{Table: lockTable, Name: "closing-out"}
	// replayed has the tuples of SYNs that were intercepted, and then left to the forward.
	replayed = kernel.TupleSet{Table: lockTable, Name: "replayed", Forgets: true}
)

// isExempt matches the repair mark, with or without that of an adopted address.
var isExempt = kernel.Clause{
	&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
	&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: kernel.Native32(^uint32(kernel.AdoptedMark)), Xor: kernel.Native32(0)},
	kernel.Equals(kernel.Native32(kernel.RepairMark)),
}

func addSpareIngressRules(ingress kernel.Chain) {
	ingress.Rule(kernel.AnswersPathTest, kernel.SetMark(kernel.RepairMark), kernel.Accept)
	for _, f := range kernel.Families {
		ingress.Rule(stageEngaged.reached(), closingIn.Has(f), kernel.SetMark(kernel.RepairMark), kernel.Accept)
		ingress.Rule(stageIntercepting.reached(), kernel.OpensTCP, replayed.Has(f), kernel.Accept)
		ingress.Rule(stageIntercepting.reached(), f.Matches(), kernel.OpensTCP, kernel.SetMark(kernel.HeldMark), kernel.Accept)
		ingress.Rule(stageForwarding.reached(), carriedIn.Has(f), kernel.SetMark(kernel.HeldMark), kernel.Accept)
	}
}

func addSpareOutputRules(output kernel.Chain) {
	for _, f := range kernel.Families {
		output.Rule(stageEngaged.reached(), closingOut.Has(f), kernel.Accept)
		output.Rule(stageEngaged.reached(), carriedOut.Has(f), stageForwarding.reached(), kernel.Drop)
	}
}

func arriving(f flows.Flow) network.Tuple { return f.Wire.Reverse() }
func leaving(f flows.Flow) network.Tuple  { return f.Socket }

// Spare keeps Forward from resetting the carried flows. It also lets the closing ones finish, at
// once and for as long as the sandbox lasts. Release undoes it.
func (l *Lock) Spare(carried, closing []flows.Flow) error {
	return l.change("spare connections from", func() error {
		add := l.conn.SetAddElements
		return errors.Join(
			closingIn.Edit(l.conn, add, kernel.Collect(closing, arriving)), closingOut.Edit(l.conn, add, kernel.Collect(closing, leaving)),
			carriedIn.Edit(l.conn, add, kernel.Collect(carried, arriving)), carriedOut.Edit(l.conn, add, kernel.Collect(carried, leaving)))
	})
}

// Unspare takes back Spare for flows that were not carried after all.
func (l *Lock) Unspare(flows []flows.Flow) error {
	return l.change("give connections back to", func() error {
		remove := l.conn.SetDeleteElements
		return errors.Join(carriedIn.Edit(l.conn, remove, kernel.Collect(flows, arriving)), carriedOut.Edit(l.conn, remove, kernel.Collect(flows, leaving)))
	})
}
