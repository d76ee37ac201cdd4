package files

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	bigFile = 32 * blockSize
	// framing is more than a small pass takes without any content.
	framing = 2048
)

func overwrite(t testing.TB, path string, offset int64, data string) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = f.WriteAt([]byte(data), offset)
	require.NoError(t, err)
	require.NoError(t, f.Close())
}

func TestOnlyChangesAreSent(t *testing.T) {
	from := t.TempDir()
	write(t, from+"/dir/big", noise(1, bigFile))
	m := newMove(t, Tree{Root: from}, t.TempDir())
	estimate, err := Measure(t.Context(), Tree{Root: from}, &Tally{})
	require.NoError(t, err)
	require.InDelta(t, m.pass(PassOptions{}).Bytes, estimate, framing)

	overwrite(t, from+"/dir/big", 5*blockSize+7, "x")
	require.InDelta(t, blockSize, m.finish().Bytes, framing, "one block")

	require.NoError(t, os.Rename(from+"/dir", from+"/moved"))
	require.NoError(t, os.Rename(from+"/moved/big", from+"/moved/big.1"))
	require.NoError(t, os.Link(from+"/moved/big.1", from+"/link"))
	require.Less(t, m.finish().Bytes, int64(framing), "renames and links carry no content")

	require.NoError(t, os.Truncate(from+"/link", 1<<40))
	require.Less(t, m.finish().Bytes, int64(framing), "nor do holes")
}

func TestHeapDoesNotGrowWithContent(t *testing.T) {
	const size = 32 << 20
	from := t.TempDir()
	write(t, from+"/big", make([]byte, size))
	m := newMove(t, Tree{Root: from}, t.TempDir())
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	rd, w := io.Pipe()
	go func() {
		err := m.sender.Send(t.Context(), w, PassOptions{Final: true})
		w.CloseWithError(err)
	}()
	require.NoError(t, m.receiver.Receive(t.Context(), rd))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(size/16))
}

// mapShared maps a file and names it as a caller does, from /proc.
func mapShared(t *testing.T, path string) ([]byte, FileID) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	data, err := unix.Mmap(int(f.Fd()), 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	require.NoError(t, f.Close())
	start := uintptr(unsafe.Pointer(&data[0]))
	return data, idOf(t, fmt.Sprintf("/proc/self/map_files/%x-%x", start, start+uintptr(len(data))))
}

func TestWritesThroughAMappingArrive(t *testing.T) {
	image := tmpfs(t) // layers on two file systems give an overlay its oddest device numbers
	write(t, image+"/db", noise(1, bigFile))
	volume := t.TempDir()
	write(t, volume+"/db", noise(1, bigFile))
	for name, m := range map[string]*move{
		"volume":   newMove(t, Tree{Root: volume}, t.TempDir()),
		"overlay":  newMove(t, container(t, image, plainOverlay), container(t, image, plainOverlay).Root),
		"metacopy": newMove(t, container(t, image, fullOverlay), container(t, image, fullOverlay).Root),
	} {
		t.Run(name, func(t *testing.T) {
			m.t = t
			data, id := mapShared(t, m.from+"/db")
			data[0]++
			settle(t)
			m.pass(PassOptions{Mapped: []FileID{id}})
			data[1]++
			require.InDelta(t, blockSize, m.finish(id).Bytes, framing)

			data[2]++
			require.NoError(t, unix.Munmap(data))
			require.Equal(t, 1, m.finish().Entries, "it was still mapped during the pass before")
		})
	}
}

func TestMappingThatCameAndWentOnTmpfsArrives(t *testing.T) {
	from := tmpfs(t)
	write(t, from+"/shm", noise(1, blockSize))
	m := newMove(t, Tree{Root: from}, tmpfs(t))
	settle(t)
	m.pass(PassOptions{})

	data, _ := mapShared(t, from+"/shm")
	data[0] = bytes.Clone(data)[0] + 1 // after a read fault, a write sets no time
	require.NoError(t, unix.Munmap(data))
	require.Equal(t, 1, m.finish().Entries)
}

func TestRecentTimesAreNotTrusted(t *testing.T) {
	from := t.TempDir()
	write(t, from+"/db", noise(1, blockSize))
	m := newMove(t, Tree{Root: from}, t.TempDir())
	listed := Now()
	data, _ := mapShared(t, from+"/db")
	data[0]++
	settle(t)
	m.pass(PassOptions{MappedAt: listed})

	data[1]++ // the page is already dirty, so the times stay
	require.NoError(t, unix.Munmap(data))
	require.Equal(t, 1, m.finish().Entries)
}

func TestBindMountsOfTheTargetStayAttached(t *testing.T) {
	from, to, pod := t.TempDir(), t.TempDir(), t.TempDir()
	write(t, from+"/sub/data", []byte("data"))
	write(t, from+"/file", []byte("first"))
	write(t, to+"/sub/stray/deep", nil)
	write(t, to+"/file", []byte("made by the kubelet"))
	write(t, pod+"/file", nil)
	require.NoError(t, os.Mkdir(pod+"/sub", 0o755))
	mount(t, to+"/sub", pod+"/sub", "", unix.MS_BIND, "")
	mount(t, to+"/file", pod+"/file", "", unix.MS_BIND, "")

	m := newMove(t, Tree{Root: from}, to)
	m.pass(PassOptions{})
	write(t, from+"/new", []byte("second"))
	require.NoError(t, os.Rename(from+"/new", from+"/file"))
	m.finish()
	require.Equal(t, describe(t, from+"/sub"), describe(t, pod+"/sub"))
	require.Equal(t, describe(t, from+"/file"), describe(t, pod+"/file"))
}

