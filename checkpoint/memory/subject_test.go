package memory

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	subjectVariable = "DROVER_MEMORY_SUBJECT"
	// The subject's field lies at a fixed address, far from what its runtime maps.
	fieldStart = 0x2000_0000_0000 >> 8
	fieldBytes = 8 << 20
)

func TestMain(m *testing.M) {
	if os.Getenv(subjectVariable) == "" {
		os.Exit(m.Run())
	}
	obey()
}

// change does something to a range of the subject's field. spare is another range of that length.
type change func(run, spare []byte) error

func mapAt(run []byte) error {
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&run[0]), uintptr(len(run)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	return err
}

func scribble(run, _ []byte) error {
	_, err := rand.NewChaCha8([32]byte{byte(rand.Uint32()), byte(rand.Uint32()), byte(rand.Uint32())}).Read(run)
	return err
}

// sum keeps the compiler from dropping reads.
var sum byte

var changes = map[string]change{
	"write":   scribble,
	"poke":    func(run, _ []byte) error { run[len(run)/2]++; return nil },
	"zero":    func(run, _ []byte) error { clear(run); return nil },
	"discard": func(run, _ []byte) error { return unix.Madvise(run, unix.MADV_DONTNEED) },
	"discard-and-read": func(run, _ []byte) error {
		err := unix.Madvise(run, unix.MADV_DONTNEED)
		for _, b := range run {
			sum += b
		}
		return err
	},
	"kernel-writes": func(run, _ []byte) error { _, err := unix.Getrandom(run[:256], 0); return err },
	"map-anew": func(run, spare []byte) error {
		if err := mapAt(run); err != nil {
			return err
		}
		return scribble(run[:pageSize], spare)
	},
	"mremap": func(run, spare []byte) error {
		// One page always lies within one mapping.
		const fixed = unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED
		if &run[0] == &spare[0] {
			return nil
		} else if _, err := unix.MremapPtr(unsafe.Pointer(&spare[0]), uintptr(pageSize), unsafe.Pointer(&run[0]), uintptr(pageSize), fixed); err != nil {
			return err
		}
		return mapAt(spare[:pageSize])
	},
	"small-pages": func(run, spare []byte) error {
		return errors.Join(mapAt(run), unix.Madvise(run, unix.MADV_NOHUGEPAGE), scribble(run, spare))
	},
	"mremap-all": func(run, spare []byte) error {
		_, err := unix.MremapPtr(unsafe.Pointer(&spare[0]), uintptr(len(spare)), unsafe.Pointer(&run[0]), uintptr(len(run)), unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
		return errors.Join(err, mapAt(spare))
	},
	"mprotect": func(run, _ []byte) error {
		if err := unix.Mprotect(run, unix.PROT_NONE); err != nil {
			return err
		}
		err := unix.Mprotect(run, unix.PROT_READ|unix.PROT_WRITE)
		run[0]++
		return err
	},
	"huge": func(run, _ []byte) error {
		// A kernel without huge pages, or with none free, leaves them small.
		_, _ = unix.Madvise(run, unix.MADV_HUGEPAGE), unix.Madvise(run, unix.MADV_COLLAPSE)
		return nil
	},
	"open-direct": func([]byte, []byte) error {
		_, err := unix.Open("/proc/self/exe", unix.O_RDONLY|unix.O_DIRECT, 0)
		return err
	},
}

// inputEnd is what a forked child waits for.
var inputEnd unix.PollFd

//go:nosplit
func forkIdle() uintptr {
	pid, _, _ := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	for pid == 0 {
		if ready, _, _ := syscall.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&inputEnd)), 1, 0, 0, 0, 0); ready == 1 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
		}
	}
	return pid
}

// obey makes the changes that its input names, and answers each.
func obey() {
	address, _, errno := unix.Syscall6(unix.SYS_MMAP, fieldStart, fieldBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE, ^uintptr(0), 0)
	if errno != 0 {
		panic(errno)
	}
	field := unsafe.Slice((*byte)(unsafe.Add(nil, address)), fieldBytes)
	for in := bufio.NewReader(os.Stdin); ; {
		var name string
		var at, spare, length int
		if _, err := fmt.Fscanln(in, &name, &at, &spare, &length); err != nil {
			return
		}
		if name == "fork" {
			fmt.Println(forkIdle())
			continue
		}
		fmt.Println(changes[name](field[at:][:length], field[spare:][:length]))
	}
}

// subject is a process of its own, since none can trace itself.
type subject struct {
	t   *testing.T
	pid int
	ask func(line string) string
}

func startSubject(t *testing.T) *subject {
	cmd := exec.Command("/proc/self/exe")
	cmd.Env, cmd.Stderr = []string{subjectVariable + "=1"}, os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = in.Close(); require.NoError(t, cmd.Wait()) })
	answers := bufio.NewScanner(out)
	s := &subject{t, cmd.Process.Pid, func(line string) string { _, _ = fmt.Fprintln(in, line); answers.Scan(); return answers.Text() }}
	s.do("write", 0, 0, fieldBytes)
	return s
}

func (s *subject) do(name string, at, spare, length uint64) {
	require.Equal(s.t, "<nil>", s.ask(fmt.Sprint(name, " ", at, spare, length)), name)
}

func (s *subject) field() []byte {
	mem, err := os.Open(fmt.Sprintf("/proc/%d/mem", s.pid))
	require.NoError(s.t, err)
	defer func() { _ = mem.Close() }()
	field := make([]byte, fieldBytes)
	_, err = mem.ReadAt(field, fieldStart)
	require.NoError(s.t, err)
	return field
}
