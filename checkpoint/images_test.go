package checkpoint

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/siginfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/state"
)

func archive(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var buffer bytes.Buffer
	out := tar.NewWriter(&buffer)
	for _, header := range headers {
		require.NoError(t, out.WriteHeader(&header))
		_, err := out.Write(bytes.Repeat([]byte("x"), int(header.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, out.Close())
	return &buffer
}

func stage(t *testing.T) (*Staging, criu.Dir) {
	dir := t.TempDir()
	staging, err := NewStaging([]Container{{Name: "main"}}, nil, dir)
	require.NoError(t, err)
	return staging, containerDir(dir, "main")
}

func TestOnlyTheImagesOfAKubeletArchiveAreStaged(t *testing.T) {
	var stream bytes.Buffer
	own := criu.Dir(t.TempDir())
	require.NoError(t, own.Create())
	require.NoError(t, os.WriteFile(string(own.Images())+"/notes", nil, 0o600))
	require.NoError(t, state.WriteArchivedImages(&stream, archive(t,
		tar.Header{Name: "spec.dump", Size: 1},
		tar.Header{Name: "checkpoint/", Typeflag: tar.TypeDir},
		tar.Header{Name: "checkpoint/link", Typeflag: tar.TypeSymlink, Linkname: "/etc"},
		tar.Header{Name: "checkpoint/core-1.img", Size: 3, Mode: 0o4777},
	), own.Images()))
	staging, dir := stage(t)
	require.NoError(t, staging.Receive(t.Context(), state.Images("main"), &stream))

	staged, err := filepath.Glob(string(dir.Images()) + "/*")
	require.NoError(t, err)
	require.Equal(t, []string{string(dir.Images()) + "/core-1.img", string(dir.Images()) + "/notes"}, staged)
	info, err := os.Stat(staged[0])
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode())
	assert.EqualValues(t, 3, info.Size())
}

func TestStagingRefusesWhatLeadsElsewhere(t *testing.T) {
	for _, header := range []tar.Header{
		{Name: "../hold"},
		{Name: "/absolute"},
		{Name: ".."},
		{Name: "parent", Typeflag: tar.TypeSymlink, Linkname: "/"},
		{Name: "device", Typeflag: tar.TypeChar},
	} {
		staging, _ := stage(t)
		assert.ErrorContains(t, staging.Receive(t.Context(), state.Images("main"), archive(t, header)), "not a plain file", header.Name)
	}
	staging, _ := stage(t)
	assert.ErrorContains(t, staging.Receive(t.Context(), state.Memory("../main"), archive(t)), "the replacement has no")
}

func TestCRIUOptionsAreReadAsPeopleWriteThem(t *testing.T) {
	engine := KubeletEngine{CRIUConfig: filepath.Join(t.TempDir(), "runc.conf")}
	missing, err := engine.MissingOptions()
	require.NoError(t, err)
	assert.Equal(t, criu.DumpOptions(), missing)

	var text string
	for _, option := range criu.DumpOptions()[1:] {
		text += "  " + strings.ReplaceAll(option, " ", "\t ") + " # for Drover\n"
	}
	require.NoError(t, os.WriteFile(engine.CRIUConfig, []byte(text+"# "+criu.DumpOptions()[0]), 0o600))
	missing, err = engine.MissingOptions()
	require.NoError(t, err)
	assert.Equal(t, criu.DumpOptions()[:1], missing)

	require.NoError(t, os.WriteFile(engine.CRIUConfig, []byte("file-locks\r\n"), 0o600))
	_, err = engine.MissingOptions()
	assert.ErrorContains(t, err, "Windows line ends")
}

func TestLargeImagesStayOutOfMemoryAndTravelLikeOthers(t *testing.T) {
	inMemory := func() image.Dir {
		dir := criu.Dir(filepath.Join(t.TempDir(), "main"))
		require.NoError(t, dir.Create())
		require.NoError(t, dir.Images().KeepInMemory())
		t.Cleanup(func() { assert.NoError(t, RemoveWorkDir(string(dir))) })
		return dir.Images()
	}
	from, to := inMemory(), inMemory()
	require.NoError(t, from.ExpectDump(1))
	want := map[string]string{"core-1.img": "small", "pages-1.img": strings.Repeat("large", 1<<20)}
	for name, content := range want {
		require.NoError(t, os.WriteFile(filepath.Join(string(from), name), []byte(content), 0o600))
	}
	var stream bytes.Buffer
	require.NoError(t, state.WriteImages(&stream, from))
	require.NoError(t, state.ReadImages(&stream, to))

	arrived := map[string]string{}
	for _, path := range to.Find("*") {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		arrived[filepath.Base(path)] = string(content)
	}
	assert.True(t, maps.Equal(want, arrived))
	edited := []*siginfo.SiginfoEntry{{Siginfo: make([]byte, 2<<20)}}
	require.NoError(t, image.Write(to.File("pages-1"), image.Header{}, edited))
	for _, dir := range []image.Dir{from, to} {
		var room unix.Statfs_t
		require.NoError(t, unix.Statfs(string(dir), &room))
		assert.Less(t, int64(room.Blocks-room.Bfree)*room.Bsize, int64(1<<20))
	}
}
