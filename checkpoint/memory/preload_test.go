package memory

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestPreloadReadsWhatIsStagedPastAHole(t *testing.T) {
	const far = 1 << 40
	dir, data := t.TempDir(), bytes.Repeat([]byte{1}, int(40*blockSize+pageSize))
	pages, err := os.Create(filepath.Join(dir, pagesFile))
	require.NoError(t, err)
	defer func() { require.NoError(t, pages.Close()) }()
	for _, offset := range []int64{0, far} {
		_, err = pages.WriteAt(data, offset)
		require.NoError(t, err)
	}
	require.NoError(t, pages.Sync())
	require.NoError(t, unix.Fadvise(int(pages.Fd()), 0, 0, unix.FADV_DONTNEED))

	require.NoError(t, Preload(t.Context(), dir))

	for _, offset := range []int64{0, far} {
		n, err := unix.Preadv2(int(pages.Fd()), [][]byte{data}, offset, unix.RWF_NOWAIT)
		require.NoError(t, err)
		require.Equal(t, len(data), n)
	}
}
