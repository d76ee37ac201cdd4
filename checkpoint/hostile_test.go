package checkpoint

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/internal/errclass"
)

func tarOf(t testing.TB, header tar.Header, content string) []byte {
	var stream bytes.Buffer
	out := tar.NewWriter(&stream)
	header.Size = int64(len(content))
	require.NoError(t, out.WriteHeader(&header))
	_, err := io.WriteString(out, content)
	require.NoError(t, err)
	require.NoError(t, out.Close())
	return stream.Bytes()
}

// sparseImage is 16 MiB of holes. The writer drops such records, so they get their names afterwards.
func sparseImage(t testing.TB) []byte {
	records := map[string]string{"XXX.sparse.major": "0", "XXX.sparse.minor": "1", "XXX.sparse.size": "16777216", "XXX.sparse.numblocks": "1", "XXX.sparse.map": "0,1"}
	return bytes.ReplaceAll(tarOf(t, tar.Header{Name: "pages-1.img", PAXRecords: records}, "x"), []byte("XXX."), []byte("GNU."))
}

func TestAnImageTakesNoMoreRoomThanItsStream(t *testing.T) {
	header, err := tar.NewReader(bytes.NewReader(sparseImage(t))).Next()
	require.NoError(t, err)
	require.EqualValues(t, 16<<20, header.Size)
	assert.ErrorContains(t, state.ReadImages(bytes.NewReader(sparseImage(t)), image.Dir(t.TempDir())), "sparse")
}

func TestAnImageIsNeitherReplacedNorLinked(t *testing.T) {
	dir := criu.Dir(t.TempDir())
	require.NoError(t, dir.Create())
	image := tarOf(t, tar.Header{Name: "core-1.img"}, "x")
	require.NoError(t, state.ReadImages(bytes.NewReader(image), dir.Images()))
	assert.ErrorIs(t, state.ReadImages(bytes.NewReader(image), dir.Images()), fs.ErrExist)
	link := tarOf(t, tar.Header{Name: "link", Typeflag: tar.TypeLink, Linkname: "core-1.img"}, "")
	assert.ErrorContains(t, state.ReadImages(bytes.NewReader(link), dir.Images()), "not a plain file")
}

func TestAStockPodCannotChooseItsCRIUOptions(t *testing.T) {
	c := Container{Name: "main", Bundle: bundle.Bundle(t.TempDir())}
	prepare := func(annotations string) error {
		require.NoError(t, os.WriteFile(c.Bundle.File("config.json"), []byte(`{"annotations": {`+annotations+`}}`), 0o600))
		return KubeletEngine{}.Open(Pod{}, c, criu.Dir(t.TempDir())).Prepare(t.Context())
	}
	require.NoError(t, prepare(`"a": "b"`))
	assert.Equal(t, errclass.NeedsDroverRuntime, errclass.Of(prepare(`"org.criu.config": "/mine"`), "").Class)
}

// requireOnlyImages requires root to hold nothing but private plain files among dir's images, of so many bytes at most.
func requireOnlyImages(t *testing.T, root string, dir criu.Dir, limit int) {
	require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil && path != root && path != string(dir) && path != string(dir.Images()) {
			require.Equal(t, string(dir.Images()), filepath.Dir(path))
			require.EqualValues(t, 0o600, info.Mode())
			limit -= int(info.Size())
		}
		return err
	}))
	require.GreaterOrEqual(t, limit, 0)
}

func FuzzReceiveImages(f *testing.F) {
	f.Add(sparseImage(f))
	f.Add(tarOf(f, tar.Header{Name: "core-1.img", Mode: 0o4777}, "content"))
	f.Add(tarOf(f, tar.Header{Name: "../../escape"}, "content"))
	f.Add(tarOf(f, tar.Header{Name: "parent", Typeflag: tar.TypeSymlink, Linkname: ".."}, ""))
	f.Fuzz(func(t *testing.T, stream []byte) {
		root := t.TempDir()
		dir := criu.Dir(filepath.Join(root, "main"))
		require.NoError(t, dir.Create())
		_ = state.ReadImages(bytes.NewReader(stream), dir.Images())
		requireOnlyImages(t, root, dir, len(stream))
	})
}
