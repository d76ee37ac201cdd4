package main

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	segmentMebibytes = 256
	// busyPages at the segment's start are rewritten all the time, each by a process that ends at once.
	busyPages = 64
)

//go:nosplit
func forkWriter(memory []uint64, version uint64) int {
	pid := fork()
	if pid == 0 {
		fill(memory, version)
		raw(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return pid
}

// segment has a large anonymous shared mapping, with a read-only part, a part that comes and goes, and a hole.
func segment() func() {
	const mebibyte = 256 * pageWords
	all := mapWords(segmentMebibytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	busy, fleeting, hole, still := all[:busyPages*pageWords], all[mebibyte:2*mebibyte], all[2*mebibyte:4*mebibyte], all[4*mebibyte:]
	fill(still, 1)
	must(unix.Mprotect(bytesOf(still[:pageWords]), unix.PROT_READ))
	must(unix.Madvise(bytesOf(still[pageWords:]), unix.MADV_DONTFORK))
	before := sharedMappings()

	var mu sync.Mutex
	var versions [busyPages]uint64
	var removed bool
	step := func(version uint64) {
		mu.Lock()
		defer mu.Unlock()
		page := version % busyPages
		get(unix.Wait4(forkWriter(busy[page*pageWords:][:pageWords], version), nil, 0, nil))
		versions[page] = version
		if removed = version%2 == 0; removed {
			must(unix.Madvise(bytesOf(fleeting), unix.MADV_REMOVE))
		} else {
			fill(fleeting, 2)
		}
	}
	for version := range uint64(busyPages) {
		step(version)
	}
	go func() {
		for version := uint64(busyPages); ; version++ {
			step(version)
			time.Sleep(50 * time.Millisecond)
		}
	}()

	return func() {
		mu.Lock()
		defer mu.Unlock()
		equal("the shared mappings", sharedMappings(), before)
		equal("the soundness of the still part", holds(still, 1), true)
		equal("the part that comes and goes", holds(fleeting, 2), !removed)
		for page, version := range versions {
			equal("the soundness of a busy page", holds(busy[page*pageWords:][:pageWords], version), true)
		}
		resident := make([]byte, len(hole)/pageWords)
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&hole[0])), uintptr(len(hole)*8), uintptr(unsafe.Pointer(&resident[0])))
		equal("the result of mincore", errno, 0)
		equal("the pages missing from the hole", bytes.Count(resident, []byte{0}), len(resident))
	}
}

// sharedMappings lists the addresses, permissions and offset of each, and whether a child gets it.
func sharedMappings() string {
	var list strings.Builder
	var shared bool
	for line := range strings.Lines(string(get(os.ReadFile("/proc/self/smaps")))) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(fields[0], ":"):
			if shared = strings.HasSuffix(fields[1], "s"); shared {
				fmt.Fprintln(&list, fields[:3])
			}
		case fields[0] == "VmFlags:" && shared:
			fmt.Fprintln(&list, slices.Contains(fields, "dc"))
		}
	}
	return list.String()
}