func TestMountsAreNotEntered(t *testing.T) {
	from, to, other := t.TempDir(), t.TempDir(), t.TempDir()
	write(t, other+"/precious", []byte("precious"))
	before := describe(t, other)
	for _, point := range []string{from + "/source-only", to + "/stray/target-only"} {
		require.NoError(t, os.MkdirAll(point, 0o755))
		mount(t, other, point, "", unix.MS_BIND, "")
	}
	m := newMove(t, Tree{Root: from}, to)
	m.pass(PassOptions{Final: true})
	require.NoDirExists(t, to+"/source-only")
	require.Equal(t, before, describe(t, other))
}

func TestUnchangedImageFilesAreNotSent(t *testing.T) {
	image := t.TempDir()
	for _, name := range []string{"usr/lib/big", "usr/lib/chmod", "usr/lib/deleted", "var/emptied/big"} {
		write(t, filepath.Join(image, name), noise(1, bigFile))
	}
	from := container(t, image, fullOverlay)
	write(t, from.Root+"/usr/lib/new", []byte("new"))
	require.NoError(t, os.Chmod(from.Root+"/usr/lib/chmod", 0o600))
	require.NoError(t, os.Remove(from.Root+"/usr/lib/deleted"))
	require.NoError(t, os.RemoveAll(from.Root+"/var/emptied"))
	require.NoError(t, os.Mkdir(from.Root+"/var/emptied", 0o700))
	for range 2 {
		to := container(t, image, fullOverlay)
		require.Less(t, newMove(t, from, to.Root).finish().Bytes, int64(framing))
		require.NoFileExists(t, to.Upper+"/usr/lib/big")
		from = to
	}
}

func TestImageHardLinksAndRenamedDirectoriesArrive(t *testing.T) {
	for _, options := range []string{plainOverlay, fullOverlay} {
		image := t.TempDir()
		write(t, image+"/bin/tool", []byte("tool"))
		write(t, image+"/etc/deep/file", []byte("file"))
		for _, name := range []string{"/bin/written", "/bin/chmod", "/bin/same"} {
			require.NoError(t, os.Link(image+"/bin/tool", image+name))
		}
		from := container(t, image, fullOverlay)
		m := newMove(t, from, container(t, image, options).Root)
		overwrite(t, from.Root+"/etc/deep/file", 0, "x")
		m.pass(PassOptions{})
		overwrite(t, from.Root+"/bin/written", 0, "x")
		require.NoError(t, os.Chmod(from.Root+"/bin/chmod", 0o600))
		require.NoError(t, os.Rename(from.Root+"/etc", from.Root+"/bin/etc"))
		m.finish()
	}
}

func TestOverlayTreeRefusesOtherRoots(t *testing.T) {
	image := t.TempDir()
	write(t, image+"/dir/file", nil)
	for _, root := range []string{image, tmpfs(t), container(t, image, plainOverlay).Root + "/dir"} {
		_, err := OverlayTree(root)
		require.Equal(t, &NotOverlayError{Root: root}, err)
	}
}

func TestWhatCannotBeCarriedIsNamed(t *testing.T) {
	device := t.TempDir()
	require.NoError(t, unix.Mknod(device+"/null", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	deep := t.TempDir()
	root, err := os.OpenRoot(deep)
	require.NoError(t, err)
	long := strings.Repeat(strings.Repeat("x", 250)+"/", 16) + strings.Repeat("y", 250)
	require.NoError(t, root.MkdirAll(long, 0o755))
	require.NoError(t, root.Close())

	for dir, path := range map[string]string{device: "null", deep: long} {
		_, measureErr := Measure(t.Context(), Tree{Root: dir}, &Tally{})
		sendErr := NewSender(Tree{Root: dir}).Send(t.Context(), io.Discard, PassOptions{})
		for _, err := range []error{measureErr, sendErr} {
			var unsupported *UnsupportedError
			require.ErrorAs(t, err, &unsupported)
			require.Equal(t, path, unsupported.Path)
		}
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestEntriesSwappedAfterTheScanAreNotFollowed(t *testing.T) {
	from, outside := t.TempDir(), t.TempDir()
	write(t, outside+"/file", []byte("secret"))
	write(t, from+"/a", noise(1, bigFile)) // fills the buffer before the others are read
	for _, name := range []string{"/dir/file", "/fifo", "/link"} {
		write(t, from+name, []byte("public"))
	}
	m := newMove(t, Tree{Root: from}, t.TempDir())
	var stream bytes.Buffer
	err := m.sender.Send(t.Context(), writerFunc(func(p []byte) (int, error) {
		if stream.Len() == 0 {
			for _, name := range []string{"/dir", "/fifo", "/link"} {
				require.NoError(t, os.RemoveAll(from+name))
			}
			require.NoError(t, os.Symlink(outside, from+"/dir"))
			require.NoError(t, unix.Mkfifo(from+"/fifo", 0o600))
			require.NoError(t, os.Symlink(outside+"/file", from+"/link"))
		}
		return stream.Write(p)
	}), PassOptions{})
	require.NoError(t, err)
	require.False(t, bytes.Contains(stream.Bytes(), []byte("secret")))
	require.NoError(t, m.receiver.Receive(t.Context(), &stream))
	m.finish()
}

func TestFailedPassEndsTheSender(t *testing.T) {
	s := NewSender(Tree{Root: t.TempDir()})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := s.Send(ctx, io.Discard, PassOptions{})
	require.ErrorIs(t, err, context.Canceled)

	err = s.Send(t.Context(), writerFunc(func([]byte) (int, error) { return 0, io.ErrClosedPipe }), PassOptions{})
	require.ErrorIs(t, err, io.ErrClosedPipe)
	err = s.Send(t.Context(), io.Discard, PassOptions{})
	require.ErrorContains(t, err, "an earlier pass failed")
}
