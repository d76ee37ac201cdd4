package memory

import (
	"drover.dev/drover/checkpoint/proc"
)

// Tracking is a way to find the pages that have changed between two passes.
type Tracking string

// The ways, from the best to the last resort.
const (
	// Userfaultfd write-protects pages, and lets the kernel note and allow each first write. It needs Linux 6.7.
	Userfaultfd Tracking = "Userfaultfd"
	// SoftDirty uses the page bit of that name, and stops a process in each pass while it reads and clears the bits.
	SoftDirty Tracking = "SoftDirty"
	// Hashing reads all pages in each pass.
	Hashing Tracking = "Hashing"
)

// Trackings lists the ways that this kernel offers, the best first.
func Trackings() []Tracking {
	var offered []Tracking
	if hasWriteProtection() {
		offered = append(offered, Userfaultfd)
	}
	if hasSoftDirty() {
		offered = append(offered, SoftDirty)
	}
	return append(offered, Hashing)
}

// tracker asks the kernel about one process. Whatever it cannot vouch for is read and hashed.
type tracker interface {
	// survey lists the resident pages. Of those that the last survey gave as watched, it gives as
	// unwritten only ones that still hold what they held when that survey returned. The final one
	// is of a frozen process, and need watch nothing.
	survey(p *process, entries []byte, final bool) ([]residency, error)
	close()
}

// blind is the tracker that vouches for nothing.
type blind struct{}

func (blind) survey(p *process, entries []byte, _ bool) ([]residency, error) { return p.scan(entries) }

func (blind) close() {}

const (
	// smallestTracked is the resident size below which a process is hashed sooner than it is stopped.
	smallestTracked = 4 << 20
	// maxAttaches bounds how often a process is stopped in vain.
	maxAttaches = 3
)

// identity tells a process from a later one with its pid.
type identity struct {
	pid     int
	started uint64
}

// trackers holds the tracker of each process.
type trackers struct {
	way      Tracking
	attached map[identity]tracker
	attaches map[identity]int
}

// of returns a process's tracker, and attaches one if that is worth it.
func (t *trackers) of(p *process, final bool) tracker {
	if known, ok := t.attached[p.identity]; ok {
		return known
	}
	if final || p.anonymous < smallestTracked || t.attaches[p.identity] == maxAttaches || t.followsSpaceOf(p) {
		return blind{}
	}
	t.attaches[p.identity]++
	var attached tracker
	switch t.way {
	case Userfaultfd:
		protection, err := attachWriteProtection(p.pid)
		if err != nil {
			return blind{}
		}
		attached = protection
	case SoftDirty:
		attached = &softDirty{}
	default:
		return blind{}
	}
	t.attached[p.identity] = attached
	return attached
}

// followsSpaceOf reports whether a tracked process may have p's very memory, as after vfork. A second
// tracker would hide writes from the first.
func (t *trackers) followsSpaceOf(p *process) bool {
	for other := range t.attached {
		if same, err := proc.Share(p.pid, other.pid, proc.Memory); same || err != nil && !proc.Gone(err) {
			return true
		}
	}
	return false
}

func (t *trackers) forgetEnded() {
	for known := range t.attaches {
		if stat, err := proc.StatOf(known.pid); proc.Gone(err) || err == nil && stat.Starttime != known.started {
			if attached, has := t.attached[known]; has {
				attached.close()
			}
			delete(t.attached, known)
			delete(t.attaches, known)
		}
	}
}

func (t *trackers) close() {
	for _, attached := range t.attached {
		attached.close()
	}
	clear(t.attached)
}

// usesDirectIO reports whether a process has a file open with O_DIRECT. A device that is still filling
// a page when a survey ends writes to it past every tracker.
func (p *process) usesDirectIO() bool { return len(proc.DirectFiles(p.pid)) > 0 }
