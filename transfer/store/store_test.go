package store

import (
	"context"
	"errors"
	"flag"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "gocloud.dev/blob/s3blob"

	"drover.dev/drover/internal/errclass"
)

var writeSample = flag.Bool("write-sample", false, "write the sample of a new version of the format")

// tree is the content of each file of a folder.
type tree map[string][]byte

func noise(seed byte, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func (files tree) write(t *testing.T) string {
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	return dir
}

func treeAt(t *testing.T, dir string) tree {
	files := tree{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = os.ReadFile(filepath.Join(dir, name))
		}
		return err
	}))
	return files
}

type bucket struct {
	*testing.T
	*Store
}

func bucketAt(t *testing.T, dir string) bucket {
	s, err := Open(t.Context(), "file://"+dir)
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return bucket{t, s}
}

func unpaced(context.Context, int) error { return nil }

func unknown(string, int64, int64) bool { return false }

func refOf(id string) Ref { return Ref{Lineage: "pod", ID: id, Key: Key{id[0]}} }

// save uploads each state in turn, as a pre-copy does, and returns the bytes sent.
func (b bucket) save(ref Ref, base *Ref, states ...tree) int {
	w, err := b.NewWriter(b.Context(), ref, base)
	require.NoError(b, err)
	for _, files := range states {
		require.NoError(b, w.Upload(b.Context(), files.write(b.T), unknown, unpaced))
	}
	require.NoError(b, w.Seal(b.Context()))
	return int(w.Sent())
}

func (b bucket) load(ref Ref) (tree, error) {
	dir := b.TempDir()
	snapshot, err := b.Find(b.Context(), ref)
	if err == nil {
		err = snapshot.Download(b.Context(), dir)
	}
	return treeAt(b.T, dir), err
}

func (b bucket) requireHas(ref Ref, want tree) {
	b.Helper()
	got, err := b.load(ref)
	require.NoError(b, err)
	require.True(b, assert.ObjectsAreEqual(want, got), "snapshot %s differs", ref.ID)
}

func (b bucket) sweep(keep ...Ref) {
	require.NoError(b, b.Sweep(b.Context(), "pod", func() ([]Ref, error) { return keep, nil }))
}

func TestEachKeptSnapshotOfAChangingFolderComesBackWhole(t *testing.T) {
	for seed := range uint64(4) {
		r, b := rand.New(rand.NewPCG(seed, 0)), bucketAt(t, t.TempDir())
		files := tree{"a/memory.pages": noise(1, packBytes+999), "pass": noise(2, 300<<10), "empty": {}}
		change := func() tree {
			files = tree{"a/memory.pages": slices.Clone(files["a/memory.pages"]), "empty": {},
				"pass": slices.Insert(slices.Clone(files["pass"]), r.IntN(300<<10), noise(byte(r.Int()), r.IntN(999))...)}
			damaged := files["a/memory.pages"][r.IntN(packBytes):]
			if damaged = damaged[:r.IntN(len(damaged))]; r.IntN(2) == 0 {
				clear(damaged)
			} else {
				copy(damaged, noise(byte(r.Int()), len(damaged)))
			}
			return files
		}
		var refs []Ref
		var base *Ref
		want := map[Ref]tree{}
		for _, id := range []string{"a", "b", "c", "d"} {
			ref := refOf(id)
			b.save(ref, base, change(), change())
			refs, base, want[ref] = append(refs, ref), &ref, files
		}
		for len(refs) > 0 {
			for _, ref := range refs {
				b.requireHas(ref, want[ref])
			}
			i := r.IntN(len(refs))
			refs = slices.Delete(refs, i, i+1)
			b.sweep(refs...)
		}
		left, err := os.ReadDir(b.folder)
		require.NoError(t, err)
		require.Empty(t, left)
	}
}

func TestALaterSnapshotUploadsOnlyWhatChanged(t *testing.T) {
	const size = 8 << 20
	b, first := bucketAt(t, t.TempDir()), refOf("first")
	files := tree{"memory.pages": noise(1, size), "pass": noise(2, size)}
	whole := b.save(first, nil, files)
	for page := 0; page < size/pageBytes; page += 100 {
		files["memory.pages"][page*pageBytes]++
	}
	files["pass"] = slices.Insert(files["pass"], 10, 'x')

	assert.Less(t, b.save(refOf("second"), &first, files), whole/50)

	b.sweep(refOf("second"))
	b.requireHas(refOf("second"), files)
}

func TestASnapshotDoesWithoutWhatIsDamagedOfItsBase(t *testing.T) {
	for _, damage := range []func(path string) error{os.Remove, func(path string) error {
		object, err := os.ReadFile(path)
		require.NoError(t, err)
		object[len(object)/2]++
		return os.WriteFile(path, object, 0o600)
	}} {
		b, first, files := bucketAt(t, t.TempDir()), refOf("first"), tree{"pass": noise(1, 3*packBytes)}
		whole := b.save(first, nil, files)
		require.NoError(t, damage(filepath.Join(b.folder, "pod/first-0.pack")))

		assert.Less(t, b.save(refOf("second"), &first, files), whole/2)

		b.requireHas(refOf("second"), files)
	}
}

