// Package fingerprint tells whether bytes have changed, without keeping them.
//
// A fingerprint is the AES-GMAC of the bytes, which is a polynomial in a secret point of GF(2^128). Whatever two
// different strings of at most n bytes a program picks, the chance that their fingerprints are equal is at most
// (⌈n/16⌉+1)/2^128, as far as AES makes that point random. That is under 2^-119 for 4 KiB, and 2^-115 for 64 KiB.
//
// The bound holds only while the program learns nothing about the key. Two fingerprints of known bytes give it
// away, so they must never be sent, stored or logged.
package fingerprint

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"sync"
)

// Sum is a fingerprint. Only those of one Key can be compared.
type Sum [16]byte

// Key makes fingerprints. It is safe for concurrent use.
type Key struct{ gcm cipher.AEAD }

var (
	// nonce only picks a mask, which must be the same for sums to be comparable.
	nonce [12]byte
	// scratch is on the heap, where a call through an interface would otherwise move each result.
	scratch = sync.Pool{New: func() any { return new(Sum) }}
)

// NewKey returns a random key.
func NewKey() Key {
	secret := make([]byte, 16)
	_, _ = rand.Read(secret)
	block, err := aes.NewCipher(secret)
	if err != nil {
		panic(err) // The size is right.
	}
	gcm, err := cipher.NewGCM(block)
	if err != nil {
		panic(err) // So is the cipher's.
	}
	return Key{gcm}
}

// Of returns the fingerprint of data, and allocates nothing.
func (k Key) Of(data []byte) Sum {
	sum := scratch.Get().(*Sum)
	defer scratch.Put(sum)
	k.gcm.Seal(sum[:0], nonce[:], nil, data)
	return *sum
}
