package checkpoint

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

	"drover.dev/drover/checkpoint/files"
)

func discard(_ context.Context, _ Part, write func(io.Writer) error) error { return write(io.Discard) }

func TestASpoolIsRestoredAnyNumberOfTimes(t *testing.T) {
	ctx, dir, source := t.Context(), filepath.Join(t.TempDir(), "spool"), t.TempDir()
	spool, err := NewSpool(dir)
	require.NoError(t, err)
	sink, sender, tree, notes := spool.Tee(discard), files.NewSender(files.Tree{Root: source}), Part{PartFiles, "tree"}, Part{PartFiles, "notes"}
	for _, content := range []string{"first", "second"} {
		require.NoError(t, os.WriteFile(filepath.Join(source, "file"), []byte(content), 0o600))
		require.NoError(t, sink(ctx, tree, func(w io.Writer) error { _, err := sender.Send(ctx, w, files.PassOptions{}); return err }))
		require.NoError(t, sink(ctx, notes, func(w io.Writer) error { _, err := io.WriteString(w, content); return err }))
	}
	broken := errors.New("broken")
	require.ErrorIs(t, sink(ctx, tree, func(w io.Writer) error { _, _ = io.WriteString(w, "half a pass"); return broken }), broken)
	_, err = OpenSpool(dir)
	require.ErrorIs(t, err, os.ErrNotExist, "it is not sealed")
	require.NoError(t, spool.Seal())

	for range 2 {
		reopened, err := OpenSpool(dir)
		require.NoError(t, err)
		target, work := t.TempDir(), t.TempDir()
		staging, err := NewStaging(nil, Trees{tree.Name: {Root: target}}, work)
		require.NoError(t, err)
		require.NoError(t, errors.Join(reopened.Replay(ctx, staging, work, notes), staging.Close()))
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
	spool, err := NewSpool(filepath.Join(outer, "spool"))
	require.NoError(t, err)
	require.NoError(t, spool.Receive(Part{PartImages, "../images"}, strings.NewReader("")))
	require.Error(t, spool.Receive(Part{PartMemory, "../memory"}, strings.NewReader("")))

	entries, err := os.ReadDir(outer)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
	staging, err := NewStaging(nil, nil, t.TempDir())
	require.NoError(t, err)
	assert.ErrorContains(t, spool.Replay(t.Context(), staging, outer, Part{}), `the replacement has no "../memory"`)
}

func TestASpoolOfALaterReleaseIsRefused(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, spoolIndex), []byte(`{"version": 2}`), 0o600))
	_, err := OpenSpool(dir)
	assert.ErrorContains(t, err, "has version 2")
}
