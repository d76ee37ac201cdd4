package transfer

import (
	"bytes"
	"crypto/rand"
	"io"
	"testing"

	"github.com/klauspost/compress/s2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASlowLinkCarriesCompressedWhatCompresses(t *testing.T) {
	text, noise := bytes.Repeat([]byte("sixteen letters."), 4*window/16), make([]byte, 2*window)
	_, _ = rand.Read(noise)
	arrived := make(chan []byte, 1)
	target, peer := serve(t, func(r io.Reader) error {
		data, err := io.ReadAll(r)
		arrived <- data
		return err
	})
	client := dial(t, target.source, peer, 1)
	client.bandwidth = NewBandwidth(16 << 20)
	send := func(data []byte) int {
		before := client.SentBytes()
		require.NoError(t, client.Send(t.Context(), nil, func(w io.Writer) error { _, err := w.Write(data); return err }))
		require.True(t, bytes.Equal(data, <-arrived))
		return int(client.SentBytes() - before)
	}
	assert.Equal(t, len(noise), send(noise))
	assert.Less(t, send(text), len(text)/2)
}

func TestNothingIsCompressedInVain(t *testing.T) {
	text := func() []byte { return make([]byte, chunkSize) }
	link := func(secondsPerByte float64) *compressor {
		return &compressor{link: &linkCost{seconds: secondsPerByte, bytes: 1}}
	}
	count := func(c *compressor) (compressed int) {
		for range probeInterval {
			if _, ok := c.squeeze(text()); ok {
				compressed++
			}
		}
		return compressed
	}
	assert.Equal(t, probeInterval, count(link(1)), "a slow link")
	assert.Equal(t, 1, count(link(1e-13)), "a fast link")
	assert.Zero(t, count(link(0)), "a link that never held a chunk back")
}

func TestAChunkThatExpandsTooFarIsRefused(t *testing.T) {
	_, err := expand(s2.Encode(nil, make([]byte, chunkSize+1)))
	require.ErrorContains(t, err, "too long")
	_, err = expand([]byte{9, 0xff})
	require.Error(t, err)
}
