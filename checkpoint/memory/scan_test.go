package memory

import (
	"errors"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestScanFindsLonePagesInAVastReservation(t *testing.T) {
	const size = 16 << 30
	mapping, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapping) })
	_ = unix.Madvise(mapping, unix.MADV_NOHUGEPAGE)
	start := (&arena{pages: mapping}).start()
	var want, got []uint64
	for _, offset := range []uint64{3 * pageSize, 5<<30 + 7*pageSize, 5<<30 + 8*pageSize, size - pageSize} {
		mapping[offset] = 1
		want = append(want, start+offset)
	}

	p, err := openProcess(os.Getpid())
	require.NoError(t, err)
	defer p.close()
	p.regions = []region{{start: start, end: start + size, readable: true}}
	blocks, err := p.scan(make([]byte, 32<<10))
	require.NoError(t, err)
	for _, found := range blocks {
		for first, count := range (found.own | found.other).runs {
			for page := range count {
				got = append(got, found.address+(first+page)*pageSize)
			}
		}
	}
	require.Equal(t, want, got)
}

func TestRunsAndEntriesAgree(t *testing.T) {
	if !hasWriteProtection() {
		t.Skip("NOT TESTED: this kernel has no PAGEMAP_SCAN")
	}
	const pages, guardInstall = 8000, 102 // MADV_GUARD_INSTALL
	mapping, err := unix.Mmap(-1, 0, pages*int(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapping) })
	for i := range mapping {
		mapping[i] = 1
	}
	start, size := (&arena{pages: mapping}).start(), uint64(len(mapping))
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, uffdFlags, 0, 0)
	require.Zero(t, errno)
	w := writeProtection{int(fd)}
	defer w.close()
	require.NoError(t, errors.Join(w.handshake(), w.ioctl(ioctlRegister, start, size, registerModeWP), w.ioctl(ioctlWriteProtect, start, size, protectModeWP)))
	random := rand.New(rand.NewPCG(1, 2))
	for _, number := range random.Perm(pages)[:pages/8] {
		switch page := mapping[uint64(number)*pageSize:][:pageSize]; number % 4 {
		case 0:
			require.NoError(t, unix.Madvise(page, unix.MADV_DONTNEED))
		case 1:
			_ = unix.Madvise(page, guardInstall) // From Linux 6.13 on.
		default:
			page[0] = 2
		}
	}

	p, err := openProcess(os.Getpid())
	require.NoError(t, err)
	defer p.close()
	p.regions = []region{{start: start, end: start + size, readable: true, followed: true}}
	scan := func(alone bool) []residency {
		p.alone = alone
		blocks, err := p.scan(make([]byte, 32<<10))
		require.NoError(t, err)
		for i := range blocks {
			blocks[i].softDirty, blocks[i].frames = 0, 0
		}
		return blocks
	}
	byEntries := scan(false)
	require.GreaterOrEqual(t, len(byEntries), pages/pagesPerBlock)
	require.Equal(t, byEntries, scan(true))
}
