package fingerprint

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/fingerprint/fingerprinttest"
)

func TestOnlyEqualBytesHaveEqualFingerprints(t *testing.T) {
	key := NewKey()
	page, twin := fingerprinttest.Twins(4096)
	assert.Equal(t, key.Of(page), key.Of(bytes.Clone(page)))
	assert.NotEqual(t, key.Of(page), NewKey().Of(page))

	seen := map[Sum]bool{key.Of(twin): true}
	isNew := func(data []byte) {
		require.False(t, seen[key.Of(data)])
		seen[key.Of(data)] = true
	}
	for length := range 100 {
		isNew(make([]byte, length))
	}
	isNew(page)
	for bit := range 8 * len(page) {
		page[bit/8] ^= 1 << (bit % 8)
		isNew(page)
		page[bit/8] ^= 1 << (bit % 8)
	}
}

func TestAFingerprintAllocatesNothing(t *testing.T) {
	key, page := NewKey(), make([]byte, 4096)
	assert.Zero(t, testing.AllocsPerRun(1000, func() { key.Of(page) }))
}

func BenchmarkOf(b *testing.B) {
	for _, size := range []int{4 << 10, 64 << 10} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			key, data := NewKey(), make([]byte, size)
			b.SetBytes(int64(size))
			for b.Loop() {
				key.Of(data)
			}
		})
	}
}
