package main

import (
	"bytes"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A forked child has none of Go's other threads, so it may call only functions that
// never enter the scheduler: those marked nosplit.

const pageWords = 4096 / 8

func mapWords(mebibytes, protection, flags int) []uint64 {
	return words(get(unix.Mmap(-1, 0, mebibytes<<20, protection, flags|unix.MAP_ANONYMOUS)))
}

func words(data []byte) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(&data[0])), len(data)/8)
}

func bytesOf(memory []uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&memory[0])), len(memory)*8)
}

//go:nosplit
func fill(memory []uint64, version uint64) {
	for i := range memory {
		memory[i] = version ^ uint64(uintptr(unsafe.Pointer(&memory[i])))
	}
}

//go:nosplit
func holds(memory []uint64, version uint64) bool {
	for i := range memory {
		if memory[i] != version^uint64(uintptr(unsafe.Pointer(&memory[i]))) {
			return false
		}
	}
	return true
}

//go:nosplit
func raw(call, a, b, c uintptr) uintptr {
	result, _, _ := syscall.RawSyscall6(call, a, b, c, 0, 0, 0)
	return result
}

var allSignals = ^uint64(0)

// fork returns 0 in the child, which blocks all signals.
//
//go:nosplit
func fork() int {
	pid, _, _ := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if pid == 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, uintptr(unsafe.Pointer(&allSignals)), 0, unsafe.Sizeof(allSignals), 0, 0)
	}
	return int(pid)
}

//go:nosplit
func forkIdle() int {
	pid := fork()
	for pid == 0 {
		raw(unix.SYS_PPOLL, 0, 0, 0)
	}
	return pid
}

// forkWorker forks a child that rewrites the end of private, and answers each byte
// on the socket with whether all its memory is right.
//
//go:nosplit
func forkWorker(socket uintptr, private, shared []uint64, version uint64) {
	if fork() != 0 {
		return
	}
	inherited, own := private[:len(private)-16*pageWords], private[len(private)-16*pageWords:]
	fill(own, version)
	for sound := false; ; raw(unix.SYS_WRITE, socket, uintptr(unsafe.Pointer(&sound)), 1) {
		raw(unix.SYS_READ, socket, uintptr(unsafe.Pointer(&sound)), 1)
		sound = holds(inherited, 1) && holds(own, version) && holds(shared[1:], shared[0])
	}
}

// forks has four children that share 48 MiB with it copy-on-write, and 16 MiB outright.
// After forking, it rewrites a quarter of the former, and extends that mapping.
func forks() func() {
	const writable = unix.PROT_READ | unix.PROT_WRITE
	reserved, shared := mapWords(50, unix.PROT_NONE, unix.MAP_PRIVATE), mapWords(16, writable, unix.MAP_SHARED)
	const mebibyte = 256 * pageWords
	private, extension := reserved[mebibyte:49*mebibyte], reserved[49*mebibyte:]
	must(unix.Mprotect(bytesOf(private), writable))
	fill(private, 1)
	fill(shared[1:], shared[0])
	var workers []*os.File
	for worker := range uint64(4) {
		pair := get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		forkWorker(uintptr(pair[1]), private, shared, 10+worker)
		workers = append(workers, os.NewFile(uintptr(pair[0]), "worker"))
	}
	must(unix.Mprotect(bytesOf(extension), writable))
	rewritten, kept := private[:12*mebibyte], private[12*mebibyte:]
	fill(rewritten, 2)
	fill(extension, 3)

	return func() {
		equal("the soundness of the parent's memory", holds(rewritten, 2) && holds(kept, 1) && holds(extension, 3) && holds(shared[1:], shared[0]), true)
		shared[0]++
		fill(shared[1:], shared[0])
		for _, worker := range workers {
			answer := make([]byte, 1)
			get(worker.Write(answer))
			get(worker.Read(answer))
			equal("the soundness of a child's memory", answer[0], 1)
		}
	}
}

//go:nosplit
func forkReader(memory []uint64, version uint64) int {
	pid := fork()
	if pid == 0 {
		code := uintptr(1)
		if holds(memory, version) {
			code = 0
		}
		raw(unix.SYS_EXIT_GROUP, code, 0, 0)
	}
	return pid
}

// lazyFork forks the moment it has been moved, while its memory is still arriving.
// The parent then rewrites what the child reads. Each check but the first expects a move.
func lazyFork() func() {
	memory := mapWords(96, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	fill(memory, 0)
	var moves, unsound atomic.Uint64
	go func() {
		// The monotonic clock skips the pause, by way of a new offset in its namespace.
		offsets := func() string { return string(get(os.ReadFile("/proc/self/timens_offsets"))) }
		for last := offsets(); ; time.Sleep(time.Millisecond) {
			if offsets() == last {
				continue
			}
			last = offsets()
			version := moves.Load()
			child := forkReader(memory, version)
			resident := make([]byte, len(memory)/pageWords)
			raw(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)*8), uintptr(unsafe.Pointer(&resident[0])))
			must(os.WriteFile("/shared/missing-at-fork", fmt.Append(nil, bytes.Count(resident, []byte{0})), 0o600))
			parentSound := holds(memory, version)
			fill(memory, version+1)
			var end unix.WaitStatus
			await("the child", func() bool { pid, _ := unix.Wait4(child, &end, 0, nil); return pid == child })
			if !parentSound || end != 0 {
				unsound.Add(1)
			}
			moves.Add(1)
		}
	}()
	var checks uint64
	return func() {
		await("a fork after the move", func() bool { return moves.Load() == checks })
		checks++
		equal("the number of forks with wrong memory", unsound.Load(), 0)
	}
}
