package spool

import "sync"

// regionBytes is how exactly changes are noted.
const regionBytes = 64 << 10

type region struct {
	path   string
	number int64
}

// changes has the regions of page files that were written. It notes none before it is first asked.
type changes struct {
	mu      sync.Mutex
	written map[region]bool
}

func (c *changes) note(path string, offset, length int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for number := offset / regionBytes; c.written != nil && number <= (offset+length-1)/regionBytes; number++ {
		c.written[region{path, number}] = true
	}
}

// Unchanged returns a test of whether a range of a page file has stayed as it was between the last call and this one.
// No Receive may be running.
func (s *Spool) Unchanged() func(path string, offset, length int64) bool {
	s.changes.mu.Lock()
	defer s.changes.mu.Unlock()
	written := s.changes.written
	s.changes.written = map[region]bool{}
	return func(path string, offset, length int64) bool {
		for number := offset / regionBytes; number <= (offset+length-1)/regionBytes; number++ {
			if written == nil || written[region{path, number}] {
				return false
			}
		}
		return true
	}
}
