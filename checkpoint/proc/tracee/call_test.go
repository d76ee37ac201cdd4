package tracee

import (
	"io"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestABorrowedProcessMakesCallsAndRunsOn(t *testing.T) {
	cat := exec.CommandContext(t.Context(), "cat")
	in, err := cat.StdinPipe()
	require.NoError(t, err)
	out, err := cat.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cat.Start())
	echo := func() {
		_, err := io.WriteString(in, "x")
		require.NoError(t, err)
		_, err = io.ReadFull(out, make([]byte, 1))
		require.NoError(t, err)
	}
	echo()
	pid := cat.Process.Pid

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.NoError(t, ptrace(unix.PTRACE_SEIZE, pid, 0, unix.PTRACE_O_TRACESYSGOOD))
	require.NoError(t, unix.PtraceInterrupt(pid))
	_, err = awaitStop(pid)
	require.NoError(t, err)
	require.NoError(t, Borrow(pid, func(g *Guest) error {
		_, err := g.Call(unix.SYS_CLOSE, 999)
		assert.Equal(t, unix.EBADF, err)
		own, err := g.Call(unix.SYS_GETPID)
		assert.EqualValues(t, pid, own)
		return err
	}))
	require.NoError(t, unix.PtraceDetach(pid))

	echo()
	require.NoError(t, in.Close())
	require.NoError(t, cat.Wait())
}
