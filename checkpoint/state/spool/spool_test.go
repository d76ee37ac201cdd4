package spool

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/state"
)

func discard(_ context.Context, _ state.Part, write func(io.Writer) error) error {
	return write(io.Discard)
}

func TestASpoolIsRestoredAnyNumberOfTimes(t *testing.T) {
	ctx, dir, source := t.Context(), filepath.Join(t.TempDir(), "spool"), t.TempDir()
	spool, err := New(dir)
	require.NoError(t, err)
	sink, sender, tree, notes := spool.Tee(discard), files.NewSender(files.Tree{Root: source}), state.Tree("tree"), state.Tree("notes")
	for _, content := range []string{"first", "second"} {
		require.NoError(t, os.WriteFile(filepath.Join(source, "file"), []byte(content), 0o600))
		require.NoError(t, sink(ctx, tree, func(w io.Writer) error { return sender.Send(ctx, w, files.PassOptions{}) }))
		require.NoError(t, sink(ctx, notes, func(w io.Writer) error { _, err := io.WriteString(w, content); return err }))
	}
	broken := errors.New("broken")
	require.ErrorIs(t, sink(ctx, tree, func(w io.Writer) error { _, _ = io.WriteString(w, "half a pass"); return broken }), broken)
	_, err = Open(dir)
	require.ErrorIs(t, err, os.ErrNotExist, "it is not sealed")
	require.NoError(t, spool.Seal())

	for range 2 {
		reopened, err := Open(dir)
		require.NoError(t, err)
		target, work := t.TempDir(), t.TempDir()
		staging, err := checkpoint.NewStaging(nil, checkpoint.Trees{tree.Name: {Root: target}}, work)
		require.NoError(t, err)
		require.NoError(t, errors.Join(reopened.Replay(ctx, staging, notes), staging.Close()))
		content, err := os.ReadFile(filepath.Join(target, "file"))
		require.NoError(t, err)
		assert.Equal(t, "second", string(content))
		last, err := reopened.Open(notes)
		require.NoError(t, err)
		content, err = io.ReadAll(last)
		require.NoError(t, errors.Join(err, last.Close()))
		assert.Equal(t, "second", string(content))
	}
}

func TestASpoolKeepsASendersNamesOutOfItsPaths(t *testing.T) {
	outer := t.TempDir()
	spool, err := New(filepath.Join(outer, "spool"))
	require.NoError(t, err)
	require.NoError(t, spool.Receive(state.Images("../images"), strings.NewReader("")))
	require.Error(t, spool.Receive(state.Memory("../memory"), strings.NewReader("")))

	entries, err := os.ReadDir(outer)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
	staging, err := checkpoint.NewStaging(nil, nil, t.TempDir())
	require.NoError(t, err)
	assert.ErrorContains(t, spool.Replay(t.Context(), staging, state.Part{}), `the replacement has no "../memory"`)
}

func TestASpoolOfALaterReleaseIsRefused(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, manifestFile), []byte(`{"version": 2}`), 0o600))
	_, err := Open(dir)
	assert.ErrorContains(t, err, "has version 2")
}

func TestOnlyWhatWasNotWrittenSinceTheLastLookIsUnchanged(t *testing.T) {
	s, err := NewFleeting(t.TempDir())
	require.NoError(t, err)
	assert.False(t, s.Unchanged()("a", 0, 1), "nothing was noted before")

	s.changes.note("a", 2*regionBytes-1, 2)
	unchanged := s.Unchanged()
	for number, want := range []bool{true, false, false, true} {
		assert.Equal(t, want, unchanged("a", int64(number)*regionBytes, regionBytes), number)
	}
	assert.False(t, unchanged("a", 0, 4*regionBytes))
	assert.True(t, unchanged("b", 0, 4*regionBytes))
	assert.True(t, s.Unchanged()("a", 0, 4*regionBytes))
}
