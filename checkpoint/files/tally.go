package files

import (
	"fmt"
	"sync/atomic"

	"github.com/dustin/go-humanize"
)

// What the trees of one pod may hold together. These bound the memory of their Senders.
const (
	MaxNames     = 2_000_000
	MaxNameBytes = 128 << 20
)

// ErrTooManyNames marks trees that pass MaxNames or MaxNameBytes.
var ErrTooManyNames = fmt.Errorf("the pod has more than %s files and folders, or more than %s of their names and link targets",
	humanize.Comma(MaxNames), humanize.IBytes(MaxNameBytes))

// Tally counts the names in one look at a pod's trees. It is safe for concurrent use.
type Tally struct{ names, bytes atomic.Int64 }

// Names is the count so far.
func (t *Tally) Names() int64 { return t.names.Load() }

// Reset begins another look.
func (t *Tally) Reset() {
	t.names.Store(0)
	t.bytes.Store(0)
}

func (t *Tally) add(names, bytes int) error {
	if t.names.Add(int64(names)) > MaxNames || t.bytes.Add(int64(bytes)) > MaxNameBytes {
		return ErrTooManyNames
	}
	return nil
}
