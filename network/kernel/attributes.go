package kernel

import (
	"encoding/binary"
	"iter"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func leaf(kind uint16, value []byte) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: value}
}

func branch(kind uint16, children ...netlink.Attribute) netlink.Attribute {
	return leaf(kind|netlink.Nested, encode(children...))
}

func encode(attributes ...netlink.Attribute) []byte {
	// It fails only for a value beyond 64 KiB, and the kernel then refuses the request for what that lacks.
	encoded, _ := netlink.MarshalAttributes(attributes)
	return encoded
}

// Attribute encodes a netlink attribute.
func Attribute(kind uint16, value []byte) []byte { return encode(leaf(kind, value)) }

// Nested is Attribute for one that holds others, which are encoded already.
func Nested(kind uint16, parts ...[]byte) []byte {
	return Attribute(kind|netlink.Nested, slices.Concat(parts...))
}

// A pod's set-up travels as the kernel's own netlink messages, so nothing is lost that Drover does not know.
// These helpers edit them in place, and stop at what is malformed: the messages may be another node's.
// Of the libraries' decoders, one copies each value, and the other panics on a last attribute that lacks its padding.

// Attributes yields the kind and the value of each netlink attribute.
func Attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for data := data; len(data) >= unix.NLA_HDRLEN; {
			size, kind := int(binary.NativeEndian.Uint16(data)), binary.NativeEndian.Uint16(data[2:])
			if size < unix.NLA_HDRLEN || size > len(data) || !yield(kind&^unix.NLA_F_NESTED, data[unix.NLA_HDRLEN:size]) {
				return
			}
			data = data[min(len(data), (size+3)&^3):]
		}
	}
}

// Find descends through nested attributes. It returns nil if one is absent.
func Find(data []byte, path ...uint16) []byte {
	if len(path) == 0 {
		return data
	}
	for kind, value := range Attributes(data) {
		if kind == path[0] {
			return Find(value, path[1:]...)
		}
	}
	return nil
}

// Only returns a copy with some of the attributes.
func Only(data []byte, keep func(kind uint16) bool) (kept []byte) {
	for kind, value := range Attributes(data) {
		if keep(kind) {
			kept = append(kept, Attribute(kind, value)...)
		}
	}
	return kept
}

// Among is true of those kinds.
func Among(kinds ...uint16) func(uint16) bool {
	return func(kind uint16) bool { return slices.Contains(kinds, kind) }
}

// Except is true of all other kinds.
func Except(kinds ...uint16) func(uint16) bool {
	return func(kind uint16) bool { return !slices.Contains(kinds, kind) }
}

// Text reads a string attribute.
func Text(value []byte) string { return unix.ByteSliceToString(value) }

// Number reads a 32-bit value, and takes an absent one for zero.
func Number(order binary.ByteOrder, value []byte) uint32 {
	if len(value) < 4 {
		return 0
	}
	return order.Uint32(value)
}
