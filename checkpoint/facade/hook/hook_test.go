package hook

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

func TestTheObjectIsOfTheseSources(t *testing.T) {
	sources, err := filepath.Glob("bpf/*.[ch]")
	require.NoError(t, err)
	sum := sha256.New()
	for _, source := range sources {
		text, err := os.ReadFile(source)
		require.NoError(t, err)
		sum.Write(text)
	}
	require.True(t, bytes.Contains(object, fmt.Appendf(nil, "%x", sum.Sum(nil))), "run `make generate-bpf`")
}

const folderVariable, meansVariable = "HOOK_TEST_FOLDER", "HOOK_TEST_MEANS"

// inPod runs the test again in namespaces of its own, whose table fill has made, once for each of the kernel's means.
// It returns the folder that both share, and whether this is that run.
func inPod(t *testing.T, fill func(folder string, pid int, e *Entries)) (folder string, inside bool) {
	if folder := os.Getenv(folderVariable); folder != "" {
		_, _ = os.Stdin.Read(make([]byte, 1))
		return folder, true
	}
	parent := t
	for _, m := range allMeans {
		t.Run(fmt.Sprintf("%+v", m), func(t *testing.T) {
			h, err := load(m)
			if err != nil && m != (means{}) {
				t.Skip("this kernel lacks the means: ", err)
			}
			require.NoError(t, err)
			defer h.Close()
			folder = parent.TempDir()
			runGuest(t, h, folder, fill)
		})
	}
	return folder, false
}

func runGuest(t *testing.T, h *Hook, folder string, fill func(folder string, pid int, e *Entries)) {
	test, means, _ := strings.Cut(t.Name(), "/")
	guest := exec.Command(os.Args[0], "-test.run=^"+test+"$")
	guest.Env = append(os.Environ(), folderVariable+"="+folder, meansVariable+"="+means)
	says, err := guest.StdoutPipe()
	require.NoError(t, err)
	guest.Stderr = guest.Stdout
	guest.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID}
	begin, err := guest.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, guest.Start())
	defer func() { _ = guest.Process.Kill() }()

	var network Network
	require.NoError(t, proc.InNamespace(fmt.Sprintf("/proc/%d/ns/net", guest.Process.Pid), func() (err error) { network, err = OwnNetwork(); return err }))
	pod, err := h.Serve(network)
	require.NoError(t, err)
	defer pod.Close()
	var entries Entries
	fill(folder, guest.Process.Pid, &entries)
	require.NoError(t, pod.Begin(len(entries.keys)))
	require.NoError(t, pod.Table.Fill(entries))

	require.NoError(t, begin.Close())
	output, _ := io.ReadAll(says) // An earlier wait could report a stop; see tracee.Reaping.
	require.NoError(t, guest.Wait(), "%s", output)
}

// has reports whether the program that serves this guest has one of the means.
func has(name string) bool { return strings.Contains(os.Getenv(meansVariable), name+":true") }

// forbidStops returns a check that the process has not been stopped and continued since.
func forbidStops(t *testing.T) (check func()) {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	return func() {
		signal.Stop(continued)
		require.Empty(t, continued, "the process was stopped")
	}
}

// forbidFailedWaits has a thread wait in epoll_wait until the check, which a stop would end with EINTR.
func forbidFailedWaits(t *testing.T) (check func()) {
	set, err := unix.EpollCreate1(0)
	require.NoError(t, err)
	done, err := unix.Eventfd(0, 0)
	require.NoError(t, err)
	require.NoError(t, unix.EpollCtl(set, unix.EPOLL_CTL_ADD, done, &unix.EpollEvent{Events: unix.EPOLLIN}))
	ended := make(chan error)
	go func() {
		ended <- proc.OnSpareThread(func() error {
			// No handler may end it.
			if err := unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{Val: [16]uint64{math.MaxUint64}}, nil); err != nil {
				return err
			}
			_, err := unix.EpollWait(set, make([]unix.EpollEvent, 1), -1)
			return err
		})
	}()
	return func() {
		_, err := unix.Write(done, []byte{7: 1})
		require.NoError(t, err)
		if err := <-ended; runtime.GOARCH == "amd64" {
			require.NoError(t, err)
		}
	}
}

var disguise = Identity{DeviceOf(unix.Mkdev(259, 70000)), 1 << 40}