func TestAManifestStaysSmallForMemoryOfEqualPages(t *testing.T) {
	b, ref := bucketAt(t, t.TempDir()), refOf("a")
	files := tree{"memory.pages": slices.Repeat(noise(1, pageBytes), maxInlineExtents+1)}
	b.save(ref, nil, files)
	b.sweep(ref)

	found, err := b.Find(t.Context(), ref)
	require.NoError(t, err)
	assert.Empty(t, found.manifest.Files)
	assert.EqualValues(t, len(files["memory.pages"]), found.Bytes())
	b.requireHas(ref, files)

	require.NoError(t, os.Truncate(filepath.Join(b.folder, "pod/a.manifest"), maxManifestBytes+1))
	_, err = b.Find(t.Context(), ref)
	assert.ErrorContains(t, err, "larger than any")
}

func TestADamagedOrForeignSnapshotIsRefusedByName(t *testing.T) {
	edit := func(change func([]byte) []byte) func(bucket, string) {
		return func(b bucket, path string) {
			object, err := os.ReadFile(path)
			require.NoError(b, err)
			require.NoError(b, os.WriteFile(path, change(object), 0o600))
		}
	}
	for message, damage := range map[string]func(bucket, string){
		"altered":         edit(func(object []byte) []byte { object[len(object)/2]++; return object }),
		"cut short|bytes": edit(func(object []byte) []byte { return object[:len(object)-1] }),
		"cut short|has 0": edit(func([]byte) []byte { return nil }),
		"version 2":       edit(func(object []byte) []byte { object[len(magic)]++; return object }),
		"lacks":           func(b bucket, path string) { require.NoError(b, os.Remove(path)) },
		"another pod|written": func(b bucket, path string) {
			require.NoError(b, os.Rename(filepath.Dir(path)+"/also"+filepath.Base(path)[len("a"):], path))
		},
	} {
		for _, object := range []string{"pod/a.manifest", "pod/a-0.pack"} {
			b := bucketAt(t, t.TempDir())
			b.save(refOf("a"), nil, tree{"pass": noise(1, 9999)})
			b.save(refOf("also"), nil, tree{"pass": noise(2, 9999)}) // It has the same key.
			damage(b, filepath.Join(b.folder, object))

			_, err := b.load(refOf("a"))

			assert.Regexp(t, "^SnapshotInvalid: .*("+message+")", err, object)
		}
	}
}

func TestAuthenticatingInTurnsFindsAnyAlteredPack(t *testing.T) {
	b, ref := bucketAt(t, t.TempDir()), refOf("a")
	b.save(ref, nil, tree{"pass": noise(1, 2*packBytes+1)})
	found, err := b.Find(t.Context(), ref)
	require.NoError(t, err)
	authenticate := func() (turns int, err error) {
		for next := 0; err == nil && (turns == 0 || next != 0); turns++ {
			next, err = found.Authenticate(t.Context(), next, time.Time{})
		}
		return turns, err
	}
	turns, err := authenticate()
	require.NoError(t, err)
	require.Len(t, found.manifest.Packs, turns)

	for _, p := range found.manifest.Packs {
		path := filepath.Join(b.folder, p.Name)
		object, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, append(object[:len(object)-1:len(object)-1], ^object[len(object)-1]), 0o600))
		_, err = authenticate()
		assert.ErrorContains(t, err, "altered")
		require.NoError(t, os.WriteFile(path, object, 0o600))
	}
}

func TestAuthenticatingReadsALayoutWithoutUnpackingIt(t *testing.T) {
	b, ref := bucketAt(t, t.TempDir()), refOf("a")
	name := ref.object(layoutSuffix)
	stored, err := b.put(t.Context(), name, ref.Key, []byte("nothing that decodes"))
	require.NoError(t, err)
	found := &Snapshot{b.Store, ref, &manifest{Layout: &layoutEntry{StoredBytes: stored}}}
	_, err = found.Authenticate(t.Context(), 0, time.Time{})
	require.NoError(t, err)

	require.NoError(t, os.Truncate(filepath.Join(b.folder, name), stored-1))
	_, err = found.Authenticate(t.Context(), 0, time.Time{})
	assert.ErrorContains(t, err, "altered")
}

func TestTheBucketShowsNeitherNamesNorContent(t *testing.T) {
	b := bucketAt(t, t.TempDir())
	b.save(refOf("a"), nil, tree{"telling-name": []byte("a secret of the pod")})
	for name, object := range treeAt(t, b.folder) {
		assert.NotRegexp(t, "telling|secret", name+string(object))
	}
}

