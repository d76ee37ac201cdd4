package selftest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
)

// exercises has, for a command, what Subject makes for the tricks of package fixups to carry. Each function returns
// the test that it must pass after the move. The tests find what went wrong, so no error is looked at before.
var exercises = map[command]map[string]func() func() bool{
	beHost: {
		"a timerfd": idleTimer, "a terminal": terminal, "an empty datagram": emptyDatagram, "a renamed socket": renamedSocket,
		"a FIFO": quietFIFO, "a thread's file": threadFile, "a lease": lease, "a watch": watchedFile, "a forked child": forkedChild,
		"a masked folder": maskedFolder,
		"shared memory": func() func() bool {
			return filled(unix.Mmap(-1, 0, 1<<20, readWrite, unix.MAP_SHARED|unix.MAP_ANONYMOUS))
		},
	},
	beGuest: {"what two containers share": visit},
	welcome: {"what two containers share": receiveVisit},
}

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	// masked is a folder that runc hides.
	masked = "/proc/fs"
	// meetingPlace is the host's renamed socket.
	meetingPlace = volume + "/socket"
)

func value[T any](v T, _ error) T { return v }

func open(path string, flags int) int { return value(unix.Open(path, flags|unix.O_NONBLOCK, 0o600)) }

// reads reports whether a descriptor yields just that, once it has something.
func reads(fd int, want string) bool {
	buffer := make([]byte, 64)
	_ = unix.SetNonblock(fd, false)
	n, err := unix.Read(fd, buffer)
	return err == nil && string(buffer[:n]) == want
}

func filled(memory []byte, _ error) func() bool {
	copy(memory, "kept")
	return func() bool { return bytes.HasPrefix(memory, []byte("kept")) }
}

func maskedFolder() func() bool {
	return func() bool {
		names, err := os.ReadDir(masked)
		return err == nil && len(names) == 0 && errors.Is(unix.Mkdir(masked+"/new", 0o700), unix.EROFS)
	}
}

func idleTimer() func() bool {
	fd := value(unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK))
	_ = unix.TimerfdSettime(fd, unix.TFD_TIMER_ABSTIME, &unix.ItimerSpec{}, nil)
	return func() bool { _, err := unix.Read(fd, make([]byte, 8)); return errors.Is(err, unix.EAGAIN) }
}

func terminal() func() bool {
	master := open("/dev/pts/ptmx", unix.O_RDWR|unix.O_NOCTTY)
	_ = unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0)
	open("/dev/pts/0", unix.O_RDWR)
	own := open("/dev/tty", unix.O_RDWR)
	return func() bool { return value(unix.Write(own, []byte("x"))) == 1 && reads(master, "x") }
}

func emptyDatagram() func() bool {
	pair := value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM, 0))
	_, _ = unix.Send(pair[0], nil, 0), unix.Send(pair[0], []byte("x"), 0)
	return func() bool { return reads(pair[1], "") && reads(pair[1], "x") }
}

var listening *net.UnixListener

func renamedSocket() func() bool {
	listening = value(net.ListenUnix("unix", &net.UnixAddr{Name: meetingPlace + ".new"}))
	_ = os.Rename(meetingPlace+".new", meetingPlace)
	return func() bool { return value(net.Dial("unix", meetingPlace)) != nil }
}

func quietFIFO() func() bool {
	_ = unix.Mkfifo("/fifo", 0o600)
	poll := []unix.PollFd{{Fd: int32(open("/fifo", unix.O_RDONLY)), Events: unix.POLLIN}}
	return func() bool { return value(unix.Poll(poll, 0)) <= 0 }
}

func threadFile() func() bool {
	var other int
	for _, task := range value(os.ReadDir("/proc/self/task")) {
		other = max(other, value(strconv.Atoi(task.Name())))
	}
	path := fmt.Sprintf("/proc/1/task/%d/stat", other)
	fd, owner := open(path, unix.O_RDONLY), [2]int32{fixups.OwnerIsThread, int32(other)}
	signalling := value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))[0]
	_, _, _ = unix.Syscall(unix.SYS_FCNTL, uintptr(signalling), unix.F_SETOWN_EX, uintptr(unsafe.Pointer(&owner)))
	return func() bool {
		return value(os.Readlink(fmt.Sprint("/proc/self/fd/", fd))) == path && value(unix.FcntlInt(uintptr(signalling), unix.F_GETOWN, 0)) == other
	}
}

// lease and watchedFile pass on a node that allows no more leases, or watches.
func lease() func() bool {
	fd := open("/leased", unix.O_RDONLY|unix.O_CREAT)
	_, refused := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	copied := value(unix.Dup(fd))
	return func() bool {
		return refused != nil || value(unix.FcntlInt(uintptr(copied), unix.F_GETLEASE, 0)) == unix.F_RDLCK
	}
}

func watchedFile() func() bool {
	fd, queue := open("/watched", unix.O_RDWR|unix.O_CREAT), value(unix.InotifyInit1(unix.IN_NONBLOCK))
	_, refused := unix.InotifyAddWatch(queue, "/watched", unix.IN_ATTRIB)
	return func() bool {
		return refused != nil || unix.Fchmod(fd, 0o400) == nil && value(unix.Read(queue, make([]byte, 64))) > 0
	}
}

// forkedChild's child has no runtime, so it makes only raw calls.
func forkedChild() func() bool {
	memory := value(unix.Mmap(-1, 0, 1<<20, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	copy(memory, bytes.Repeat([]byte("x"), len(memory)))
	pair := value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	if pid, _, _ := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0); pid == 0 {
		for {
			_, _, _ = syscall.RawSyscall(unix.SYS_READ, uintptr(pair[1]), uintptr(unsafe.Pointer(&memory[0])), 1)
			_, _, _ = syscall.RawSyscall(unix.SYS_WRITE, uintptr(pair[1]), uintptr(unsafe.Pointer(&memory[len(memory)-1])), 1)
		}
	}
	return func() bool { return value(unix.Write(pair[0], []byte("?"))) == 1 && reads(pair[0], "x") }
}

// common maps a System V segment and a memfd.
func common(memfd int) (segment, file []byte) {
	const key, size = 1, 4096
	return value(unix.SysvShmAttach(value(unix.SysvShmGet(key, size, unix.IPC_CREAT|0o600)), 0, 0)), value(unix.Mmap(memfd, 0, size, readWrite, unix.MAP_SHARED))
}

// visit's test follows receiveVisit's, and reads what that has written.
func visit() func() bool {
	conn, memfd := value(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)), value(unix.MemfdCreate("common", 0))
	_, _ = unix.Connect(conn, &unix.SockaddrUnix{Name: meetingPlace}), unix.Ftruncate(memfd, 4096)
	_ = unix.Sendmsg(conn, []byte("x"), unix.UnixRights(memfd), nil, 0)
	segment, file := common(memfd)
	return func() bool { return reads(conn, "x") && segment[0] == 1 && file[0] == 1 }
}

func receiveVisit() func() bool {
	conn, control := value(listening.AcceptUnix()), make([]byte, unix.CmsgSpace(4))
	_, _, _, _, _ = conn.ReadMsgUnix(make([]byte, 1), control)
	segment, file := common(int(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):])))
	return func() bool {
		segment[0], file[0] = 1, 1
		return value(conn.Write([]byte("x"))) == 1
	}
}
