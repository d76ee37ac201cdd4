package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	pageSize = 4096
	writers  = 3
)

// memory holds pages whose content follows from a version, which is kept apart.
// Version 0 is a page that was given back to the kernel.
type memory struct {
	mu       sync.Mutex
	pages    []byte
	versions []uint64
	writes   [writers]uint64
}

func newMemory(mebibytes int) *memory {
	m := newStillMemory(mebibytes)
	for writer := range writers {
		go m.churn(writer)
	}
	return m
}

func newStillMemory(mebibytes int) *memory {
	pages, err := unix.Mmap(-1, 0, mebibytes<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(err)
	m := &memory{pages: pages, versions: make([]uint64, len(pages)/pageSize)}
	for page := range m.versions {
		m.write(page)
	}
	return m
}

func (m *memory) page(page int) []byte { return m.pages[page*pageSize : (page+1)*pageSize] }

func (m *memory) write(page int) {
	m.versions[page] = rand.Uint64() | 1
	for data := m.page(page); len(data) > 0; data = data[8:] {
		binary.NativeEndian.PutUint64(data, m.word(page, len(data)))
	}
}

// word differs from place to place, so that the memory does not compress.
func (m *memory) word(page, place int) uint64 {
	return m.versions[page] * uint64(place+1) * 0x9e3779b97f4a7c15
}

func (m *memory) churn(writer int) {
	runtime.LockOSThread()
	for range time.Tick(20 * time.Millisecond) {
		m.mu.Lock()
		for range 4 {
			m.write(rand.IntN(len(m.versions)))
		}
		dropped := rand.IntN(len(m.versions))
		must(unix.Madvise(m.page(dropped), unix.MADV_DONTNEED))
		m.versions[dropped] = 0
		m.writes[writer]++
		m.mu.Unlock()
	}
}

// scribble works on each page for a while, so that less CPU means fewer changed pages.
func (m *memory) scribble() {
	for page := 0; ; page = (page + 1) % len(m.versions) {
		m.mu.Lock()
		for range 40 {
			m.write(page)
		}
		m.mu.Unlock()
	}
}

func (m *memory) check() (writes []uint64, corrupt string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	writes = append(writes, m.writes[:]...)
	for page := 0; page < len(m.versions) && corrupt == ""; page++ {
		corrupt = m.checkPage(page)
	}
	return writes, corrupt
}

func (m *memory) checkPage(page int) (corrupt string) {
	for data := m.page(page); len(data) > 0; data = data[8:] {
		if got := binary.NativeEndian.Uint64(data); got != m.word(page, len(data)) {
			return fmt.Sprintf("page %d holds %#x, not %#x", page, got, m.word(page, len(data)))
		}
	}
	return ""
}
