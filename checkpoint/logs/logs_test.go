package logs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachLineIsSentOnceThroughARotation(t *testing.T) {
	sender := Sender{Path: filepath.Join(t.TempDir(), "0.log")}
	defer sender.Close()
	var sent strings.Builder
	write := func(text string) { require.NoError(t, Append(sender.Path, strings.NewReader(text))) }

	write("one\ntw")
	require.NoError(t, sender.Send(&sent))
	assert.Equal(t, "one\n", sent.String())

	write("o\n")
	require.NoError(t, os.Rename(sender.Path, sender.Path+".old"))
	write("three\n")
	for range 2 {
		require.NoError(t, sender.Send(&sent))
	}
	assert.Equal(t, "one\ntwo\nthree\n", sent.String())
}
