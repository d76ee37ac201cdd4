package held

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/files"
)

func FuzzNotes(f *testing.F) {
	for _, name := range []string{"/file", "/escape/planted", "/config/" + sourceFolder + "/token", "/config/../outside/private"} {
		var stream bytes.Buffer
		require.NoError(f, format.Write(&stream, &notes{
			Version: notesVersion, Binds: []string{"/config"}, SubPaths: map[string]string{"/config": ".."},
			Nameless: []nameless{{Was: name, IsDir: true}}, Provided: []provided{{Path: name, Content: []byte("old")}},
			Watches: []watch{{Path: name, Digest: [32]byte{1}}},
		}))
		f.Add(stream.Bytes(), name)
	}
	f.Fuzz(func(t *testing.T, stream []byte, open string) {
		r := newReplacement(t, open)
		require.NoError(t, os.Symlink(r.path("outside"), r.path("bundle/rootfs/escape")))
		require.NoError(t, os.WriteFile(r.path("bundle/rootfs/"+files.UnlinkedName(files.FileID{})), nil, 0o600))
		before, err := os.Stat(r.path("outside/private"))
		require.NoError(t, err)
		if r.ReadNotes("main", bytes.NewReader(stream)) != nil {
			return
		}
		_ = r.Arrange()
		require.Equal(t, []string{r.path("outside/private"), r.path("shared/log")}, append(r.list("outside"), r.list("shared")...))
		_ = r.Finish(t.Context())
		after, err := os.Stat(r.path("outside/private"))
		require.NoError(t, err)
		require.Equal(t, before.Sys(), after.Sys())
	})
}
