package lazy

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

// restored plays a restored process with a mapping of the test's own, through a
// real userfaultfd that it hands over as CRIU does.
type restored struct {
	t        *testing.T
	pager    *Pager
	image    *memory.Image
	start    uint64
	want     []byte
	failures chan error
}

const testPages = 256

func restore(t *testing.T, random *rand.Rand) *restored {
	r := &restored{t: t, want: make([]byte, testPages*pageSize), failures: make(chan error, 1)}
	start, _, errno := unix.Syscall6(unix.SYS_MMAP, 0, uintptr(len(r.want)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, ^uintptr(0), 0)
	require.Zero(t, errno)
	r.start = uint64(start)
	t.Cleanup(func() { r.call(unix.SYS_MUNMAP, r.start, uint64(len(r.want))) })

	var extents []memory.Extent
	for page := random.Uint64N(3); page < testPages; {
		count := min(1+random.Uint64N(90), testPages-page)
		_, _ = rand.NewChaCha8([32]byte{byte(page), 1}).Read(r.want[page*pageSize:][:count*pageSize])
		extents = append(extents, memory.Extent{Address: r.start + page*pageSize, Length: count * pageSize, Offset: page * pageSize})
		page += count + random.Uint64N(4)
	}
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "pages"), r.want, 0o600))
	pages, err := os.Open(filepath.Join(dir, "pages"))
	require.NoError(t, err)
	r.image = &memory.Image{Pages: pages, Processes: map[int32][]memory.Extent{1: extents}}

	// CRIU restores a stack's top page, and all of a locked mapping, by itself.
	r.fill(100, 1)
	r.fill(200, 10)
	r.pager, err = Listen(dir, r.image, func(err error) { r.failures <- err })
	require.NoError(t, err)
	t.Cleanup(r.pager.Close)
	r.handOver(filepath.Join(dir, socketName), [][2]uint64{{0, 200}, {210, testPages - 210}})
	return r
}

func (r *restored) call(number uintptr, args ...uint64) {
	args = append(args, 0, 0, 0, 0)
	_, _, errno := unix.Syscall6(number, uintptr(args[0]), uintptr(args[1]), uintptr(args[2]), uintptr(args[3]), uintptr(args[4]), 0)
	require.Zero(r.t, errno)
}

// transfer goes through the kernel, so that a fault blocks a system call and not Go code.
func (r *restored) transfer(how func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), data []byte, page uint64) {
	local := []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}
	n, err := how(os.Getpid(), local, []unix.RemoteIovec{{Base: uintptr(r.start + page*pageSize), Len: len(data)}}, 0)
	require.NoError(r.t, err)
	require.Equal(r.t, len(data), n)
}

func (r *restored) fill(page, count uint64) {
	r.transfer(unix.ProcessVMWritev, r.want[page*pageSize:][:count*pageSize], page)
}

func (r *restored) requireRight(page, count uint64) {
	got := make([]byte, count*pageSize)
	r.transfer(unix.ProcessVMReadv, got, page)
	require.True(r.t, bytes.Equal(r.want[page*pageSize:][:len(got)], got), "pages %d+%d", page, count)
}

func (r *restored) handOver(socket string, runs [][2]uint64) {
	const (
		ioctlAPI, ioctlRegister = 0xc018aa3f, 0xc020aa00
		allEvents               = 1<<1 | 1<<2 | 1<<3 | 1<<6
	)
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	require.Zero(r.t, errno, "the test needs root")
	defer func() { _ = unix.Close(int(fd)) }()
	require.Zero(r.t, userfaultfd(fd).ioctl(ioctlAPI, unsafe.Pointer(&[3]uint64{0xaa, allEvents})))
	for _, run := range runs {
		require.Zero(r.t, userfaultfd(fd).ioctl(ioctlRegister, unsafe.Pointer(&[4]uint64{r.start + run[0]*pageSize, run[1] * pageSize, 1})))
	}

	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	require.NoError(r.t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(r.t, binary.Write(conn, binary.NativeEndian, []int32{-5, 1}))
	_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(fd)), nil)
	require.NoError(r.t, err)
	require.NoError(r.t, binary.Write(conn, binary.NativeEndian, int32(restoreFinished)))
}

