package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// idleFIFOs has two FIFOs that never had a writer, one of them in an epoll set, and one whose reader has left data behind.
func idleFIFOs() func() {
	open := func(name string, flags int) int {
		_ = unix.Mkfifo(name, 0o600)
		return get(unix.Open(name, flags|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
	}
	watched, blocking := open("/shared/watched", unix.O_RDONLY), open("/blocking", unix.O_RDONLY)
	must(unix.SetNonblock(blocking, false))
	get(unix.FcntlInt(uintptr(blocking), unix.F_SETPIPE_SZ, 128<<10))
	set := get(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
	must(unix.EpollCtl(set, unix.EPOLL_CTL_ADD, watched, &unix.EpollEvent{Events: unix.EPOLLIN}))
	reader := open("/shared/deserted", unix.O_RDONLY)
	writer := open("/shared/deserted", unix.O_WRONLY)
	get(unix.Write(writer, []byte("left")))
	must(unix.Close(reader))
	return func() {
		equal("the events of idle FIFOs", pollNow(watched)|pollNow(blocking), 0)
		equal("the number of epoll's events", get(unix.EpollWait(set, make([]unix.EpollEvent, 1), 0)), 0)
		must(unix.EpollCtl(set, unix.EPOLL_CTL_MOD, watched, &unix.EpollEvent{Events: unix.EPOLLIN}))
		equal("O_NONBLOCK", get(unix.FcntlInt(uintptr(blocking), unix.F_GETFL, 0))&unix.O_NONBLOCK, 0)
		equal("the FIFO's size", get(unix.FcntlInt(uintptr(blocking), unix.F_GETPIPE_SZ, 0)), 128<<10)
		reader, buffer := open("/shared/deserted", unix.O_RDONLY), make([]byte, 16)
		equal("what a reader had left", string(buffer[:get(unix.Read(reader, buffer))]), "left")
		get(unix.Write(writer, []byte("left")))
		must(unix.Close(reader))
	}
}

// endedInput reads its standard input to the end, which must stay one.
func endedInput() func() {
	return func() {
		await("the end of standard input", func() bool { return pollNow(0)&unix.POLLHUP != 0 })
		get(io.Copy(io.Discard, os.Stdin))
	}
}

// terminals has a pseudo-terminal that is full of unread output, and one with unread lines, an end of file and half a line.
func terminals() func() {
	open := func() (master, slave int) {
		master = get(unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
		must(unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0))
		name := fmt.Sprint("/dev/pts/", get(unix.IoctlGetUint32(master, unix.TIOCGPTN)))
		return master, get(unix.Open(name, unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
	}
	read := func(fd int) string {
		buffer := make([]byte, 4096)
		await("something to read", func() bool { return pollNow(fd) != 0 })
		return string(buffer[:get(unix.Read(fd, buffer))])
	}
	readAll := func(what string, fd int, want string) {
		var got string
		for len(got) < len(want) && strings.HasPrefix(want, got) {
			got += read(fd)
		}
		equal("the rest of "+what, fmt.Sprintf("%.20q", got[max(len(got)-12, 0):]), fmt.Sprintf("%.20q", want[len(want)-12:]))
		equal("that "+what+" is as written, and no more", got == want && pollNow(fd) == 0, true)
	}
	screen, printer := open()
	keyboard, typist := open()
	var printed []byte
	fill := func() {
		text := bytes.Repeat([]byte("a line of output\n"), 4000)
		printed = nil
		for range 2 {
			n, _ := unix.Write(printer, text[len(printed):])
			printed = text[:len(printed)+max(n, 0)]
			await("the output to be readable", func() bool { return get(unix.IoctlGetUint32(screen, unix.TIOCINQ)) >= 4095 })
		}
		get(unix.Write(keyboard, []byte("one\rtwo\x04\x04hal")))
		await("the echo", func() bool { return get(unix.IoctlGetUint32(keyboard, unix.TIOCINQ)) == 11 })
	}
	fill()
	return func() {
		readAll("the output", screen, strings.ReplaceAll(string(printed), "\n", "\r\n"))
		get(unix.Write(keyboard, []byte("f\r")))
		for _, want := range []string{"one\n", "two", "", "half\n"} {
			equal("a line of input", read(typist), want)
		}
		readAll("the echo", keyboard, "one\r\ntwohalf\r\n")
		fill()
	}
}

// onThread calls do on a thread of its own, which it may change, and returns a way to call more there.
func onThread(do func()) (again func(func())) {
	calls, failures := make(chan func()), make(chan any)
	go func() {
		runtime.LockOSThread()
		for call := range calls {
			failures <- attempt(call)
		}
	}()
	again = func(do func()) {
		calls <- do
		equal("the thread's finding", <-failures, nil)
	}
	again(do)
	return again
}

// endedThread calls do on a thread that has ended when it returns.
func endedThread(do func()) {
	ended := make(chan int)
	go func() {
		runtime.LockOSThread()
		do()
		ended <- unix.Gettid()
	}()
	tid := <-ended
	await("a thread to end", func() bool { return unix.Tgkill(os.Getpid(), tid, 0) != nil })
}

// The first thread is kept out of onThread and endedThread.
func init() { runtime.LockOSThread() }

// threadFiles has files of threads open: one that a child shares, and one of a thread that has ended.
func threadFiles() func() {
	var tid, dead int
	onThread(func() { tid = unix.Gettid() })
	endedThread(func() { dead = get(unix.Open("/proc/thread-self/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)) })
	name := fmt.Sprintf("/proc/%d/task/%d/stat", os.Getpid(), tid)
	stat, direct := get(os.Open(name)), get(os.Open(fmt.Sprintf("/proc/%d/stat", tid)))
	child := exec.Command("sleep", "9999")
	child.Stdin = stat
	must(child.Start())
	return func() {
		for _, file := range []*os.File{stat, direct} {
			text := make([]byte, 12)
			get(file.ReadAt(text, 0))
			equal("the ID in "+file.Name(), strings.Fields(string(text))[0], fmt.Sprint(tid))
		}
		equal("the child's input", get(os.Readlink(fmt.Sprintf("/proc/%d/fd/0", child.Process.Pid))), name)
		position := get(stat.Seek(1, io.SeekCurrent))
		equal("the child's position", strings.Fields(string(get(os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/0", child.Process.Pid)))))[1], fmt.Sprint(position))
		equal("FD_CLOEXEC", get(unix.FcntlInt(direct.Fd(), unix.F_GETFD, 0)), unix.FD_CLOEXEC)
		_, err := unix.Pread(dead, make([]byte, 1), 0)
		equal[error]("the error of reading an ended thread's file", err, unix.ESRCH)
	}
}

// removedFolder has a child that works in a folder which is gone, like its parent folder.
func removedFolder() func() {
	child := exec.Command("sleep", "9999")
	child.Dir = "/shared/gone/too"
	must(os.MkdirAll(child.Dir, 0o755))
	must(child.Start())
	must(os.RemoveAll("/shared/gone"))
	return func() {
		equal("the working folder", get(os.Readlink(fmt.Sprintf("/proc/%d/cwd", child.Process.Pid))), child.Dir+" (deleted)")
		equal[error]("the error of looking for its parent", unix.Access("/shared/gone", 0), unix.ENOENT)
	}
}

// lease has a read lease under two descriptors, and is told of its breaking under the one that took it.
func lease() func() {
	const name, number = "/shared/leased", 41
	must(os.WriteFile(name, nil, 0o600))
	fd := get(unix.Open(name, unix.O_RDONLY|unix.O_CLOEXEC, 0))
	get(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, fd+1))
	var news int
	take := func() {
		get(unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK))
		get(unix.FcntlInt(uintptr(fd), unix.F_SETSIG, number))
		owner := [2]int32{0, int32(unix.Gettid())} // F_OWNER_TID
		_, _, errno := unix.Syscall(unix.SYS_FCNTL, uintptr(fd), unix.F_SETOWN_EX, uintptr(unsafe.Pointer(&owner)))
		equal("the error of F_SETOWN_EX", errno, 0)
	}
	there := onThread(func() {
		set := unix.Sigset_t{Val: [16]uint64{1 << (number - 1)}}
		must(unix.PthreadSigmask(unix.SIG_BLOCK, &set, nil))
		news = get(unix.Signalfd(-1, &set, unix.SFD_NONBLOCK|unix.SFD_CLOEXEC))
		take()
	})
	return func() {
		there(func() {
			_, err := unix.Open(name, unix.O_WRONLY|unix.O_NONBLOCK, 0)
			equal[error]("the error of opening a leased file", err, unix.EWOULDBLOCK)
			var info unix.SignalfdSiginfo
			get(unix.Read(news, unsafe.Slice((*byte)(unsafe.Pointer(&info)), unsafe.Sizeof(info))))
			get(unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK))
			take()
			equal("the descriptor in the lease's signal", int(info.Fd), fd)
		})
	}
}
