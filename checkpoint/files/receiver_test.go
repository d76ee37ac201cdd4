package files

import (
	"bytes"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var firstPass = header{Version: streamVersion, Pass: 1}

func craft(t testing.TB, h header, records ...record) []byte {
	var stream bytes.Buffer
	out := newEncoder()
	out.start(&stream, h)
	for _, r := range records {
		if r.Op == opWrite && r.Length >= 0 {
			out.putData(r.Offset, make([]byte, r.Length))
		} else {
			out.put(r)
		}
	}
	require.NoError(t, out.finish())
	return stream.Bytes()
}

type limits struct {
	bytes   int64
	entries int
}

var usual = limits{maxStreamBytes, maxEntries}

func limitedReceiver(t *testing.T, root string, most limits) *Receiver {
	r, err := NewReceiver(root)
	require.NoError(t, err)
	r.in.maxBytes, r.maxEntries = most.bytes, most.entries
	return r
}

func receive(t *testing.T, root string, most limits, stream []byte) error {
	r := limitedReceiver(t, root, most)
	defer func() { require.NoError(t, r.Close()) }()
	return r.Receive(t.Context(), bytes.NewReader(stream))
}

// trapped makes a root with ways out of it, which all lead to outside.
func trapped(t testing.TB) (root, outside string) {
	dir := tmpfs(t)
	root, outside = dir+"/root", dir+"/outside"
	write(t, outside+"/file", []byte("precious"))
	write(t, root+"/bound-file", nil)
	require.NoError(t, os.Mkdir(root+"/bound", 0o755))
	mount(t, outside, root+"/bound", "", unix.MS_BIND, "")
	mount(t, outside+"/file", root+"/bound-file", "", unix.MS_BIND, "")
	require.NoError(t, os.Symlink("../outside", root+"/link"))
	require.NoError(t, os.Symlink(outside+"/file", root+"/file-link"))
	require.NoError(t, unix.Mkfifo(root+"/fifo", 0o600))
	require.NoError(t, unix.Mknod(root+"/null", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	return root, outside
}

func createFile(path string) record { return record{Op: opCreate, Path: path, Format: unix.S_IFREG} }

func TestBadStreamsAreRefused(t *testing.T) {
	choose := func(path string, format uint32) record { return record{Op: opSelect, Path: path, Format: format} }
	withXattr := func(name, value string) record {
		return record{Op: opMetadata, Metadata: &metadata{Xattrs: []xattr{{name, value}}}}
	}
	data := record{Op: opWrite, Length: 1}
	for name, test := range map[string]struct {
		records []record
		want    error
	}{
		"parent path":            {[]record{createFile("../outside/file")}, ErrInvalidStream},
		"absolute path":          {[]record{createFile("/proc/self/missing")}, ErrInvalidStream},
		"long path":              {[]record{createFile(strings.Repeat("a/", 4096) + "a")}, ErrInvalidStream},
		"remove the root":        {[]record{{Op: opRemove, Path: "."}}, ErrInvalidStream},
		"replace the root":       {[]record{createFile(".")}, ErrInvalidStream},
		"link to a parent path":  {[]record{{Op: opLink, Path: "x", Target: "../outside/file"}}, ErrInvalidStream},
		"create through symlink": {[]record{createFile("link/file")}, unix.ENOTDIR},
		"remove through symlink": {[]record{{Op: opRemove, Path: "link/file"}}, unix.ENOTDIR},
		"stash through symlink":  {[]record{{Op: opStash, Path: "link/file", Slot: 1}}, unix.ENOTDIR},
		"link through symlink":   {[]record{{Op: opLink, Path: "x", Target: "link/file"}}, unix.ELOOP},
		"write to symlink":       {[]record{choose("file-link", unix.S_IFLNK), data}, ErrInvalidStream},
		"symlink as a file":      {[]record{choose("file-link", unix.S_IFREG), data}, ErrInvalidStream},
		"create in a mount":      {[]record{createFile("bound/file")}, unix.EXDEV},
		"create over a mount":    {[]record{createFile("bound-file")}, unix.EXDEV},
		"select a mount":         {[]record{choose("bound-file", unix.S_IFREG), data}, unix.EXDEV},
		"remove a mount":         {[]record{{Op: opRemove, Path: "bound"}}, unix.EXDEV},
		"write to a FIFO":        {[]record{choose("fifo", unix.S_IFIFO), data}, ErrInvalidStream},
		"create a device":        {[]record{{Op: opCreate, Path: "x", Format: unix.S_IFBLK}}, ErrInvalidStream},
		"select a device":        {[]record{choose("null", unix.S_IFCHR)}, ErrInvalidStream},
		"link to a device":       {[]record{{Op: opLink, Path: "x", Target: "null"}}, ErrInvalidStream},
		"overlay attribute":      {[]record{createFile("x"), withXattr("trusted.overlay.redirect", "/a")}, ErrInvalidStream},
		"SELinux label":          {[]record{createFile("x"), withXattr("security.selinux", "a")}, ErrInvalidStream},
		"huge record":            {[]record{createFile("x"), withXattr("user.a", strings.Repeat("a", maxRecordBytes))}, ErrInvalidStream},
		"huge write":             {[]record{createFile("x"), {Op: opWrite, Length: blockSize + 1}}, ErrInvalidStream},
		"negative length":        {[]record{createFile("x"), {Op: opWrite, Length: -1}}, ErrInvalidStream},
		"offset overflow":        {[]record{createFile("x"), {Op: opWrite, Offset: math.MaxInt64, Length: 1}}, ErrInvalidStream},
		"nothing selected":       {[]record{withXattr("user.a", "")}, ErrInvalidStream},
		"nothing stashed":        {[]record{{Op: opUnstash, Path: "x", Slot: 1}}, ErrInvalidStream},
		"no metadata":            {[]record{createFile("x"), {Op: opMetadata}}, ErrInvalidStream},
		"unknown operation":      {[]record{{Op: 99}}, ErrInvalidStream},
	} {
		t.Run(name, func(t *testing.T) {
			root, outside := trapped(t)
			before := describe(t, outside)
			require.ErrorIs(t, receive(t, root, usual, craft(t, firstPass, test.records...)), test.want)
			require.Equal(t, before, describe(t, outside))
			entries, err := os.ReadDir(root)
			require.NoError(t, err)
			require.False(t, strings.HasPrefix(entries[0].Name(), "."), "the stash is left behind")
		})
	}
}

func symlinkEdits() []record {
	change := record{Op: opMetadata, Metadata: &metadata{Permissions: 0o4777, UID: 7, Xattrs: []xattr{{"trusted.a", "b"}}}}
	return []record{
		{Op: opSelect, Path: "file-link", Format: unix.S_IFLNK}, change,
		{Op: opLink, Path: "second", Target: "file-link"},
		createFile("second"), {Op: opWrite, Length: 9}, change,
		{Op: opCreate, Path: "link", Format: unix.S_IFDIR}, change,
		{Op: opStash, Path: "second", Slot: 1}, {Op: opUnstash, Path: "link/x", Slot: 1},
		{Op: opCreate, Path: ".", Format: unix.S_IFDIR},
	}
}

func TestChangesToASymlinkStayOnIt(t *testing.T) {
	root, outside := trapped(t)
	before := describe(t, outside)
	require.NoError(t, receive(t, root, usual, craft(t, firstPass, symlinkEdits()...)))
	require.Equal(t, before, describe(t, outside))
}

func TestPassesMustBeWholeAndInOrder(t *testing.T) {
	root := tmpfs(t)
	stream := craft(t, firstPass, createFile("x"), record{Op: opWrite, Length: 10})
	for length := range stream {
		require.ErrorIs(t, receive(t, root, usual, stream[:length]), io.ErrUnexpectedEOF, "cut at %d", length)
	}
	require.ErrorContains(t, receive(t, root, usual, craft(t, header{Version: 2, Pass: 1})), "version 2")

	r, err := NewReceiver(root)
	require.NoError(t, err)
	require.NoError(t, r.Receive(t.Context(), bytes.NewReader(stream)))
	require.ErrorContains(t, r.Receive(t.Context(), bytes.NewReader(stream)), "pass 1 in place of pass 2")
	third := craft(t, header{Version: streamVersion, Pass: 3})
	require.ErrorContains(t, r.Receive(t.Context(), bytes.NewReader(third)), "no more passes")
	require.NoError(t, r.Close())
	require.ErrorIs(t, r.Receive(t.Context(), bytes.NewReader(third)), fs.ErrClosed)
}

func TestLimitsHoldForEachPass(t *testing.T) {
	pass := func(number int, more ...record) []byte {
		return craft(t, header{Version: streamVersion, Pass: number}, append(more, createFile("x"), record{Op: opWrite, Length: 5000})...)
	}
	for _, most := range []limits{{int64(len(pass(1))), maxEntries}, {maxStreamBytes, 1}} {
		r := limitedReceiver(t, t.TempDir(), most)
		require.NoError(t, r.Receive(t.Context(), bytes.NewReader(pass(1))))
		require.NoError(t, r.Receive(t.Context(), bytes.NewReader(pass(2))))
		require.ErrorIs(t, r.Receive(t.Context(), bytes.NewReader(pass(3, createFile("y")))), ErrLimit)
		require.NoError(t, r.Close())
	}
}

func FuzzReceive(f *testing.F) {
	f.Add(craft(f, firstPass, symlinkEdits()...))
	f.Add(craft(f, firstPass, createFile("link/file")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		root, outside := trapped(t)
		before := describe(t, outside)
		_ = receive(t, root, limits{1 << 20, 100}, stream)
		require.Equal(t, before, describe(t, outside))
	})
}
