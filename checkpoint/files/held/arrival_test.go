package held

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/regfile"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/internal/errclass"
)

const (
	sourceFolder = "..2026_01_01_00_00_00.111"
	targetFolder = "..2026_02_02_00_00_00.222"
	configMap    = "pods/uid/volumes/kubernetes.io~configmap/config"
)

// replacement is a parked container with a ConfigMap at /config and a shared volume at /shared.
type replacement struct {
	*testing.T
	*Arrival
	node string
	dir  criu.Dir
}

func newReplacement(t *testing.T, open ...string) *replacement {
	r := &replacement{T: t, node: t.TempDir()}
	r.dir = criu.Dir(r.path("staging"))
	b := bundle.Bundle(r.path("bundle"))
	spec, err := json.Marshal(specs.Spec{Mounts: []specs.Mount{
		{Destination: "/config", Type: "bind", Source: r.path(configMap)},
		{Destination: "/shared", Type: "bind", Source: r.path("shared")},
	}})
	require.NoError(t, err)
	for name, content := range map[string]string{
		"bundle/config.json": string(spec), "bundle/rootfs/file": "", "shared/log": "grown", "outside/private": "the node's",
		configMap + "/" + targetFolder + "/same": "same", configMap + "/" + targetFolder + "/token": "new",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(r.path(name)), 0o755))
		require.NoError(t, os.WriteFile(r.path(name), []byte(content), 0o644))
	}
	require.NoError(t, os.Symlink(targetFolder, r.path(configMap+"/..data")))
	require.NoError(t, r.dir.Create())
	var entries []*fdinfo.FileEntry
	for i, name := range open {
		entries = append(entries, &fdinfo.FileEntry{Id: new(uint32(i)), Reg: &regfile.RegFileEntry{Name: &name, Size: new(uint64(1))}})
	}
	require.NoError(t, image.Write(r.dir.Images().File("files"), image.Header{}, entries))

	r.Arrival = NewArrival(map[string]files.Tree{"root": {Root: b.Rootfs()}})
	r.Expect("main", b, r.dir)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func (r *replacement) path(name string) string { return filepath.Join(r.node, name) }

func (r *replacement) receive(n notes) error {
	var stream bytes.Buffer
	require.NoError(r, format.Write(&stream, &n))
	return r.ReadNotes("main", &stream)
}

func (r *replacement) list(dir string) []string {
	names, err := filepath.Glob(r.path(dir) + "/*")
	require.NoError(r, err)
	return names
}

func TestImagesArePointedAtTheTargetsFiles(t *testing.T) {
	same, token := "/config/"+sourceFolder+"/same", "/config/"+sourceFolder+"/token"
	r := newReplacement(t, same, token, "/shared/log", "/file")
	before := r.list(configMap)
	require.NoError(t, r.receive(notes{Version: notesVersion, Binds: []string{"/config"}, Provided: []provided{
		{Path: same, Content: []byte("same")},
		{Path: token, Content: []byte("old"), Mode: 0o640, UID: os.Getuid(), GID: os.Getgid()},
	}}))

	require.NoError(t, r.Arrange())

	_, entries, err := image.Read[fdinfo.FileEntry](r.dir.Images().File("files"))
	require.NoError(t, err)
	assert.Equal(t, "/config/"+targetFolder+"/same", entries[0].GetReg().GetName())
	standIn, err := os.ReadFile(r.path(filepath.Dir(configMap) + entries[1].GetReg().GetName()))
	require.NoError(t, err)
	assert.Equal(t, "old", string(standIn))
	assert.Nil(t, entries[2].GetReg().Size, "another pod may have written to a shared file")
	assert.NotNil(t, entries[3].GetReg().Size, "a copied file is still checked")

	require.NoError(t, r.Finish(t.Context()))
	assert.Equal(t, before, r.list(configMap))
}

func TestNotesThatDoNotFitAreRefused(t *testing.T) {
	r := newReplacement(t)
	assert.ErrorContains(t, r.receive(notes{Version: notesVersion + 1}), "version")
	assert.ErrorContains(t, r.ReadNotes("main", bytes.NewReader([]byte("junk"))), "read the notes")
	problem := errclass.Of(r.receive(notes{Version: notesVersion, Binds: []string{"/injected"}}), "")
	assert.Equal(t, errclass.UnsupportedFile, problem.Class)
	assert.Contains(t, problem.Message, "/injected")
}

func TestNotesReachNothingOutsideThePod(t *testing.T) {
	for _, name := range []string{"/../../outside/planted", "/escape/planted", "/config/../outside/private", "/shared/planted", "relative", ""} {
		r := newReplacement(t)
		require.NoError(t, os.Symlink(r.path("outside"), r.path("bundle/rootfs/escape")))
		require.NoError(t, os.WriteFile(r.path("bundle/rootfs/"+files.UnlinkedName(files.FileID{})), nil, 0o600))
		before, err := os.Stat(r.path("outside/private"))
		require.NoError(t, err)

		for _, n := range []notes{{Nameless: []nameless{{Was: name}}}, {Provided: []provided{{Path: name}}}, {Edited: map[string][]byte{name: nil}},
			{Watches: []watch{{Path: name, Digest: [32]byte{1}}}}} {
			n.Version = notesVersion
			require.NoError(t, r.receive(n))
			_ = r.Arrange() // It may refuse, or pick a harmless name.
			assert.Equal(t, []string{r.path("outside/private"), r.path("shared/log")}, append(r.list("outside"), r.list("shared")...), name)
			_ = r.Finish(t.Context())
		}

		after, err := os.Stat(r.path("outside/private"))
		require.NoError(t, err)
		assert.Equal(t, before.Sys(), after.Sys(), name)
	}
}

func TestTheDumpLeavesNoTimeInTmp(t *testing.T) {
	r := newReplacement(t)
	require.NoError(t, os.Mkdir(r.path("bundle/rootfs/tmp"), 0o755))
	was := time.Unix(0, 0)
	require.NoError(t, r.receive(notes{Version: notesVersion, Modified: map[string]time.Time{"/tmp": was}}))

	require.NoError(t, r.Arrange())
	require.NoError(t, r.Finish(t.Context()))

	info, err := os.Stat(r.path("bundle/rootfs/tmp"))
	require.NoError(t, err)
	assert.True(t, was.Equal(info.ModTime()), info.ModTime())
}
