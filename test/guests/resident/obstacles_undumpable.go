package main

import (
	"maps"
	"os"
	"os/signal"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are passed to call as numbers, so they must not be on a stack.
var (
	threadEvent = [16]int32{2: int32(unix.SIGPROF), 3: 4} // struct sigevent, with SIGEV_THREAD_ID
	timerID     int32
)

func init() {
	maps.Copy(obstacles, map[string]func(){
		"ended-timer": func() {
			endedThread(func() {
				threadEvent[4] = int32(unix.Gettid())
				call(unix.SYS_TIMER_CREATE, unix.CLOCK_MONOTONIC, uintptr(unsafe.Pointer(&threadEvent)), uintptr(unsafe.Pointer(&timerID)))
			})
		},
		"forked-epoll": func() {
			set, watched := get(unix.EpollCreate1(0)), get(unix.Eventfd(0, 0))
			must(unix.EpollCtl(set, unix.EPOLL_CTL_ADD, watched, &unix.EpollEvent{Events: unix.EPOLLIN}))
			forkIdle()
			must(unix.Close(watched))
		},
		"trap":      func() { leavePending(unix.SIGTRAP) },
		"continued": func() { leavePending(unix.SIGCONT) },
		"half-datagram": func() {
			fd := inet(unix.AF_INET, unix.SOCK_DGRAM)
			must(unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_CORK, 1))
			must(unix.Sendto(fd, []byte("half"), 0, &unix.SockaddrInet4{Addr: loopback, Port: 9}))
		},
		"broken-lease": func() {
			signal.Ignore(unix.SIGIO)
			get(unix.FcntlInt(uintptr(get(unix.Open("/shared/leased", unix.O_RDONLY|unix.O_CREAT, 0o600))), unix.F_SETLEASE, unix.F_RDLCK))
			_, _ = unix.Open("/shared/leased", unix.O_WRONLY|unix.O_NONBLOCK, 0)
		},
		"signed": func() {
			fd := inet(unix.AF_INET, unix.SOCK_STREAM)
			must(unix.SetsockoptTCPMD5Sig(fd, unix.SOL_TCP, unix.TCP_MD5SIG, &unix.TCPMD5Sig{Addr: unix.SockaddrStorage{Family: unix.AF_INET}, Keylen: 4}))
			must(unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback, Port: 1179}))
			must(unix.Listen(fd, 1))
		},
		"user-client": func() {
			listener := serve(unix.SOCK_STREAM, "@server")
			asUser(func() { dial(unix.SOCK_STREAM, "@server") })
			accept(listener)
		},
		"user-waiting": func() {
			serve(unix.SOCK_STREAM, "@server")
			asUser(func() { dial(unix.SOCK_STREAM, "@server") })
		},
		"user-pair": func() { asUser(func() { get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM, 0)) }) },
		"given-away": func() {
			asUser(func() {
				id := get(unix.SysvShmGet(unix.IPC_PRIVATE, 1, unix.IPC_CREAT|0o600))
				get(unix.SysvShmCtl(id, unix.IPC_SET, &unix.SysvShmDesc{Perm: unix.SysvIpcPerm{Mode: 0o600}}))
			})
		},
		"taken-name": func() {
			serve(unix.SOCK_STREAM, "/shared/first")
			must(os.Rename("/shared/first", "/shared/second"))
			must(os.WriteFile("/shared/first", nil, 0o600))
		},
	})
}

func leavePending(signal unix.Signal) {
	onThread(func() {
		must(unix.PthreadSigmask(unix.SIG_BLOCK, &unix.Sigset_t{Val: [16]uint64{1 << (signal - 1)}}, nil))
		must(unix.Tgkill(os.Getpid(), unix.Gettid(), signal))
	})
}

// ownContinue blocks SIGCONT in all threads, and its check leaves one pending that the process has sent itself.
func ownContinue() func() {
	var before unix.Sigset_t
	set := unix.Sigset_t{Val: [16]uint64{1 << (unix.SIGCONT - 1)}}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if must(unix.PthreadSigmask(unix.SIG_BLOCK, &set, &before)); before.Val[0]&set.Val[0] == 0 {
		must(unix.Exec("/proc/self/exe", os.Args, os.Environ())) // Only so does each of Go's threads inherit the mask.
	}
	taken := get(unix.Signalfd(-1, &set, unix.SFD_NONBLOCK))
	return func() {
		_, _ = unix.Read(taken, make([]byte, unsafe.Sizeof(unix.SignalfdSiginfo{}))) // The facade may have left one.
		must(unix.Kill(os.Getpid(), unix.SIGCONT))
	}
}

// asUser calls do on a thread whose effective user is 1000.
func asUser(do func()) {
	endedThread(func() {
		call(unix.SYS_SETRESUID, 0, 1000, 0)
		do()
	})
}