func disguiseFile(t *testing.T) func(string, int, *Entries) {
	return func(folder string, _ int, e *Entries) {
		var stat unix.Stat_t
		require.NoError(t, os.WriteFile(folder+"/file", nil, 0o600))
		require.NoError(t, unix.Stat(folder+"/file", &stat))
		e.ShowDevice(DeviceOf(stat.Dev), disguise.Device)
		e.ShowFile(Identity{disguise.Device, stat.Ino}, disguise)
	}
}

func TestEveryCallShowsTheSameIdentity(t *testing.T) {
	folder, inside := inPod(t, disguiseFile(t))
	var byPath, byDescriptor, parent unix.Stat_t
	require.NoError(t, unix.Stat(folder+"/file", &byPath))
	if !inside {
		require.NotEqual(t, disguise.Inode, byPath.Ino, "the node is told the truth")
		return
	}
	file, err := os.Open(folder + "/file")
	require.NoError(t, err)
	var extended unix.Statx_t
	require.NoError(t, unix.Fstat(int(file.Fd()), &byDescriptor))
	require.NoError(t, unix.Stat(folder, &parent))
	require.NoError(t, unix.Statx(unix.AT_FDCWD, file.Name(), 0, unix.STATX_ALL, &extended))
	require.Equal(t, disguise, Identity{DeviceOf(byPath.Dev), byPath.Ino})
	require.Equal(t, disguise, Identity{DeviceOf(byDescriptor.Dev), byDescriptor.Ino})
	require.Equal(t, disguise, Identity{DeviceOf(unix.Mkdev(extended.Dev_major, extended.Dev_minor)), extended.Ino})
	require.Equal(t, byPath.Dev, parent.Dev)

	listed, err := os.Open(folder)
	require.NoError(t, err)
	buffer := make([]byte, 4096)
	n, err := unix.Getdents(int(listed.Fd()), buffer)
	require.NoError(t, err)
	require.Contains(t, string(buffer[:n]), "\x00\x00\x00\x00\x00\x01\x00\x00")
}

func TestALockIsListedUnderItsFilesIdentity(t *testing.T) {
	shown := Identity{DeviceOf(unix.Mkdev(0, 0x95)), 12}
	folder, inside := inPod(t, func(folder string, _ int, e *Entries) {
		var stat unix.Stat_t
		require.NoError(t, os.WriteFile(folder+"/file", nil, 0o600))
		require.NoError(t, unix.Stat(folder+"/file", &stat))
		e.ShowFile(Identity{DeviceOf(stat.Dev), stat.Ino}, shown)
	})
	if !inside {
		return
	}
	file, err := os.Open(folder + "/file")
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(file.Fd()), unix.LOCK_SH))
	for _, path := range []string{"/proc/locks", fmt.Sprint("/proc/self/fdinfo/", file.Fd())} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Regexp(t, `FLOCK +ADVISORY +READ \d+ 00:95:12 0 EOF\n`, string(text), path)
	}
}

// A fork write-protects the page to which the kernel has just written the result.
func TestAnIdentityIsShownWhileAnotherThreadForks(t *testing.T) {
	folder, inside := inPod(t, disguiseFile(t))
	if !inside {
		return
	}
	var forks atomic.Int32
	go func() {
		for ; forks.Load() < 500; forks.Add(1) {
			pid, _, _ := unix.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
			if pid == 0 {
				_, _, _ = unix.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
			}
			_, _ = unix.Wait4(int(pid), nil, 0, nil)
		}
	}()
	for stat := new(unix.Stat_t); forks.Load() < 500; {
		if err := unix.Stat(folder+"/file", stat); err != nil || (Identity{DeviceOf(stat.Dev), stat.Ino}) != disguise {
			t.Fatalf("after %d forks: %+v, %v", forks.Load(), stat, err)
		}
	}
}

