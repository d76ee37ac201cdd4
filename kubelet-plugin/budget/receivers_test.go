package budget

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/files"
)

func TestARefusalKeepsItsReasonThroughTheReceiverOfFiles(t *testing.T) {
	from := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(from, "grown"), bytes.Repeat([]byte{1}, 3*mebibyte), 0o600))
	var pass bytes.Buffer
	err := files.NewSender(files.Tree{Root: from}).Send(t.Context(), &pass, files.PassOptions{})
	require.NoError(t, err)

	// The limit falls in a record, and in data.
	for _, limit := range []int64{1, mebibyte} {
		receiver, err := files.NewReceiver(t.TempDir())
		require.NoError(t, err)
		share := reserve(t, New("node2", limit, roomy()), 0)
		requireNoSpace(t, receiver.Receive(t.Context(), share.Placed(bytes.NewReader(pass.Bytes()))), "more would pass the --staging-limit")
		require.NoError(t, receiver.Close())
	}
}
