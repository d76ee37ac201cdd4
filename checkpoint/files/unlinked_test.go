package files

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func openAndRemove(t *testing.T, path string, flags int) (*os.File, Unlinked) {
	t.Helper()
	file, err := os.OpenFile(path, flags, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	require.NoError(t, os.Remove(path))
	link := fmt.Sprintf("/proc/self/fd/%d", file.Fd())
	return file, Unlinked{ID: idOf(t, link), Link: link}
}

func TestAnUnlinkedFileIsPrecopiedLikeAnyOther(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	content := bytes.Repeat([]byte("0123456789abcdef"), 1<<20)
	write(t, from+"/file", content)
	m := newMove(t, Tree{Root: from}, to)
	m.pass(PassOptions{})

	file, unlinked := openAndRemove(t, from+"/file", os.O_RDWR)
	assert.Less(t, m.pass(PassOptions{Unlinked: []Unlinked{unlinked, unlinked}}).Bytes, int64(blockSize), "its removal is a rename")
	for _, offset := range []int{5, len(content) - 3*blockSize} {
		content[offset] = '!'
		_, err := file.WriteAt([]byte("!"), int64(offset))
		require.NoError(t, err)
	}
	require.NoError(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 8*blockSize+4096, 4096))
	clear(content[8*blockSize+4096:][:4096])
	assert.Less(t, m.pass(PassOptions{Final: true, Unlinked: []Unlinked{unlinked}}).Bytes, int64(4*blockSize))

	arrived, err := os.ReadFile(filepath.Join(to, UnlinkedName(unlinked.ID)))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(content, arrived))
	assert.NoFileExists(t, to+"/file")
	m.finish()
}

func TestAnUnlinkedFileKeepsItsOtherNames(t *testing.T) {
	image := t.TempDir()
	write(t, image+"/library", []byte("of the image"))
	from, to := container(t, image, ""), container(t, image, "").Root
	write(t, from.Root+"/temporary", []byte("shared"))
	require.NoError(t, os.Link(from.Root+"/temporary", from.Root+"/kept"))
	_, relinked := openAndRemove(t, from.Root+"/temporary", os.O_RDWR)
	_, library := openAndRemove(t, from.Root+"/library", os.O_RDONLY)

	newMove(t, from, to).pass(PassOptions{Final: true, Unlinked: []Unlinked{relinked, library}})

	assert.Equal(t, idOf(t, to+"/kept"), idOf(t, filepath.Join(to, UnlinkedName(relinked.ID))))
	content, err := os.ReadFile(filepath.Join(to, UnlinkedName(library.ID)))
	require.NoError(t, err)
	assert.Equal(t, "of the image", string(content))
}

func TestAnUnlinkedFileMayBeClosedUntilTheFinalPass(t *testing.T) {
	from := t.TempDir()
	write(t, from+"/file", []byte("x"))
	file, unlinked := openAndRemove(t, from+"/file", os.O_RDWR)
	require.NoError(t, file.Close())
	m := newMove(t, Tree{Root: from}, t.TempDir())

	m.pass(PassOptions{Unlinked: []Unlinked{unlinked}})
	assert.Equal(t, describe(t, m.from), describe(t, m.to))
	err := m.sender.Send(t.Context(), io.Discard, PassOptions{Final: true, Unlinked: []Unlinked{unlinked}})
	assert.ErrorContains(t, err, unlinked.Link)
}
