package main

import (
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

var queueName = []byte("queue\x00")

// obstacles acquire what preflight must refuse.
var obstacles = map[string]func(){
	"mqueue": func() {
		call(unix.SYS_MQ_OPEN, uintptr(unsafe.Pointer(&queueName[0])), unix.O_CREAT|unix.O_RDWR, 0o600)
	},
	"segment":     func() { get(unix.SysvShmAttach(get(unix.SysvShmGet(unix.IPC_PRIVATE, 1, unix.IPC_CREAT|0o600)), 0, 0)) },
	"packet-pipe": func() { must(unix.Pipe2(make([]int, 2), unix.O_DIRECT)) },
	"notify":      func() { get(unix.FcntlInt(uintptr(get(unix.Open("/bin", unix.O_RDONLY, 0))), unix.F_NOTIFY, 4)) }, // DN_CREATE
	"mapped-lock": func() {
		fd := get(unix.Open("/shared/locked", unix.O_RDWR|unix.O_CREAT, 0o600))
		must(unix.Flock(fd, unix.LOCK_EX))
		get(unix.Mmap(fd, 0, 1, unix.PROT_READ, unix.MAP_SHARED))
		must(unix.Close(fd))
	},
	"netlink": func() {
		fd := get(unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE))
		// An empty message that asks to be acknowledged.
		get(unix.Write(fd, []byte{16, 0, 0, 0, unix.NLMSG_NOOP, 0, unix.NLM_F_REQUEST | unix.NLM_F_ACK, 15: 0}))
	},
	"credentials": func() {
		pair := get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0))
		must(unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_PASSCRED, 1))
		get(unix.Write(pair[1], []byte("unread")))
	},
	"backlog": func() {
		serve(unix.SOCK_STREAM, "@deaf")
		get(unix.Write(dial(unix.SOCK_STREAM, "@deaf"), []byte("unheard")))
	},
	"outside": func() { accept(serve(unix.SOCK_STREAM, "/shared/outside")) },
	"sender": func() {
		must(unix.Sendmsg(accept(serve(unix.SOCK_STREAM, "@passing")), []byte{0}, unix.UnixRights(get(unix.Eventfd(0, 0))), nil, 0))
	},
	"receiver":      func() { receiveDescriptor(dial(unix.SOCK_STREAM, "@passing")) },
	"idle-receiver": func() { dial(unix.SOCK_STREAM, "@passing") },
	"traced": func() {
		runtime.LockOSThread()
		child := exec.Command("sleep", "9999")
		child.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
		must(child.Start())
	},
	"user-namespace": func() {
		child := exec.Command("sleep", "9999")
		child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER}
		must(child.Start())
	},
	"adopted": func() {
		must(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
		must(exec.Command("setsid", "sh", "-c", "sleep 9999 &").Run())
	},
	"no-terminal": func() {
		null := get(os.Open(os.DevNull))
		for fd := range 3 {
			must(unix.Dup3(int(null.Fd()), fd, 0))
		}
	},
}
