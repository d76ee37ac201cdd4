package budget

import (
	"bytes"
	"context"
	"io"
	"os"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

type fixedGauge struct {
	disks  Disks
	memory int64
}

func (g *fixedGauge) Disks() (Disks, error)  { return g.disks, nil }
func (g *fixedGauge) Memory() (int64, error) { return g.memory, nil }

func oneDisk(bytes, memory int64) *fixedGauge {
	disk := Disk{Device: 1, Bytes: bytes, Inodes: 1}
	return &fixedGauge{Disks{disk, disk, disk}, memory}
}

func roomy() *fixedGauge { return oneDisk(1<<40, 1<<40) }

func TestArrivalsSeeEachOther(t *testing.T) {
	for of, need := range map[string]Need{"disk": {Staged: 3, Placed: 3}, "memory": {Memory: 6}} {
		synctest.Test(t, func(t *testing.T) {
			b := New("node2", 0, oneDisk(10, 10))
			first, err := b.Reserve(t.Context(), "", 6, need, nil)
			require.NoError(t, err)
			_, err = b.Reserve(t.Context(), "", 12, Need{Staged: 2 * need.Staged, Placed: 2 * need.Placed, Memory: 2 * need.Memory}, nil)
			requireNoSpace(t, err, "needs 12 B of "+of)

			second := make(chan error, 1)
			go func() { _, err := b.Reserve(t.Context(), "", 6, need, func() {}); second <- err }()
			synctest.Wait()
			require.Empty(t, second)
			first.Release()
			require.NoError(t, <-second)
		})
	}
}

func TestWhatHasArrivedIsCountedOnce(t *testing.T) {
	gauge := oneDisk(5*mebibyte, 0)
	b := New("node2", 0, gauge)
	first, err := b.Reserve(t.Context(), t.TempDir(), 0, Need{Staged: 2 * mebibyte, Placed: mebibyte}, nil)
	require.NoError(t, err)
	_, err = stage(t, first, 2*mebibyte)
	require.NoError(t, err)
	*gauge = *oneDisk(3*mebibyte, 0)
	disk, _, err := b.Room()
	require.NoError(t, err)
	require.EqualValues(t, 5*mebibyte, disk, "what is staged comes back")

	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	_, err = b.Reserve(ctx, "", 0, Need{Staged: 2*mebibyte + 1}, giveUp)
	require.ErrorIs(t, err, context.Canceled, "it has to wait")
	_, err = b.Reserve(t.Context(), "", 0, Need{Staged: 2 * mebibyte}, nil)
	require.NoError(t, err)
}

func TestEachDiskIsWatchedWhileDataArrives(t *testing.T) {
	gauge := &fixedGauge{disks: Disks{Staging: Disk{1, mebibyte, 1}, Volumes: Disk{2, mebibyte, 1}, Roots: Disk{3, 100, 1}}}
	share, err := New("node2", 0, gauge).Reserve(t.Context(), t.TempDir(), 0, Need{Staged: mebibyte, Placed: mebibyte}, nil)
	require.NoError(t, err)
	pass := func(charged func(io.Reader) io.Reader, size int) error {
		_, err := io.Copy(io.Discard, charged(bytes.NewReader(make([]byte, size))))
		return err
	}
	require.NoError(t, pass(share.Placed, 100))
	requireNoSpace(t, pass(share.Placed, 101), "no more space")
	gauge.disks.Volumes.Inodes = 0
	requireNoSpace(t, pass(share.Placed, 1), "no more inodes")
	require.NoError(t, pass(share.Staged, 101))
	gauge.disks.Staging.Bytes = 0
	requireNoSpace(t, pass(share.Staged, 1), "no more space")
}

func TestWhatLingersOfAStandbyIsWaitedForAndPassesOnAheadOfThose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gauge := oneDisk(3*mebibyte, mebibyte)
		b, first, second := New("node2", 0, gauge), t.TempDir(), t.TempDir()+"/second"
		need := Need{Staged: 2 * mebibyte, Memory: mebibyte}
		share, err := b.Reserve(t.Context(), first, 0, Need{Staged: need.Staged, Memory: need.Memory, Lasting: true}, nil)
		require.NoError(t, err)
		_, err = stage(t, share, 2*mebibyte)
		require.NoError(t, err)
		*gauge = *oneDisk(mebibyte, mebibyte)

		share.Linger(first)
		other := make(chan error, 1)
		go func() { _, err := b.Reserve(t.Context(), t.TempDir(), 0, need, func() {}); other <- err }()
		synctest.Wait()
		move := func() error { return os.Rename(first, second) }
		passed, err := share.PassOn(second, 0, Need{Staged: 4 * mebibyte}, move)
		require.NoError(t, err)
		require.False(t, passed)
		passed, err = share.PassOn(second, 0, need, move)
		require.NoError(t, err)
		require.True(t, passed)
		synctest.Wait()
		require.Empty(t, other)

		*gauge = *oneDisk(3*mebibyte, mebibyte)
		share.Release()
		require.NoError(t, <-other)
	})
}