func TestMemoryIsRightWhateverTheProcessDoesMeanwhile(t *testing.T) {
	for seed := range uint64(60) {
		t.Run("", func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			r := restore(t, random)
			if seed%2 == 0 {
				evict(t, r.image.Pages)
			}
			loadAt := random.IntN(12)
			for step := range 12 {
				if step == loadAt {
					r.pager.Load()
				}
				// Both runs lie in the first mapping, in different halves.
				page, other, count := random.Uint64N(80), 100+random.Uint64N(80), 1+random.Uint64N(20)
				if random.IntN(2) == 0 {
					page, other = other, page
				}
				run := r.want[page*pageSize:][:count*pageSize]
				switch random.IntN(4) {
				case 0:
					r.requireRight(page, count)
				case 1:
					run[0]++
					r.transfer(unix.ProcessVMWritev, run[:1], page)
				case 2:
					r.call(unix.SYS_MADVISE, r.start+page*pageSize, count*pageSize, unix.MADV_DONTNEED)
					clear(run)
				default:
					// One page at a time, since earlier moves have split the mapping.
					for i := range count {
						r.call(unix.SYS_MREMAP, r.start+(page+i)*pageSize, pageSize, pageSize, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED|unix.MREMAP_DONTUNMAP, r.start+(other+i)*pageSize)
					}
					copy(r.want[other*pageSize:], run)
					clear(run)
				}
			}
			<-r.pager.Done()
			r.requireRight(0, testPages)
			assert.Empty(t, r.failures)
		})
	}
}

func evict(t *testing.T, file *os.File) {
	require.NoError(t, file.Sync())
	require.NoError(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}

func TestLoadingDoesNotWaitForTheDisk(t *testing.T) {
	r := restore(t, rand.New(rand.NewPCG(3, 0)))
	slowDisk := make(chan struct{})
	staged := prefetcher{pages: r.image.Pages, fetched: slowDisk}
	e, got := memory.Extent{Offset: 20 * pageSize, Length: 4 * pageSize}, make([]byte, 4*pageSize)
	ok, err := staged.tryRead(got, e)
	require.NoError(t, err)
	require.False(t, ok)

	close(slowDisk)
	ok, err = staged.tryRead(got, e)
	require.NoError(t, err)
	require.True(t, ok)
	assert.True(t, bytes.Equal(r.want[e.Offset:][:e.Length], got))
}

func TestBothSidesOfAForkGetTheirMemory(t *testing.T) {
	// The raw fork below blocks a thread that the runtime believes to be running.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	r := restore(t, rand.New(rand.NewPCG(1, 0)))
	r.requireRight(30, 3)
	from, to, err := os.Pipe()
	require.NoError(t, err)
	defer func() { _ = from.Close() }()

	child := forkAndWrite(to.Fd(), uintptr(r.start), uintptr(len(r.want)))
	require.NoError(t, to.Close())
	atFork := bytes.Clone(r.want)
	r.call(unix.SYS_MADVISE, r.start+150*pageSize, 40*pageSize, unix.MADV_DONTNEED)
	clear(r.want[150*pageSize:][:40*pageSize])

	childSaw, err := io.ReadAll(from)
	require.NoError(t, err)
	_, err = unix.Wait4(child, nil, 0, nil)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(atFork, childSaw))
	r.pager.Load()
	<-r.pager.Done()
	r.requireRight(0, testPages)
}

// forkAndWrite forks a child that writes its memory to fd. The child has no Go
// runtime, so it may make nothing but raw calls.
//
//go:nosplit
//go:norace
func forkAndWrite(fd, address, length uintptr) int {
	pid, _, _ := syscall.RawSyscall6(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0, 0, 0, 0)
	if pid == 0 {
		_, _, _ = syscall.RawSyscall(syscall.SYS_WRITE, fd, address, length)
		_, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return int(pid)
}

func TestAPageThatCannotBeReadIsReported(t *testing.T) {
	r := restore(t, rand.New(rand.NewPCG(2, 0)))
	require.NoError(t, os.Truncate(r.image.Pages.Name(), 0))
	r.pager.Load()
	assert.ErrorContains(t, <-r.failures, "read staged memory")
}

func TestBusyMemoryIsLoadedFirst(t *testing.T) {
	at := func(first, count uint64) memory.Extent {
		return memory.Extent{Address: first * pageSize, Length: count * pageSize, Offset: first * pageSize}
	}
	s := &space{lacking: extents{at(10, 20), at(40, 10)}, busy: []memory.Extent{at(0, 5), at(25, 20)}}
	var order []memory.Extent
	for len(s.lacking) > 0 {
		next := s.nextToLoad()
		order = append(order, next)
		s.lacking.cut(next.Address, next.End())
	}
	require.Equal(t, []memory.Extent{at(25, 5), at(40, 5), at(45, 5), at(10, 15)}, order)
}
