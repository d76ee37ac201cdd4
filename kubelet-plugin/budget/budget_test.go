package budget

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

const mebibyte = 1 << 20

func reserve(t *testing.T, b *Budget, bytes int64) *Share {
	t.Helper()
	share, err := b.Reserve(t.Context(), t.TempDir(), bytes, Need{}, func() { t.Error("it had to wait") })
	require.NoError(t, err)
	return share
}

// stage writes over the start of a file in the share's folder.
func stage(t *testing.T, share *Share, size int) (int64, error) {
	t.Helper()
	file, err := os.OpenFile(filepath.Join(share.dir, "pages"), os.O_WRONLY|os.O_CREATE, 0o600)
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	return io.Copy(file, share.Staged(bytes.NewReader(bytes.Repeat([]byte{1}, size))))
}

func requireNoSpace(t *testing.T, err error, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, v1alpha1.ReasonInsufficientSpace, v1alpha1.ProblemOf(err, "").Reason)
}

func TestASourceThatUnderstatesItsSizeStopsAtWhatOthersLeave(t *testing.T) {
	b := New("node2", 8*mebibyte, roomy())
	honest, liar := reserve(t, b, 3*mebibyte), reserve(t, b, -1)
	written, err := stage(t, liar, 20*mebibyte)
	requireNoSpace(t, err, "--staging-limit of node2")
	assert.EqualValues(t, 5*mebibyte, written)

	_, err = io.Copy(io.Discard, honest.Placed(bytes.NewReader(make([]byte, 3*mebibyte))))
	require.NoError(t, err, "a reservation holds")
	_, err = honest.Placed(bytes.NewReader([]byte{1})).Read(make([]byte, 1))
	requireNoSpace(t, err, "--staging-limit")
}

func TestPagesThatAreSentAgainCostNothing(t *testing.T) {
	share := reserve(t, New("node2", 3*mebibyte, roomy()), 2*mebibyte)
	for range 10 {
		_, err := stage(t, share, 2*mebibyte)
		require.NoError(t, err)
	}
}

func TestAReservationWaitsForOthersUnlessItCanNeverFit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New("node2", 8*mebibyte, roomy())
		_, err := b.Reserve(t.Context(), "", 9*mebibyte, Need{}, nil)
		requireNoSpace(t, err, "needs 9.0 MiB")

		first, outcomes := reserve(t, b, 6*mebibyte), make(chan error, 2)
		ctx, cancel := context.WithCancel(t.Context())
		var waiting atomic.Int32
		for range 2 {
			go func() { _, err := b.Reserve(ctx, "", 6*mebibyte, Need{}, func() { waiting.Add(1) }); outcomes <- err }()
		}
		synctest.Wait()
		require.Empty(t, outcomes)
		require.EqualValues(t, 2, waiting.Load())
		first.Release()
		first.Release()
		require.NoError(t, <-outcomes)
		synctest.Wait()
		cancel()
		require.ErrorIs(t, <-outcomes, context.Canceled)
	})
}

func TestAFullDiskHasTheSameReason(t *testing.T) {
	requireNoSpace(t, NameFullDisk("node2", os.WriteFile("/dev/full", []byte{1}, 0)), "a disk of node2 is full")
	assert.Equal(t, io.EOF, NameFullDisk("node2", io.EOF))
}
