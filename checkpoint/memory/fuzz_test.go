package memory

import (
	"bytes"
	"drover.dev/drover/checkpoint/state"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	memoryv1 "drover.dev/drover/proto/memory/v1"
)

func indexOf(t testing.TB, address, length, offset uint64) []byte {
	index, err := proto.Marshal(&memoryv1.Index{Version: formatVersion, PageSize: uint32(pageSize), Processes: []*memoryv1.Process{
		{Pid: 1, Addresses: []uint64{address}, Lengths: []uint64{length}, Offsets: []uint64{offset}},
	}})
	require.NoError(t, err)
	return index
}

// requireSoundOrRefused requires that whatever Open accepts can be read from the page file.
func requireSoundOrRefused(t *testing.T, dir string) {
	image, err := Open(dir)
	if err != nil {
		return
	}
	defer func() { require.NoError(t, image.Pages.Close()) }()
	for _, extents := range image.Processes {
		var floor uint64
		for _, e := range extents {
			_, err := image.Pages.ReadAt(make([]byte, 1), int64(e.Offset+e.Length-1))
			require.NoError(t, err)
			require.True(t, floor <= e.Address && e.Address < e.End() && e.Offset+e.Length > e.Offset)
			floor = e.End()
		}
	}
}

func FuzzReceive(f *testing.F) {
	var stream bytes.Buffer
	out := &state.FrameWriter{W: &stream}
	require.NoError(f, out.Put(framePages, pageSize-1, []byte{1}))
	require.NoError(f, out.Put(frameIndex, 0, indexOf(f, pageSize, pageSize, 0)))
	require.NoError(f, out.Put(frameEnd, 0, nil))
	f.Add(stream.Bytes())
	f.Fuzz(func(t *testing.T, stream []byte) {
		dir := t.TempDir()
		_ = Receive(bytes.NewReader(stream), dir)
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		for _, entry := range entries {
			info, err := entry.Info()
			require.NoError(t, err)
			require.Contains(t, []string{pagesFile, indexFile}, entry.Name())
			require.EqualValues(t, 0o600, info.Mode())
		}
		requireSoundOrRefused(t, dir)
	})
}

func FuzzOpen(f *testing.F) {
	f.Add(indexOf(f, pageSize, pageSize, pageSize))
	f.Add(indexOf(f, -pageSize, 2*pageSize, 0))
	f.Add(indexOf(f, 0, -pageSize, pageSize))
	f.Fuzz(func(t *testing.T, index []byte) {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, indexFile), index, 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(dir, pagesFile), make([]byte, 2*pageSize), 0o600))
		requireSoundOrRefused(t, dir)
	})
}
