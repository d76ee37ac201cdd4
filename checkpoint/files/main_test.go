package files

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// TestMain runs the tests in a private mount namespace, which takes their
// mounts with it however they end.
func TestMain(m *testing.M) {
	const marker = "DROVER_TEST_OWN_MOUNTS"
	if os.Getenv(marker) != "" {
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), marker+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "tests in a mount namespace:", err)
		os.Exit(1)
	}
}

func mount(t testing.TB, source, point, fsType string, flags uintptr, options string) {
	t.Helper()
	require.NoError(t, unix.Mount(source, point, fsType, flags, options))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(point, 0), "a descriptor may have leaked") })
}

func tmpfs(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	mount(t, "tmpfs", dir, "tmpfs", 0, "")
	return dir
}

// container mounts a fresh overlay of image.
func container(t testing.TB, image, options string) Tree {
	t.Helper()
	dir := t.TempDir()
	root, upper, work := dir+"/root", dir+"/up per", dir+"/work"
	for _, d := range []string{root, upper, work} {
		require.NoError(t, os.Mkdir(d, 0o755))
	}
	mount(t, "overlay", root, "overlay", 0,
		fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off,volatile,%s", image, upper, work, options))
	tree, err := OverlayTree(root)
	require.NoError(t, err)
	require.Equal(t, Tree{Root: root, Upper: upper}, tree)
	return tree
}

func write(t testing.TB, path string, content []byte) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, content, 0o644))
}

func idOf(t testing.TB, path string) FileID {
	t.Helper()
	var st unix.Stat_t
	require.NoError(t, unix.Stat(path, &st))
	return FileID{Device: st.Dev, Inode: st.Ino}
}

// move joins a Sender and a Receiver.
type move struct {
	t        testing.TB
	from, to string
	sender   *Sender
	receiver *Receiver
}

func newMove(t testing.TB, from Tree, to string) *move {
	t.Helper()
	r, err := NewReceiver(to)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return &move{t: t, from: from.Root, to: to, sender: NewSender(from), receiver: r}
}

// stats describes one pass.
type stats struct {
	Bytes   int64 // the length of the stream
	Entries int   // how many files were created, changed, moved or removed
}

func (m *move) pass(opts PassOptions) stats {
	m.t.Helper()
	var stream bytes.Buffer
	require.NoError(m.t, m.sender.Send(m.t.Context(), &stream, opts))
	sent := stats{int64(stream.Len()), countEntries(m.t, stream.Bytes())}
	require.NoError(m.t, m.receiver.Receive(m.t.Context(), &stream))
	return sent
}

func countEntries(t testing.TB, stream []byte) (entries int) {
	in := newDecoder()
	_, err := in.start(bytes.NewReader(stream))
	require.NoError(t, err)
	for buf := make([]byte, blockSize); ; {
		r, err := in.record()
		require.NoError(t, err)
		switch r.Op {
		case opEnd:
			return entries
		case opWrite:
			require.NoError(t, in.data(buf[:r.Length]))
		case opRemove, opUnstash, opLink, opMetadata:
			entries++
		}
	}
}

// finish runs the final pass and checks that the trees are equal.
func (m *move) finish(mapped ...FileID) stats {
	m.t.Helper()
	sent := m.pass(PassOptions{Final: true, Mapped: mapped})
	require.Equal(m.t, describe(m.t, m.from), describe(m.t, m.to))
	return sent
}

// describe prints all that must arrive, a line for each name. It shares no code
// with the package.
func describe(t testing.TB, root string) string {
	t.Helper()
	var out strings.Builder
	firstName := map[FileID]string{}
	require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		require.NoError(t, err)
		name := strings.TrimPrefix(path, root)
		var st unix.Stat_t
		require.NoError(t, unix.Lstat(path, &st))
		fmt.Fprintf(&out, "%q %o %d:%d %v %q", name, st.Mode, st.Uid, st.Gid, st.Mtim, describeXattrs(t, path))
		if id := (FileID{st.Dev, st.Ino}); st.Mode&unix.S_IFMT != unix.S_IFDIR {
			if firstName[id] == "" {
				firstName[id] = name
			}
			fmt.Fprintf(&out, " =%q", firstName[id])
		}
		switch st.Mode & unix.S_IFMT {
		case unix.S_IFLNK:
			target, err := os.Readlink(path)
			require.NoError(t, err)
			fmt.Fprintf(&out, " -> %q", target)
		case unix.S_IFREG:
			fmt.Fprintf(&out, " size %d %s", st.Size, describeExtents(t, path))
		}
		out.WriteByte('\n')
		return nil
	}))
	return out.String()
}

func describeXattrs(t testing.TB, path string) []string {
	buf := make([]byte, 4096)
	n, err := unix.Llistxattr(path, buf)
	require.NoError(t, err)
	var attrs []string
	for name := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if name != "" {
			n, err := unix.Lgetxattr(path, name, buf)
			require.NoError(t, err)
			attrs = append(attrs, name+"="+string(buf[:n]))
		}
	}
	slices.Sort(attrs)
	return attrs
}

func describeExtents(t testing.TB, path string) []string {
	f, err := os.Open(path)
	require.NoError(t, err)
	defer func() { require.NoError(t, f.Close()) }()
	var extents []string
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents
		}
		require.NoError(t, err)
		end, err = f.Seek(start, unix.SEEK_HOLE)
		require.NoError(t, err)
		data := make([]byte, end-start)
		_, err = f.ReadAt(data, start)
		require.NoError(t, err)
		extents = append(extents, fmt.Sprintf("%d-%d:%.6x", start, end, sha256.Sum256(data)))
	}
}
