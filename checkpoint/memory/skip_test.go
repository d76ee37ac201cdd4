package memory

import (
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
	require.NoError(t, p.scan(make([]byte, 32<<10), func(found residency) {
		for first, count := range (found.own | found.other).runs {
			for page := range count {
				got = append(got, found.address+(first+page)*pageSize)
			}
		}
	}))
	require.Equal(t, want, got)
	next := p.nextResident(start+1<<30, start+size)
	if next == start+1<<30 {
		t.Skip("NOT TESTED: skipping needs PAGEMAP_SCAN, which this kernel lacks")
	}
	require.Equal(t, want[1], next)
}
