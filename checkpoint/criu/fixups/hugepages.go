package fixups

import (
	"sync"

	"golang.org/x/sys/unix"
)

var hugePages struct {
	sync.Mutex
	suppressors int
}

// WithoutHugePages runs restore with transparent huge pages off for the
// processes that it starts.
//
// CRIU writes the top page of each stack before it hands memory to the pager. If
// that write made a huge page, its neighbours would be present, as zeros, and
// never be asked for. CRIU gives each process its own setting back afterwards.
func WithoutHugePages(restore func() error) error {
	if err := suppressHugePages(+1); err != nil {
		return err
	}
	defer func() { _ = suppressHugePages(-1) }()
	return restore()
}

func suppressHugePages(delta int) error {
	hugePages.Lock()
	defer hugePages.Unlock()
	hugePages.suppressors += delta
	return unix.Prctl(unix.PR_SET_THP_DISABLE, uintptr(min(hugePages.suppressors, 1)), 0, 0, 0)
}
