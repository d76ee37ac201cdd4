package main

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These fixtures act while their memory is still loading, which goes from high addresses to low ones.

func init() {
	fixtures["ballast"], fixtures["relay"], fixtures["early-fork"], fixtures["locked-parent"] = ballast, relay, earlyFork, lockedParent
}

// afterEachMove calls act the moment that the process has been moved. The result is a check, and each but the first expects a move.
func afterEachMove(act func()) func() {
	outcomes := make(chan any, 1)
	outcomes <- nil
	// The monotonic clock skips the pause, by way of a new offset in its namespace.
	offsets := func() string { return string(get(os.ReadFile("/proc/self/timens_offsets"))) }
	go func(last string) {
		for range time.Tick(time.Millisecond) {
			if now := offsets(); now != last {
				last = now
				outcomes <- attempt(act)
			}
		}
	}(offsets())
	return func() {
		if failure := <-outcomes; failure != nil {
			panic(failure)
		}
	}
}

var lowAddresses atomic.Uintptr

// mapLow reserves addresses that are loaded after all others.
func mapLow(size uintptr, protection int) []uint64 {
	const low, spacing = 1 << 36, 1 << 32
	at := unsafe.Add(nil, low+lowAddresses.Add(spacing))
	return unsafe.Slice((*uint64)(get(unix.MmapPtr(-1, 0, at, size, protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE))), size/8)
}

// ballast keeps the loader busy.
func ballast() func() {
	memory := mapWords(192, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	fill(memory, 7)
	return func() { equal("the soundness of the ballast", holds(memory, 7), true) }
}

// relay has one thread move a mapping to the place that another thread's has just left, many times over.
func relay() func() {
	const (
		lanes, size = 256, 64 << 10
		writable    = unix.PROT_READ | unix.PROT_WRITE
	)
	base := unsafe.Pointer(&mapLow(lanes*6*size, unix.PROT_NONE)[0])
	must(unix.MunmapPtr(base, lanes*6*size))
	// Each lane has three places. The leader is at round, the follower one behind, and the third is free.
	place := func(lane, index int) unsafe.Pointer { return unsafe.Add(base, (lane*3+index%3)*2*size) }
	wordsAt := func(lane, index int) []uint64 { return unsafe.Slice((*uint64)(place(lane, index)), size/8) }
	round := 1
	for lane := range lanes {
		for runner := range 2 {
			get(unix.MmapPtr(-1, 0, place(lane, round-runner), size, writable, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE))
			for i := range size / 8 {
				wordsAt(lane, round-runner)[i] = uint64(lane*2 + runner + 1)
			}
		}
	}
	step := func(lane, from int) {
		get(unix.MremapPtr(place(lane, from), size, place(lane, from+1), size, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED))
	}
	return afterEachMove(func() {
		var followed atomic.Int64
		var follower sync.WaitGroup
		follower.Go(func() {
			for lane := range lanes {
				for unix.Msync(bytesOf(wordsAt(lane, round)), unix.MS_ASYNC) == nil {
				}
				step(lane, round-1)
				followed.Add(1)
			}
		})
		for lane := range lanes {
			for step(lane, round); followed.Load() <= int64(lane); {
				runtime.Gosched()
			}
		}
		follower.Wait()
		round++
		for lane := range lanes {
			for runner := range 2 {
				for _, word := range wordsAt(lane, round-runner) {
					equal("a word of a moved mapping", word, uint64(lane*2+runner+1))
				}
			}
		}
	})
}

//go:nosplit
func forkChecker(memory, wiped []uint64) int {
	pid := fork()
	if pid == 0 {
		code := uintptr(0)
		if !holds(memory, 5) {
			code = 1
		} else if wiped[0] != 0 {
			code = 2
		}
		raw(unix.SYS_EXIT_GROUP, code, 0, 0)
	}
	return pid
}

// earlyFork has a child read 192 MiB, as a Redis that saves does, and a page that a fork must wipe.
func earlyFork() func() {
	const writable = unix.PROT_READ | unix.PROT_WRITE
	memory, wiped := mapLow(192<<20, writable), mapLow(4096, writable)
	fill(memory, 5)
	fill(wiped, 6)
	must(unix.Madvise(bytesOf(wiped), unix.MADV_WIPEONFORK))
	return afterEachMove(func() {
		child := forkChecker(memory, wiped)
		equal("the success of the fork", child > 0, true)
		var end unix.WaitStatus
		await("the child", func() bool { pid, _ := unix.Wait4(child, &end, 0, nil); return pid == child })
		equal("the child's status", end, 0)
		equal("the soundness of the parent's memory", holds(memory, 5) && holds(wiped, 6), true)
	})
}

//go:nosplit
func forkOwner(socket uintptr, memory []uint64) {
	if fork() != 0 {
		return
	}
	fill(memory, 9)
	for sound := false; ; raw(unix.SYS_WRITE, socket, uintptr(unsafe.Pointer(&sound)), 1) {
		raw(unix.SYS_READ, socket, uintptr(unsafe.Pointer(&sound)), 1)
		sound = holds(memory, 9)
	}
}

// lockedParent has a child that has written to pages which the parent locked, and never touched.
func lockedParent() func() {
	const onFault = 1 // MLOCK_ONFAULT
	memory := mapLow(32<<10, unix.PROT_READ|unix.PROT_WRITE)
	equal("the result of mlock2", raw(unix.SYS_MLOCK2, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)*8), onFault), 0)
	pair := get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	forkOwner(uintptr(pair[1]), memory)
	child := os.NewFile(uintptr(pair[0]), "child")
	return func() {
		answer := make([]byte, 1)
		get(child.Write(answer))
		get(child.Read(answer))
		equal("the soundness of the child's memory", answer[0], 1)
	}
}
