package budget

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"

	"drover.dev/drover/api/v1alpha1"
)

// step is how much a share grows at a time, so that its folder is seldom measured.
const step = 4 << 20

// Share is one attempt's part of a Budget. It grows with what really arrives. A nil one is unlimited.
type Share struct {
	budget *Budget
	dir    string
	need   Need
	// placed is all that went elsewhere.
	placed atomic.Int64

	mu   sync.Mutex
	held int64
	// inside is at least what dir takes up.
	inside int64
}

// Staged returns a reader for data that goes into the share's folder, where what
// overwrites older data costs nothing. It fails in place of passing the budget.
func (s *Share) Staged(r io.Reader) io.Reader {
	if s == nil {
		return r
	}
	// A single byte can take up a page.
	return charging{r, func(n int64) error { return s.charge(wholePages(n), 0) }}
}

// Placed is like Staged for data that goes elsewhere, of which every byte counts.
func (s *Share) Placed(r io.Reader) io.Reader {
	if s == nil {
		return r
	}
	return charging{r, func(n int64) error { return s.charge(0, n) }}
}

func (s *Share) charge(inside, outside int64) error {
	if inside+outside == 0 {
		return nil
	}
	if err := s.budget.keepClear(inside, outside); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.need.Lasting {
		outside = min(outside, max(s.need.Placed-s.placed.Load(), 0))
	}
	lacking := func() int64 { return s.inside + inside + s.placed.Load() + outside - s.held }
	if lacking() > 0 {
		used, err := diskUsage(s.dir)
		if err != nil {
			return err
		}
		s.inside = used
		taken, ok := s.budget.take(s, lacking(), max(lacking()+step, 0))
		if !ok {
			return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "%s of the pod have arrived, and more would pass the --staging-limit of %s, which is %s for all its migrations",
				size(s.inside+s.placed.Load()), s.budget.node, size(s.budget.limit))
		}
		s.held += taken
	}
	s.inside += inside
	s.placed.Add(outside)
	return nil
}

// Linger is for a share to which nothing more will come, and whose remains have moved to dir. Others wait for its end.
func (s *Share) Linger(dir string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hold(s, -s.held)
	s.dir, s.need = dir, Need{}
	b.hold(s, s.held)
	b.wake()
}

// PassOn gives a lingering share to an attempt that stages in dir, and calls move to bring the remains there. Those
// that wait keep waiting. If the rest of its need does not fit at once, nothing is done.
func (s *Share) PassOn(dir string, bytes int64, need Need, move func() error) (passed bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	staged, err := diskUsage(s.dir)
	rest, more := need, max(bytes-s.held, 0)
	rest.Staged = max(need.Staged-staged, 0)
	if _, lack := b.lack(rest); err != nil || lack != nil || b.limit-b.held < more {
		return false, err
	} else if err := move(); err != nil {
		return false, err
	}
	b.hold(s, more)
	s.dir, s.need, s.held, s.inside = dir, need, s.held+more, staged
	s.placed.Store(0)
	return true, nil
}

// Release gives the share back. It may be repeated.
func (s *Share) Release() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hold(s, -s.held)
	s.held = 0
	delete(b.shares, s)
	b.wake()
}

type charging struct {
	io.Reader
	charge func(int64) error
}

func (c charging) Read(into []byte) (int, error) {
	n, err := c.Reader.Read(into)
	if refusal := c.charge(int64(n)); refusal != nil {
		return 0, refusal
	}
	return n, err
}

// diskUsage counts no holes, nor the blocks that a file system sets aside past a file's end.
func diskUsage(dir string) (total int64, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrNotExist) && path != dir {
			return nil
		} else if err != nil || !entry.Type().IsRegular() {
			return err
		}
		info, err := entry.Info()
		if errors.Is(err, fs.ErrNotExist) {
			return nil // A later pass has taken its place.
		} else if err == nil {
			total += min(info.Sys().(*syscall.Stat_t).Blocks*512, wholePages(info.Size()))
		}
		return err
	})
	return total, err
}

func wholePages(bytes int64) int64 {
	page := int64(os.Getpagesize())
	return (bytes + page - 1) / page * page
}
