package hook

import (
	"errors"
	"iter"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// ringBytes is as in the program.
const ringBytes = 1 << 20

// ring holds a pod's requests. The program takes the consumer's position to mean that a request has been
// served, whereas package ringbuf advances it on reading.
type ring struct {
	*ebpf.Map
	// consumer is a page that begins with its position. So is producer, and the data follow it twice.
	consumer, producer []byte
}

func newRing() (*ring, error) {
	m, err := ebpf.NewMap(&ebpf.MapSpec{Name: "drover_requests", Type: ebpf.RingBuf, MaxEntries: ringBytes})
	if err != nil {
		return nil, err
	}
	return mapRing(m)
}

// mapRing takes the map over.
func mapRing(m *ebpf.Map) (*ring, error) {
	r, page := &ring{Map: m}, os.Getpagesize()
	var errs [2]error
	r.consumer, errs[0] = unix.Mmap(m.FD(), 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	r.producer, errs[1] = unix.Mmap(m.FD(), int64(page), page+2*ringBytes, unix.PROT_READ, unix.MAP_SHARED)
	if err := errors.Join(errs[:]...); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *ring) close() { _, _, _ = unix.Munmap(r.consumer), unix.Munmap(r.producer), r.Close() }

func (r *ring) served() *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&r.consumer[0])) }

func (r *ring) produced() uint64 { return (*atomic.Uint64)(unsafe.Pointer(&r.producer[0])).Load() }

func (r *ring) empty() bool { return r.served().Load() == r.produced() }

// from yields each request that has been begun since a position, with the position that follows it.
func (r *ring) from(position uint64) iter.Seq2[*request, uint64] {
	return func(yield func(*request, uint64) bool) {
		for end := r.produced(); position < end; {
			record := r.producer[uint64(len(r.consumer))+position%ringBytes:]
			for header := (*atomic.Uint32)(unsafe.Pointer(&record[0])); header.Load()&unix.BPF_RINGBUF_BUSY_BIT != 0; {
				continue // Another CPU is copying it.
			}
			position += unix.BPF_RINGBUF_HDR_SZ + uint64(unsafe.Sizeof(request{}))
			if !yield((*request)(unsafe.Pointer(&record[unix.BPF_RINGBUF_HDR_SZ])), position) {
				return
			}
		}
	}
}
