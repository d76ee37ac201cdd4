package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// echo is the guest's side of shared memory: it copies the first word to the second.
func echo(memory []uint64) {
	for range time.Tick(5 * time.Millisecond) {
		atomic.StoreUint64(&memory[1], atomic.LoadUint64(&memory[0]))
	}
}

// echoed is the owner's side.
func echoed(what string, memory []uint64) func() {
	var round uint64
	fill(memory[2:], round)
	return func() {
		equal("the soundness of "+what, holds(memory[2:], round), true)
		round++
		fill(memory[2:], round)
		atomic.StoreUint64(&memory[0], round)
		await("an echo in "+what, func() bool { return atomic.LoadUint64(&memory[1]) == round })
	}
}

var mappedFiles = []string{"/shared/mapped", "/dev/shm/mapped"}

func mapFile(path string) []uint64 {
	const size = 1 << 20
	fd := get(unix.Open(path, unix.O_RDWR|unix.O_CREAT, 0o600))
	must(unix.Ftruncate(fd, size))
	return words(get(unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)))
}

func mappingOwner() func() {
	var checks []func()
	for _, path := range mappedFiles {
		checks = append(checks, echoed(path, mapFile(path)))
	}
	return all(checks...)
}

func mappingGuest() func() {
	for _, path := range mappedFiles {
		go echo(mapFile(path))
	}
	return func() {}
}

const memfdSize = 1 << 20

// memfdOwner passes the guest a memfd, and keeps only a mapping of it.
func memfdOwner() func() {
	fd := get(unix.MemfdCreate("passed", unix.MFD_CLOEXEC))
	must(unix.Ftruncate(fd, memfdSize))
	check := echoed("a memfd", words(get(unix.Mmap(fd, 0, memfdSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))))
	guest := accept(serve(unix.SOCK_STREAM, "@memfd"))
	must(unix.Sendmsg(guest, []byte{0}, unix.UnixRights(fd), nil, 0))
	must(errors.Join(unix.Close(guest), unix.Close(fd)))
	return check
}

func memfdGuest() func() {
	const position = 123
	fd := receiveDescriptor(dial(unix.SOCK_STREAM, "@memfd"))
	get(unix.Seek(fd, position, io.SeekStart))
	go echo(words(get(unix.Mmap(fd, 0, memfdSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))))
	return func() {
		equal("the memfd's position", get(unix.Seek(fd, 0, io.SeekCurrent)), position)
		equal("the memfd's name", get(os.Readlink(fmt.Sprint("/proc/self/fd/", fd))), "/memfd:passed (deleted)")
	}
}
