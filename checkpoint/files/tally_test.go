package files

import (
	"fmt"
	"io"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryLookStopsAtTheLimitsOfThePod(t *testing.T) {
	tree := Tree{Root: tmpfs(t)}
	write(t, tree.Root+"/dir/one", nil)
	write(t, tree.Root+"/dir/two", nil)
	for name, look := range map[string]func(*Tally) error{
		"count":   func(tally *Tally) error { return Count(t.Context(), tree, tally) },
		"measure": func(tally *Tally) error { _, err := Measure(t.Context(), tree, tally); return err },
		"send": func(tally *Tally) error {
			err := NewSender(tree).Send(t.Context(), io.Discard, PassOptions{Tally: tally})
			return err
		},
	} {
		// The pod's other trees have taken the rest.
		withRoomFor := func(names, bytes int) *Tally {
			tally := &Tally{}
			require.NoError(t, tally.add(MaxNames-names, MaxNameBytes-bytes))
			return tally
		}
		assert.NoError(t, look(withRoomFor(3, 9)), name)
		assert.ErrorIs(t, look(withRoomFor(2, 9)), ErrTooManyNames, name)
		assert.ErrorIs(t, look(withRoomFor(3, 8)), ErrTooManyNames, name)
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestASenderKeepsLittleForEachFileAndNothingForThoseThatAreGone(t *testing.T) {
	const count = 20_000
	from := tmpfs(t)
	for i := range count {
		write(t, fmt.Sprintf("%s/files/%d/file-%d", from, i/1000, i), []byte("content"))
	}
	sender := NewSender(Tree{Root: from})
	before := liveHeap()
	keptAtMost := func() (most int64) {
		err := sender.Send(t.Context(), writerFunc(func(p []byte) (int, error) { most = max(most, liveHeap()-before); return len(p), nil }), PassOptions{})
		require.NoError(t, err)
		return most
	}
	for range 3 {
		assert.Less(t, keptAtMost(), int64(180*count))
	}
	root, err := openRoot(from)
	require.NoError(t, err)
	defer root.close()
	require.NoError(t, removeAll(root, "files"))
	keptAtMost()
	for _, inodes := range sender.sent.inodes {
		assert.Empty(t, inodes)
	}
}
