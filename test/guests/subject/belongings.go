package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const unread = "unread"

// belongings is state that the kernel keeps for the program, of the kinds that need no file.
type belongings struct {
	pipe, pair     [2]int
	counter, timer int
	first          kernelState
	clock          time.Duration
}

// kernelState is what a move must not change.
type kernelState struct {
	Pid, User, Session, PipeBytes, SocketBuffer, Flags int
	InPipe, InSocket, Hostname                         string
	Count                                              [8]byte
	Interval                                           unix.Timespec
	Limit                                              unix.Rlimit
}

func newBelongings() *belongings {
	b := &belongings{}
	var err error
	must(unix.Pipe2(b.pipe[:], unix.O_NONBLOCK))
	_, err = unix.FcntlInt(uintptr(b.pipe[0]), unix.F_SETPIPE_SZ, 2*pageSize)
	must(err)
	b.pair, err = unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	must(err)
	must(unix.SetsockoptInt(b.pair[1], unix.SOL_SOCKET, unix.SO_SNDBUF, 12345))
	for _, fd := range []int{b.pipe[1], b.pair[1]} {
		_, err = unix.Write(fd, []byte(unread))
		must(err)
	}
	b.counter, err = unix.Eventfd(42, unix.EFD_NONBLOCK)
	must(err)
	b.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, 0)
	must(err)
	hour := unix.NsecToTimespec(time.Hour.Nanoseconds())
	must(unix.TimerfdSettime(b.timer, 0, &unix.ItimerSpec{Interval: hour, Value: hour}, nil))
	must(unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
	b.first = b.state()
	return b
}

// state puts back what it reads. A call that fails leaves a zero, which then differs.
func (b *belongings) state() (s kernelState) {
	s.Pid, s.User = os.Getpid(), os.Getuid()
	s.Session, _ = unix.Getsid(0)
	s.Hostname, _ = os.Hostname()
	s.PipeBytes, _ = unix.FcntlInt(uintptr(b.pipe[0]), unix.F_GETPIPE_SZ, 0)
	s.Flags, _ = unix.FcntlInt(uintptr(b.pipe[1]), unix.F_GETFL, 0)
	s.SocketBuffer, _ = unix.GetsockoptInt(b.pair[1], unix.SOL_SOCKET, unix.SO_SNDBUF)
	s.InPipe, s.InSocket = passRound(b.pipe), passRound(b.pair)
	copy(s.Count[:], passRound([2]int{b.counter, b.counter}))
	var timer unix.ItimerSpec
	_ = unix.TimerfdGettime(b.timer, &timer)
	s.Interval = timer.Interval
	_ = unix.Getrlimit(unix.RLIMIT_CORE, &s.Limit)
	return s
}

func passRound(ends [2]int) string {
	data := make([]byte, 64)
	n, _ := unix.Read(ends[0], data)
	data = data[:max(n, 0)]
	_, _ = unix.Write(ends[1], data)
	return string(data)
}

// check says what has changed, if anything has.
func (b *belongings) check() string {
	before := b.clock
	if b.clock = readClock(unix.CLOCK_MONOTONIC); b.clock < before {
		return fmt.Sprintf("the monotonic clock went from %s back to %s", before, b.clock)
	} else if now := b.state(); now != b.first {
		return fmt.Sprintf("the kernel has %+v, and had %+v", now, b.first)
	}
	return ""
}

func isConfined() bool {
	threads, _ := os.ReadDir("/proc/self/task")
	return slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
		var cpus unix.CPUSet
		id, _ := strconv.Atoi(thread.Name())
		return unix.SchedGetaffinity(id, &cpus) == nil && cpus.Count() < runtime.NumCPU()
	})
}
