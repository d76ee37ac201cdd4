package proc

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestATaskReadsAsItDoesToTheLibrary(t *testing.T) {
	program, err := exec.LookPath("sleep")
	require.NoError(t, err)
	awkward := filepath.Join(t.TempDir(), "a) S 1 (b")
	require.NoError(t, os.Symlink(program, awkward))
	child := &exec.Cmd{Path: awkward, Args: []string{"sleep", "1000"}, SysProcAttr: &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}}
	require.NoError(t, child.Start())
	defer func() { _ = child.Process.Kill() }()
	pid := child.Process.Pid
	require.NoError(t, unix.Kill(pid, unix.SIGSTOP))
	_, err = unix.Wait4(pid, nil, unix.WUNTRACED, nil)
	require.NoError(t, err)

	task, err := procfs.NewProc(pid)
	require.NoError(t, err)
	want, err := task.Stat()
	require.NoError(t, err)
	for _, read := range []func(int) (Stat, error){StatOf, StatOfThread} {
		got, err := read(pid)
		require.NoError(t, err)
		assert.Equal(t, Stat{
			PID: pid, PPID: os.Getpid(), Session: want.Session, TTY: want.TTY, TPGID: want.TPGID, Comm: "a) S 1 (b", State: "T",
			UTime: int(want.UTime), STime: int(want.STime), NumThreads: 1, ExitSignal: int(unix.SIGCHLD), Processor: int(want.Processor),
			Flags: uint64(want.Flags), Starttime: want.Starttime, VSize: uint64(want.VSize), StartStack: want.StartStack,
		}, got)
	}
	wantStatus, err := task.NewStatus()
	require.NoError(t, err)
	status, err := StatusOf(pid)
	require.NoError(t, err)
	assert.Equal(t, 1, status.InnerID())
	assert.Equal(t, "a) S 1 (b", status.Field("Name"))
	assert.Equal(t, wantStatus.VmSize+wantStatus.VmStk, status.Bytes("VmSize", "VmStk"))

	require.NoError(t, child.Process.Kill())
	_ = child.Wait()
	_, statErr := StatOf(pid)
	_, statusErr := StatusOf(pid)
	assert.True(t, Gone(statErr) && Gone(statusErr))
}
