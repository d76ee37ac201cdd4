package backlog

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/state"
)

func TestOnlyWholePassesAreHandedOnOnceAndInOrder(t *testing.T) {
	b, err := New(t.TempDir())
	require.NoError(t, err)
	apply := func() (applied []string) {
		require.NoError(t, b.Apply(func(part state.Part, r io.Reader) error {
			content, err := io.ReadAll(r)
			applied = append(applied, part.Name+":"+string(content))
			return err
		}))
		return applied
	}
	require.NoError(t, b.Receive(state.Part{Name: "b"}, strings.NewReader("first")))
	require.Error(t, b.Receive(state.Part{Name: "b"}, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF))))
	require.NoError(t, b.Receive(state.Part{Name: "a"}, strings.NewReader("second")))
	assert.Equal(t, []string{"b:first", "a:second"}, apply())
	assert.Empty(t, apply())
}