func TestAFilteredListingYieldsItsNamesOnceUntilItIsRewound(t *testing.T) {
	const tag = 3
	var all, wanted []string
	for i := range 600 {
		all = append(all, strings.Repeat("n", i%250)+strconv.Itoa(i))
		if i%7 == 0 {
			wanted = append(wanted, all[i])
		}
	}
	folder, inside := inPod(t, func(folder string, _ int, e *Entries) {
		var names []Name
		for _, name := range all {
			require.NoError(t, os.WriteFile(filepath.Join(folder, name), nil, 0o600))
			if slices.Contains(wanted, name) {
				names = append(names, NameHash([]byte(name)))
			}
		}
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(folder, &stat))
		e.Filter(Listing{stat.Ino, tag}, names)
	})
	if !inside {
		return
	}
	if runtime.NumCPU() == 1 && has("write") || has("yield") {
		defer forbidStops(t)()
	}
	list := func(bufferBytes int, rewind bool) (names []string) {
		fd, err := unix.Open(folder, unix.O_RDONLY, 0)
		require.NoError(t, err)
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, tag)
		require.NoError(t, err)
		if rewind {
			_, err = unix.Seek(fd, 0, 0)
			require.NoError(t, err)
		}
		for buffer := make([]byte, bufferBytes); ; {
			n, err := unix.Getdents(fd, buffer)
			require.NoError(t, err)
			if n == 0 {
				return names
			}
			_, _, names = unix.ParseDirent(buffer[:n], -1, names)
		}
	}
	for _, bufferBytes := range []int{300, 2048, 32 << 10, 1 << 20} {
		require.ElementsMatch(t, wanted, list(bufferBytes, false), "with %d bytes", bufferBytes)
	}
	require.ElementsMatch(t, all, list(2048, true))
}

func TestATaskKeepsItsStartTimeAndClocks(t *testing.T) {
	const started = 7
	own, children := Usage{time.Hour, time.Minute}, Usage{2 * time.Hour, 2 * time.Minute}
	_, inside := inPod(t, func(_ string, pid int, e *Entries) {
		space, err := SpaceOf(pid)
		require.NoError(t, err)
		var now unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_BOOTTIME, &now))
		e.AddContainer(space, time.Duration(now.Nano()), 0)
		e.AddThread(space, 1, Thread{own, started})
		e.AddProcess(space, 1, Process{own, children})
	})
	if !inside {
		return
	}
	self, err := procfs.Self()
	require.NoError(t, err)
	stat, err := self.Stat()
	require.NoError(t, err)
	require.EqualValues(t, started, stat.Starttime)
	require.NotZero(t, stat.VSize, "the next field is intact")

	clock := func(id int32) time.Duration {
		var now unix.Timespec
		require.NoError(t, unix.ClockGettime(id, &now))
		return time.Duration(now.Nano()).Truncate(time.Minute)
	}
	require.Equal(t, own.User+own.System, clock(unix.CLOCK_PROCESS_CPUTIME_ID))
	const threadOne = ^1<<3 | 6
	require.Equal(t, own.User+own.System, clock(threadOne))
	for who, past := range map[int]Usage{unix.RUSAGE_SELF: own, unix.RUSAGE_CHILDREN: children} {
		var usage unix.Rusage
		require.NoError(t, unix.Getrusage(who, &usage))
		require.Equal(t, past, Usage{time.Duration(usage.Utime.Nano()).Truncate(time.Minute), time.Duration(usage.Stime.Nano()).Truncate(time.Minute)})
	}
	var times unix.Tms
	_, err = unix.Times(&times)
	require.NoError(t, err)
	require.EqualValues(t, children.User/Tick, times.Cutime)

	later := exec.Command("cat", "/proc/self/stat")
	line, err := later.Output()
	require.NoError(t, err)
	require.NotEqual(t, strconv.Itoa(started), strings.Fields(string(line))[21])
}

// On two CPUs the threads keep the clerk from both.
func TestThreadsThatAllAskAtOnceAreShownTheIdentity(t *testing.T) {
	folder, inside := inPod(t, disguiseFile(t))
	if !inside {
		return
	}
	if has("yield") {
		defer forbidStops(t)()
	}
	defer forbidFailedWaits(t)()
	var threads errgroup.Group
	for range 4 {
		threads.Go(func() error {
			var stat unix.Stat_t
			for range 1000 {
				if err := unix.Stat(folder+"/file", &stat); err != nil || (Identity{DeviceOf(stat.Dev), stat.Ino}) != disguise {
					return fmt.Errorf("%+v, %w", stat, err)
				}
			}
			return nil
		})
	}
	require.NoError(t, threads.Wait())
}
