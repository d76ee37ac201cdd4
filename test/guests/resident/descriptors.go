package main

import (
	"bytes"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// exchange keeps a numbered message unread in each direction. A check reads the
// peer's, and writes the next, so one that is lost or repeated shows. in must not block.
func exchange(what string, in, out int) func() {
	round := 0
	message := func() []byte { return bytes.Repeat(fmt.Appendf(nil, "%-10s%10d", what, round), 200) }
	get(unix.Write(out, message()))
	return func() {
		got := make([]byte, len(message()))
		n, err := unix.Read(in, got)
		if err != nil || !bytes.Equal(got[:n], message()) {
			panic(fmt.Sprintf("%s in round %d: read %d bytes, %.20q: %v", what, round, n, got, err))
		}
		round++
		get(unix.Write(out, message()))
	}
}

func all(checks ...func()) func() {
	return func() {
		for _, check := range checks {
			check()
		}
	}
}

func pipes() func() {
	var pipe [2]int
	must(unix.Pipe2(pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
	pair := get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
	return all(exchange("pipe", pipe[0], pipe[1]), exchange("pair", pair[0], pair[1]))
}

// fifos reads one FIFO and writes another. It opens both for reading, as programs
// do that must not wait for their peer.
func fifos(reads, writes string) func() {
	open := func(name string, access int) int {
		_ = unix.Mkfifo("/shared/"+name, 0o600) // The peer may have been first.
		return get(unix.Open("/shared/"+name, access|unix.O_NONBLOCK, 0))
	}
	return exchange("fifo", open(reads, unix.O_RDONLY), open(writes, unix.O_RDWR))
}

// polls has an epoll that watches an eventfd with a count, and one without.
func polls() func() {
	poll := get(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
	watched := func(count uint, tag int32) int {
		fd := get(unix.Eventfd(count, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC))
		must(unix.EpollCtl(poll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: tag}))
		return fd
	}
	counting, idle := watched(5, 100), watched(0, 200)
	ready := func() (tags int32) {
		events := make([]unix.EpollEvent, 4)
		for _, event := range events[:get(unix.EpollWait(poll, events, 0))] {
			tags += event.Fd
		}
		return tags
	}
	return func() {
		equal("the sum of ready tags", ready(), 100)
		count := make([]byte, 8)
		get(unix.Read(counting, count))
		equal("the eventfd's count", count[0], 5)
		get(unix.Write(idle, count))
		equal("the sum of ready tags", ready(), 200)
		get(unix.Read(idle, count))
		get(unix.Write(counting, count))
	}
}

// watchedSockets has many in one epoll set. If renumbered, the last has given its number to another, which is not watched.
func watchedSockets(renumbered bool) fixture {
	return func() func() {
		const count = 600
		poll := get(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
		var pair [2]int
		for tag := range int32(count) {
			pair = get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
			must(unix.EpollCtl(poll, unix.EPOLL_CTL_ADD, pair[0], &unix.EpollEvent{Events: unix.EPOLLIN, Fd: tag}))
		}
		if added := pair[0]; renumbered {
			pair[0] = get(unix.FcntlInt(uintptr(added), unix.F_DUPFD_CLOEXEC, 0))
			must(unix.Dup3(get(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)), added, unix.O_CLOEXEC))
		}
		return func() {
			events, message := make([]unix.EpollEvent, 2), []byte{1}
			get(unix.Write(pair[1], message))
			equal("the number of ready sockets", get(unix.EpollWait(poll, events, 0)), 1)
			equal("its tag", events[0].Fd, count-1)
			get(unix.Read(pair[0], message))
		}
	}
}

// locks holds one of each kind, and looks at them through other descriptors.
func locks() func() {
	open := func() int { return get(unix.Open("/shared/locked", unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)) }
	held, rival := open(), open()
	must(unix.Flock(held, unix.LOCK_EX))
	must(unix.FcntlFlock(uintptr(held), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 10, Len: 5}))
	must(unix.FcntlFlock(uintptr(held), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: 20, Len: 7}))
	conflict := func(offset int64) unix.Flock_t {
		lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
		must(unix.FcntlFlock(uintptr(rival), unix.F_OFD_GETLK, &lock))
		return lock
	}
	return func() {
		equal[error]("a second flock's error", unix.Flock(rival, unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
		equal("the POSIX lock", conflict(12), unix.Flock_t{Type: unix.F_WRLCK, Start: 10, Len: 5, Pid: int32(os.Getpid())})
		equal("the OFD lock", conflict(22), unix.Flock_t{Type: unix.F_RDLCK, Start: 20, Len: 7, Pid: -1})
	}
}
