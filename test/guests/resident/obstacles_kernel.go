package main

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var aioContext uint64

// These are states of threads, mappings and sockets that lie outside preflight's allow-lists.
func init() {
	maps.Copy(obstacles, map[string]func(){
		"aio": func() { call(unix.SYS_IO_SETUP, 1, uintptr(unsafe.Pointer(&aioContext))) },
		"sealed": func() {
			page := get(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
			must(unix.Mseal(page, 0))
		},
		"thread-descriptors": onSpareThread(func() { must(unix.Unshare(unix.CLONE_FILES)) }),
		"thread-folder":      onSpareThread(func() { must(unix.Unshare(unix.CLONE_FS)) }),
		"thread-namespace":   onSpareThread(func() { must(unix.Unshare(unix.CLONE_NEWUTS)) }),
		"time-namespace":     onSpareThread(func() { must(unix.Unshare(unix.CLONE_NEWTIME)) }),
		"held-namespace": onSpareThread(func() {
			first := get(unix.Open("/proc/thread-self/ns/uts", unix.O_RDONLY, 0))
			must(unix.Unshare(unix.CLONE_NEWUTS))
			get(unix.Open("/proc/thread-self/ns/uts", unix.O_RDONLY, 0))
			must(unix.Setns(first, 0))
		}),
		"deadline": onSpareThread(func() {
			must(unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_DEADLINE, Flags: unix.SCHED_FLAG_RESET_ON_FORK, Runtime: 1e6, Deadline: 1e8, Period: 1e8}, 0))
		}),
		"shared-folder": func() { cloneIdle(unix.CLONE_FS | uintptr(unix.SIGCHLD)) },
		"exit-signal":   func() { cloneIdle(uintptr(unix.SIGUSR1)) },
		"key":           func() { get(unix.AddKey("user", "secret", []byte("x"), unix.KEY_SPEC_SESSION_KEYRING)) },
		"landlock": onSpareThread(func() {
			rules := unix.LandlockRulesetAttr{Access_fs: unix.LANDLOCK_ACCESS_FS_MAKE_BLOCK}
			must(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
			set, _, _ := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&rules)), unsafe.Sizeof(rules.Access_fs), 0)
			call(unix.SYS_LANDLOCK_RESTRICT_SELF, set, 0)
			must(unix.Close(int(set)))
		}),
		"32-bit":      startIdle32,
		"old-packets": func() { get(unix.Socket(unix.AF_PACKET, unix.SOCK_PACKET, 0)) },
		"socket-file": func() {
			serve(unix.SOCK_STREAM, "/shared/socket")
			get(unix.Open("/shared/socket", unix.O_PATH, 0))
		},
		"urgent": func() {
			listener, client := get(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)), get(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
			must(unix.Bind(listener, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
			must(unix.Listen(listener, 1))
			must(unix.Connect(client, get(unix.Getsockname(listener))))
			accept(listener)
			must(unix.Send(client, []byte{1}, unix.MSG_OOB))
		},
	})
}

// onSpareThread changes a thread that is not the process's first, and keeps it.
func onSpareThread(change func()) func() {
	return func() {
		changed := make(chan struct{})
		var try func()
		try = func() {
			runtime.LockOSThread()
			if unix.Gettid() == unix.Getpid() {
				go try()
			} else {
				change()
				close(changed)
			}
			select {}
		}
		go try()
		<-changed
	}
}

// cloneIdle makes a child that only sleeps, since it has no Go runtime.
func cloneIdle(flags uintptr) {
	pid, _, errno := unix.RawSyscall(unix.SYS_CLONE, flags, 0, 0)
	for pid == 0 {
		_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, 0, 0, 0, 0, 0, 0)
	}
	equal("the error of clone", errno, 0)
}

// startIdle32 writes and runs an i386 program that calls pause for ever.
func startIdle32() {
	const base, headerSize, segmentSize = 0x8048000, 52, 32
	code := []byte{0xb8, 29, 0, 0, 0, 0xcd, 0x80, 0xeb, 0xf7}
	size := uint32(headerSize + segmentSize + len(code))
	var program bytes.Buffer
	must(binary.Write(&program, binary.LittleEndian, elf.Header32{
		Ident: [16]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS32), byte(elf.ELFDATA2LSB), 1},
		Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_386), Version: 1, Entry: base + headerSize + segmentSize,
		Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 1,
	}))
	must(binary.Write(&program, binary.LittleEndian, elf.Prog32{Type: uint32(elf.PT_LOAD), Vaddr: base, Filesz: size, Memsz: size, Flags: uint32(elf.PF_R | elf.PF_X)}))
	must(os.WriteFile("/shared/idle32", append(program.Bytes(), code...), 0o700))
	must(exec.Command("/shared/idle32").Start())
}
