package sleepers

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// missingPage returns the address of a page whose readers wait until supply is called.
func missingPage(t *testing.T) (address uintptr, supply func()) {
	const api, register, version, missing = 0xc018aa3f, 0xc020aa00, 0xaa, 1
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	address = uintptr(unsafe.Pointer(&page[0]))
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0)
	require.Zero(t, errno)
	for _, step := range []struct {
		request  uintptr
		argument *[4]uint64
	}{{api, &[4]uint64{version}}, {register, &[4]uint64{uint64(address), uint64(len(page)), missing}}} {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, step.request, uintptr(unsafe.Pointer(step.argument)))
		require.Zero(t, errno)
	}
	return address, func() { _ = unix.Close(int(fd)) }
}

// The loader looks at such threads, and is the one that would have to supply the page.
func TestATimeoutThatIsNotLoadedYetIsNotWaitedFor(t *testing.T) {
	timeout, supply := missingPage(t)
	defer supply()
	sleeper := make(chan int)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		sleeper <- unix.Gettid()
		_, _, _ = unix.Syscall(unix.SYS_NANOSLEEP, timeout, 0, 0)
	}()
	tid := <-sleeper
	require.Eventually(t, func() bool { c, waits := currentCall(tid); return waits && c.number == unix.SYS_NANOSLEEP }, time.Minute, time.Millisecond)

	approached := make(chan Sleeper, 1)
	go func() { approached <- Find(nil).Approach(tid) }()
	select {
	case s := <-approached:
		assert.Nil(t, s.nap, "its wait has not begun")
	case <-time.After(10 * time.Second):
		t.Fatal("it waits for the page")
	}
}

func TestASleepIsKnownAfterItsProcessWasStoppedAndContinued(t *testing.T) {
	sleeper := exec.CommandContext(t.Context(), "sleep", "999")
	require.NoError(t, sleeper.Start())
	pid := sleeper.Process.Pid
	awaitCall := func(number uint64, state string) {
		require.Eventually(t, func() bool {
			c, waits := currentCall(pid)
			status, _ := proc.StatusOf(pid)
			return waits && c.number == number && strings.HasPrefix(status.Field("State"), state)
		}, time.Minute, time.Millisecond)
	}
	awaitCall(unix.SYS_CLOCK_NANOSLEEP, "S")
	require.NoError(t, unix.Kill(pid, unix.SIGSTOP))
	awaitCall(unix.SYS_CLOCK_NANOSLEEP, "T")
	require.NoError(t, unix.Kill(pid, unix.SIGCONT))
	awaitCall(unix.SYS_RESTART_SYSCALL, "S")

	nap := Find([]int{pid}).naps[pid]

	require.NotNil(t, nap)
	assert.EqualValues(t, unix.SYS_CLOCK_NANOSLEEP, nap.number)
}
