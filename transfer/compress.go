package transfer

import (
	"errors"
	"sync"
	"time"

	"github.com/klauspost/compress/s2"
)

const (
	// minGain is how many times its own duration compressing must save on the link, since it takes a core from the pod.
	minGain = 2
	// probeInterval is the number of chunks after which data that did not pay is tried again.
	probeInterval = 16
)

var scratchBuffers = sync.Pool{New: func() any { return new(make([]byte, s2.MaxEncodedLen(chunkSize))) }}

// linkCost learns how long the link takes for a byte, from the chunks that had to wait for it.
type linkCost struct {
	mu             sync.Mutex
	seconds, bytes float64
	lastAdmitted   time.Time
}

// admitted notes that a chunk has entered the window. While that stays full, chunks enter as fast as others leave.
func (l *linkCost) admitted(size int, waited bool) {
	const memory = 0.9
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if waited {
		l.seconds, l.bytes = memory*l.seconds+now.Sub(l.lastAdmitted).Seconds(), memory*l.bytes+float64(size)
	}
	l.lastAdmitted = now
}

// of is 0 for a link that has never held a chunk back.
func (l *linkCost) of(size int) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Duration(l.seconds / max(l.bytes, 1) * float64(size) * float64(time.Second))
}

// compressor compresses a stream's chunks for as long as that is quicker than sending them whole.
type compressor struct {
	link *linkCost
	// resting counts the chunks to leave alone.
	resting int
}

// squeeze may replace data with a shorter form, in the same memory.
func (c *compressor) squeeze(data []byte) (_ []byte, compressed bool) {
	if c.resting > 0 {
		c.resting--
		return data, false
	}
	if c.link.of(len(data)) == 0 {
		return data, false
	}
	scratch := scratchBuffers.Get().(*[]byte)
	defer scratchBuffers.Put(scratch)
	began := time.Now()
	packed := s2.Encode(*scratch, data)
	if c.link.of(len(data)-len(packed)) < minGain*time.Since(began) {
		c.resting = probeInterval
	}
	if len(packed) >= len(data) {
		return data, false
	}
	return data[:copy(data, packed)], true
}

// expand undoes squeeze. It refuses what would be longer than a chunk.
func expand(packed []byte) ([]byte, error) {
	if size, err := s2.DecodedLen(packed); err != nil {
		return nil, err
	} else if size > chunkSize {
		return nil, errors.New("it would be too long")
	}
	return s2.Decode(nil, packed)
}
