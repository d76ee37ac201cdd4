package pager

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

// restored plays a restored process with a mapping of the test's own, through a real userfaultfd.
type restored struct {
	t       *testing.T
	pages   *os.File
	loading *signal
	// filled has the outcome, once the userfaultfd is closed and the mapping can be given to another.
	filled chan error
	start  uint64
	want   []byte
	// held plays ptrace: no call begins while it is locked.
	held sync.Mutex
}

func (r *restored) Hold() error    { r.held.Lock(); return nil }
func (r *restored) Release() error { r.held.Unlock(); return nil }
func (*restored) FailForks() error { return errors.New("a test does not fork") }
func (*restored) ResumeForks()     {}

// testPages are enough for a crew.
const testPages = 2048

func restore(t *testing.T, random *rand.Rand) *restored {
	r := &restored{t: t, want: make([]byte, testPages*pageSize), filled: make(chan error, 1)}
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
	var err error
	r.pages, err = os.Open(filepath.Join(dir, "pages"))
	require.NoError(t, err)
	r.loading, err = newSignal()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = r.pages.Close(), unix.Close(r.loading.fd) })

	// CRIU has left something else in this page.
	r.transfer(unix.ProcessVMWritev, bytes.Repeat([]byte{1}, int(pageSize)), extents[len(extents)-1].Offset/pageSize)
	s, err := newSpace(r.register(), r.pages, debt{lacking: extents}, r.loading)
	require.NoError(t, err)
	require.NoError(t, s.settle(os.Getpid(), r))
	go func() {
		err := s.fill()
		s.close()
		r.filled <- err
	}()
	return r
}

func (r *restored) call(number uintptr, args ...uint64) {
	args = append(args, 0, 0, 0, 0)
	_, _ = r.Hold(), r.Release()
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

func (r *restored) requireRight(page, count uint64) {
	got := make([]byte, count*pageSize)
	r.transfer(unix.ProcessVMReadv, got, page)
	require.True(r.t, bytes.Equal(r.want[page*pageSize:][:len(got)], got), "pages %d+%d", page, count)
}

func (r *restored) register() userfaultfd {
	const (
		ioctlAPI, ioctlRegister = 0xc018aa3f, 0xc020aa00
		allEvents               = 1<<1 | 1<<2 | 1<<3 | 1<<6
	)
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	require.Zero(r.t, errno, "the test needs root")
	require.Zero(r.t, userfaultfd(fd).ioctl(ioctlAPI, unsafe.Pointer(&[3]uint64{0xaa, allEvents})))
	require.Zero(r.t, userfaultfd(fd).ioctl(ioctlRegister, unsafe.Pointer(&[4]uint64{r.start, testPages * pageSize, 1})))
	return userfaultfd(fd)
}

func TestMemoryIsRightWhateverTheProcessDoesMeanwhile(t *testing.T) {
	for seed := range uint64(60) {
		t.Run("", func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			r := restore(t, random)
			if seed%2 == 0 {
				evict(t, r.pages)
			}
			loadAt := random.IntN(12)
			for step := range 12 {
				if step == loadAt {
					r.loading.raise()
				}
				// Both runs lie in the first mapping, in different halves.
				page, other, count := random.Uint64N(900), 1000+random.Uint64N(900), 1+random.Uint64N(20)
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
			require.NoError(t, <-r.filled)
			r.requireRight(0, testPages)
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
	staged := prefetcher{pages: r.pages, fetched: slowDisk}
	e, got := memory.Extent{Offset: 20 * pageSize, Length: 4 * pageSize}, make([]byte, 4*pageSize)
	ok, err := staged.tryRead(got, e)
	require.NoError(t, err)
	require.False(t, ok)

	close(slowDisk)
	ok, err = staged.tryRead(got, e)
	require.NoError(t, err)
	require.True(t, ok)
	assert.True(t, bytes.Equal(r.want[e.Offset:][:e.Length], got))
	r.loading.raise()
	require.NoError(t, <-r.filled)
}

func TestTheDiskIsReadAheadOfTheLoading(t *testing.T) {
	pages, err := os.Create(filepath.Join(t.TempDir(), "pages"))
	require.NoError(t, err)
	defer func() { _ = pages.Close() }()
	_, err = pages.Write(make([]byte, 3*prefetchBytes))
	require.NoError(t, err)
	staged := prefetcher{pages: pages}
	staged.fetchUpTo(3 * prefetchBytes)
	<-staged.fetched

	ok, err := staged.tryRead(make([]byte, pageSize), memory.Extent{Offset: 3*prefetchBytes - pageSize, Length: pageSize})
	require.NoError(t, err)
	require.True(t, ok)
	assert.EqualValues(t, prefetchBytes, staged.start)
	<-staged.fetched
}

func TestAPageThatCannotBeReadIsReported(t *testing.T) {
	r := restore(t, rand.New(rand.NewPCG(2, 0)))
	require.NoError(t, os.Truncate(r.pages.Name(), 0))
	r.loading.raise()
	assert.ErrorContains(t, <-r.filled, "read staged memory")
}

func TestAPageWithoutAPlaceIsAnErrorAndNotZeros(t *testing.T) {
	r := restore(t, rand.New(rand.NewPCG(4, 0)))
	r.loading.raise()
	require.NoError(t, <-r.filled)
	s, err := newSpace(r.register(), r.pages, debt{lacking: memory.Extents{{Address: r.start - pageSize, Length: pageSize}}}, r.loading)
	require.NoError(t, err)
	defer s.close()
	assert.ErrorContains(t, s.fill(), "has no place")
}

func TestACrewLeavesLackingWhatItCannotPlace(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(mostHands))
	r := restore(t, rand.New(rand.NewPCG(5, 0)))
	r.loading.raise()
	require.NoError(t, <-r.filled)
	// The first page of the second piece is there already.
	const pages = 2 * leastPieces * loadPages
	r.call(unix.SYS_MADVISE, r.start, loadPages*pageSize, unix.MADV_DONTNEED)
	r.transfer(unix.ProcessVMWritev, r.want[loadPages*pageSize:][:pageSize], loadPages)
	r.call(unix.SYS_MADVISE, r.start+(loadPages+1)*pageSize, (pages-loadPages-1)*pageSize, unix.MADV_DONTNEED)
	all := memory.Extent{Address: r.start, Length: pages * pageSize}
	uffd, lacking := r.register(), memory.Extents{all}
	_, err := r.pages.ReadAt(make([]byte, all.Length), 0)
	require.NoError(t, err)
	var c crew
	defer c.close()

	require.True(t, c.load(uffd, int(r.pages.Fd()), &lacking))

	uffd.close()
	assert.Equal(t, memory.Extents{all.Clip(r.start+loadPages*pageSize, r.start+2*loadPages*pageSize)}, lacking)
	r.requireRight(0, loadPages)
	r.requireRight(2*loadPages, pages-2*loadPages)
}

func TestBusyMemoryIsLoadedFirst(t *testing.T) {
	at := func(first, count uint64) memory.Extent {
		return memory.Extent{Address: first * pageSize, Length: count * pageSize, Offset: first * pageSize}
	}
	s := &space{debt: debt{lacking: memory.Extents{at(10, 20), at(40, 10)}, busy: []memory.Extent{at(0, 5), at(25, 20)}}}
	var order []memory.Extent
	for len(s.lacking) > 0 {
		next := s.nextToLoad()
		order = append(order, next)
		s.lacking.Cut(next.Address, next.End())
	}
	require.Equal(t, []memory.Extent{at(25, 5), at(40, 5), at(45, 5), at(10, 15)}, order)
}
