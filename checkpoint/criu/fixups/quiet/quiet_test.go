package quiet

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/checkpoint-restore/go-criu/v7/rpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

// heard returns the one request that CRIU would find.
func heard(t *testing.T, sent *rpc.CriuReq) *rpc.CriuReq {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	defer func() { _, _ = unix.Close(pair[0]), unix.Close(pair[1]) }()
	data, err := proto.Marshal(sent)
	require.NoError(t, err)
	_, err = unix.Write(pair[1], data)
	require.NoError(t, err)

	require.NoError(t, Request(pair[0]))

	size, err := unix.Read(pair[0], data)
	require.NoError(t, err)
	request := &rpc.CriuReq{}
	require.NoError(t, proto.Unmarshal(data[:size], request))
	_, err = unix.Read(pair[0], data)
	require.ErrorIs(t, err, unix.EAGAIN, "there is a second request")
	return request
}

func TestOnlyTheLogLevelChangesUnlessTheFolderIsExempt(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "main/images"), 0o700))
	images, err := os.Open(filepath.Join(dir, "main/images"))
	require.NoError(t, err)
	defer func() { _ = images.Close() }()
	dump := func(level int32) *rpc.CriuReq {
		return &rpc.CriuReq{Type: rpc.CriuReqType_DUMP.Enum(), Opts: &rpc.CriuOpts{
			// The pid has the bytes of the level's tag and value.
			ImagesDirFd: new(int32(images.Fd())), Pid: new(int32(4<<7 | levelTag)), LeaveRunning: new(true), LogLevel: &level,
			LogFile: new("dump.log"), Root: new(dir + dir + dir),
		}}
	}
	assert.True(t, proto.Equal(dump(warnings), heard(t, dump(4))))

	version := &rpc.CriuReq{Type: rpc.CriuReqType_VERSION.Enum()}
	assert.True(t, proto.Equal(version, heard(t, version)))

	require.NoError(t, Exempt(dir))
	assert.True(t, proto.Equal(dump(4), heard(t, dump(4))))
}