func TestAStoreThatCannotBeWrittenFailsBeforeAnyUpload(t *testing.T) {
	_, err := Open(t.Context(), "file://"+t.TempDir()+"/unmounted")
	assert.Equal(t, errclass.StoreFailed, errclass.Of(err, "").Class)

	_, err = bucketAt(t, tree{"pod": nil}.write(t)).NewWriter(t.Context(), refOf("a"), nil)
	assert.Equal(t, errclass.StoreFailed, errclass.Of(err, "").Class)
}

func TestWhatCanBeNoStoresAddressIsRefused(t *testing.T) {
	require.NoError(t, CheckURL("file:///mnt/snapshots"))
	for _, address := range []string{"/mnt/snapshots", "file://mnt/snapshots", "ftp://host", "file://key:secret@/mnt", "\x00"} {
		assert.Error(t, CheckURL(address), address)
	}
}

func TestTheStoredSampleOfVersion1Opens(t *testing.T) {
	dir, err := filepath.Abs("testdata/v1")
	require.NoError(t, err)
	first, second := refOf("first"), refOf("second")
	files := tree{"memory-1/memory.pages": slices.Concat(noise(1, pageBytes), make([]byte, 9*pageBytes), noise(1, pageBytes)), "pass-1": []byte("first")}
	later := tree{"memory-1/memory.pages": files["memory-1/memory.pages"], "pass-1": []byte("second")}
	// Its files are in a layout.
	large, equalPages := refOf("large"), tree{"memory.pages": slices.Repeat(noise(1, pageBytes), 1<<14+1)}
	if *writeSample {
		require.NoError(t, os.MkdirAll(dir, 0o755))
		bucketAt(t, dir).save(first, nil, files)
		bucketAt(t, dir).save(second, &first, later)
		bucketAt(t, dir).save(large, nil, equalPages)
	}
	b := bucketAt(t, t.TempDir())
	require.NoError(t, os.CopyFS(b.folder, os.DirFS(dir)))

	b.requireHas(first, files)
	b.requireHas(second, later)
	b.requireHas(large, equalPages)
	assert.Less(t, b.save(refOf("third"), &second, later), pageBytes, "its index is read too")
}

func TestALaterUploadReadsOnlyThePagesThatMayHaveChanged(t *testing.T) {
	const name, region = "memory" + pagesSuffix, mostBlock
	b, ref := bucketAt(t, t.TempDir()), refOf("a")
	first := slices.Concat(noise(1, 2*region), make([]byte, region), noise(2, region+pageBytes+1))
	w, err := b.NewWriter(t.Context(), ref, nil)
	require.NoError(t, err)
	require.NoError(t, w.Upload(t.Context(), tree{name: first}.write(t), unknown, unpaced))

	// All differs on disk, so the snapshot shows what was read. That is the second region, and the end, which was not whole.
	second := noise(3, 6*region)
	require.NoError(t, w.Upload(t.Context(), tree{name: second}.write(t), func(_ string, offset, _ int64) bool { return offset != region }, unpaced))
	require.NoError(t, w.Seal(t.Context()))
	want := tree{name: slices.Concat(first[:region], second[region:2*region], first[2*region:4*region], second[4*region:])}
	b.requireHas(ref, want)
	assert.Less(t, b.save(refOf("b"), &ref, want), region, "the index lacks what was not read")
}

func TestAStoreThatHangsFailsByName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := request(t.Context(), "write a block", func(context.Context) (int, error) { <-t.Context().Done(); return 0, nil })
		assert.ErrorContains(t, err, "write a block: the store did not answer within 30s")
	})
}

func TestAnS3ServerThatFailsIsNotTakenForOneThatLacksTheSnapshot(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Amz-Request-Id", "A301F")
		w.WriteHeader(http.StatusForbidden)
	}))
	defer server.Close()
	s, err := Open(t.Context(), "s3://snapshots?region=test&use_path_style=true&anonymous=true&endpoint="+server.URL)
	require.NoError(t, err)
	defer s.Close()

	_, err = s.Find(t.Context(), refOf("a"))

	assert.Regexp(t, "^StoreFailed: ", err)
	assert.Error(t, s.remove(t.Context(), "pod/a.manifest"))
}

func TestCloseDoesNotWaitForAMountThatHangs(t *testing.T) {
	dir := tree{"pod/other": nil}.write(t)
	stuck := filepath.Join(dir, "pod/a.manifest")
	require.NoError(t, syscall.Mkfifo(stuck, 0o600))
	s, err := Open(t.Context(), "file://"+dir)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()

	_, err = s.Find(ctx, refOf("a"))
	s.Close()

	assert.ErrorIs(t, err, context.DeadlineExceeded)
	writer, err := os.OpenFile(stuck, os.O_RDWR, 0) // That lets the reader go.
	require.NoError(t, errors.Join(err, writer.Close()))
}
