package lock

import (
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// A socket whose segment the lock refused tries again only when its timer fires, which for a
// restored one is a second later. So the lock notes the headers of those segments, among them the
// window probe that every restored connection sends, and Release uses their sequence numbers to
// make both sides speak.

// maxStifled bounds the noted headers of each address family.
const maxStifled = 1 << 18

func stifledSet(f kernel.Family) *nftables.Set {
	header := nftables.TypeIP6Addr // for its size: the TCP header up to the checksum
	return &nftables.Set{
		Table: lockTable, Name: "stifled-" + f.Name, Dynamic: true, Size: maxStifled,
		KeyType: nftables.MustConcatSetType(f.AddrType, f.AddrType, header),
	}
}

func addStifleRules(output kernel.Chain) {
	for _, f := range kernel.Families {
		load, next := f.LoadAddresses()
		output.Rule(stageEngaged.reached(), kernel.TCPFlags(kernel.FlagSYN|kernel.FlagRST|kernel.FlagACK, kernel.FlagACK), load, kernel.Clause{
			&expr.Payload{DestRegister: next, Base: expr.PayloadBaseTransportHeader, Offset: 0, Len: 16},
			&expr.Dynset{SrcRegKey: 1, SetName: stifledSet(f).Name, Operation: unix.NFT_DYNSET_OP_ADD},
		})
	}
}

// stifledSegments returns the earliest segment that each connection could not send.
func stifledSegments(conn *nftables.Conn) (map[network.Tuple]kernel.Segment, error) {
	be := binary.BigEndian
	earliest := map[network.Tuple]kernel.Segment{}
	for _, f := range kernel.Families {
		elements, err := conn.GetSetElements(stifledSet(f))
		if err != nil {
			return nil, err
		}
		for _, e := range elements {
			tcp := e.Key[2*f.Size:]
			t := network.Tuple{Protocol: network.TCP, Src: kernel.Endpoint(e.Key[:f.Size], tcp), Dst: kernel.Endpoint(e.Key[f.Size:2*f.Size], tcp[2:])}
			s := kernel.Segment{Tuple: t, Seq: be.Uint32(tcp[4:]), Ack: be.Uint32(tcp[8:]), Flags: kernel.FlagACK, Window: be.Uint16(tcp[14:])}
			if other, seen := earliest[t]; !seen || int32(s.Seq-other.Seq) < 0 {
				earliest[t] = s
			}
		}
	}
	return earliest, nil
}

// bounces each take back one doubling of a peer's retransmission timer (RFC 6069). These cover a silence of 50 s.
const bounces = 8

// prompt sends each side a keepalive in the other's name. Either answers with an acknowledgement,
// upon which the other sends what it has. It runs in the pod's namespace.
//
// That does not move a peer whose segment was lost: it waits for its timer. So the peers of unheard are first told
// that the segment found no route, upon which they send it again.
func prompt(stifled map[network.Tuple]kernel.Segment, unheard sets.Set[network.Tuple]) error {
	sockets := rawSockets{}
	send := sockets.send
	tuples := slices.Collect(maps.Keys(stifled))
	// A connection that was aborted has no translation, so its keepalive would leave with the old address.
	found, err := kernel.FindSockets(tuples)
	if err != nil {
		return err
	}
	var errs []error
	for i, t := range tuples {
		if s := stifled[t]; found[i] == kernel.ConnectedSocket {
			for n := 0; n < bounces && unheard.Has(t); n++ {
				errs = append(errs, send(kernel.Segment.Bounce, kernel.Segment{Tuple: t.Reverse(), Seq: s.Ack, Ack: s.Seq, Flags: kernel.FlagACK}, 0))
			}
			errs = append(errs,
				send(kernel.Segment.Send, kernel.Segment{Tuple: t, Seq: s.Seq - 1, Ack: s.Ack, Flags: kernel.FlagACK, Window: s.Window}, 0),
				send(kernel.Segment.Send, kernel.Segment{Tuple: t.Reverse(), Seq: s.Ack - 2, Ack: s.Seq, Flags: kernel.FlagACK, Window: 0}, kernel.RepairMark))
		}
	}
	return errors.Join(append(errs, sockets.close())...)
}

// Acknowledge tells each peer how much had arrived when the lock was engaged. A peer heeds a later bounce only if that
// names its oldest unacknowledged byte, and the replacement knows only the next that it expects.
//
// The sockets' own acknowledgements must not pass: their time stamps would be ahead of the restored sockets'.
func (l *Lock) Acknowledge() error {
	return l.change("acknowledge through", func() error {
		stifled, err := stifledSegments(l.conn)
		if err != nil {
			return err
		}
		return network.EnterNamespace(l.ns, func() error {
			sockets := rawSockets{}
			for _, s := range stifled {
				// The earliest is the window probe that ends a dump, which is one byte behind. Should it be
				// another, the peer would take no later window for newer than this one.
				if s.Seq++; s.Window > 0 {
					err = errors.Join(err, sockets.send(kernel.Segment.Send, s, kernel.RepairMark))
				}
			}
			return errors.Join(err, sockets.close())
		})
	})
}

// rawSockets has one in the calling thread's namespace for each family and mark that it has sent with.
type rawSockets map[rawKind]int

type rawKind struct {
	family byte
	mark   int
}

func (r rawSockets) send(how func(kernel.Segment, int) error, s kernel.Segment, mark int) error {
	k := rawKind{kernel.TupleFamily(s.Tuple).Proto, mark}
	if _, open := r[k]; !open {
		fd, err := unix.Socket(int(k.family), unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if err != nil {
			return err
		}
		r[k] = fd
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark); err != nil {
			return err
		}
	}
	return how(s, r[k])
}

func (r rawSockets) close() (err error) {
	for _, fd := range r {
		err = errors.Join(err, unix.Close(fd))
	}
	return err
}
