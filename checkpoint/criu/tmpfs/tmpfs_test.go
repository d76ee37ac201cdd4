package tmpfs

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func shell(t *testing.T, dir, script string) string {
	command := exec.Command("sh", "-ec", script)
	command.Dir = dir
	output, err := command.Output()
	require.NoError(t, err)
	return string(output)
}

const (
	everyKind = `mkdir -p sticky/empty; echo text >sticky/file; ln sticky/file second; ln -s /nowhere link; echo odd >"$(printf 'not \377 UTF-8')"
		mknod null c 1 3; mknod disk b 259 70000; mkfifo fifo; truncate -s 9M sparse; echo end >>sparse
		chown -h 1234:70000 second link fifo; chmod 6751 second; chmod 1777 sticky; chmod 751 .; find . -exec touch -h -d 2001-02-03 {} +`
	describe = `find . ! -type l -exec stat -c '%n %A %u:%g %h %t,%T %Y' {} + | sort; stat -c '%N %u:%g' link; find . -type f -exec sha256sum {} + | sort
		test "$(stat -c %b sparse)" -lt 100`
)

func TestEveryKindOfFileComesBack(t *testing.T) {
	source := t.TempDir()
	shell(t, source, everyKind)
	open, err := os.Open(source)
	require.NoError(t, err)
	defer open.Close()
	var own bytes.Buffer
	require.NoError(t, Pack(&own, fmt.Sprint("/proc/self/fd/", open.Fd())))

	for writer, archive := range map[string][]byte{
		"Pack":    own.Bytes(),
		"GNU tar": []byte(shell(t, source, "tar --create --gzip --sparse --numeric-owner .")),
	} {
		target := t.TempDir()
		require.NoError(t, Unpack(bytes.NewReader(archive), target), writer)
		assert.Equal(t, shell(t, source, describe), shell(t, target, describe), writer)
		assert.Error(t, Unpack(bytes.NewReader(archive[:len(archive)/2]), t.TempDir()), writer)
	}
}

func TestNothingIsMadeOutsideTheFolder(t *testing.T) {
	outside := t.TempDir()
	for _, kind := range []byte{tar.TypeReg, tar.TypeDir, tar.TypeFifo} {
		var archive bytes.Buffer
		compressed := gzip.NewWriter(&archive)
		out := tar.NewWriter(compressed)
		require.NoError(t, out.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "link", Linkname: outside}))
		require.NoError(t, out.WriteHeader(&tar.Header{Typeflag: kind, Name: "link/made"}))
		require.NoError(t, out.Close())
		require.NoError(t, compressed.Close())

		assert.ErrorContains(t, Unpack(&archive, t.TempDir()), "link/made")
		assert.NoFileExists(t, filepath.Join(outside, "made"))
		assert.NoDirExists(t, filepath.Join(outside, "made"))
	}
}
