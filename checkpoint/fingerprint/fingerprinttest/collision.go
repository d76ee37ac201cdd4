// Package fingerprinttest has input that defeats a fast hash without a proven bound.
package fingerprinttest

import "bytes"

// Twins returns two different strings of a size, of at least 1 KiB, that have the same unseeded XXH3.
//
// For each word of a stripe, XXH3 adds up the word itself, and the product of its halves after an XOR with a
// constant. A low half that equals the constant's makes the product zero, so two stripes can swap high halves.
func Twins(size int) (a, b []byte) {
	const secondLane, stripe = 8, 64
	a = bytes.Repeat([]byte{0x5a}, size)
	copy(a[secondLane:], []byte{0x7c, 0x01, 0x81, 0x2c})
	copy(a[stripe+secondLane:], []byte{0xde, 0xd4, 0x6d, 0xe9})
	b = bytes.Clone(a)
	a[secondLane+4]++
	b[stripe+secondLane+4]++
	return a, b
}
