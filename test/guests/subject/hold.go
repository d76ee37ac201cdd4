package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// hold acquires what preflight must refuse, or what once was hard to move. Its
// descriptors are never closed.
func hold(what string) error {
	kind, path, _ := strings.Cut(what, ":")
	switch kind {
	case "", "mptcp":
		return nil
	case "deleted":
		fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT, 0o600)
		return errors.Join(err, unix.Ftruncate(fd, 4<<20), unix.Flock(fd, unix.LOCK_EX), os.Remove(path))
	case "folder":
		return holdFolderAndMapping(path)
	case "unread-events":
		fd, err := unix.InotifyInit()
		_, watchErr := unix.InotifyAddWatch(fd, "/dev/shm", unix.IN_CREATE)
		return errors.Join(err, watchErr, os.Mkdir("/dev/shm/event", 0o700))
	case "mappings":
		// Neighbours with different rights do not merge.
		const count = 60_000
		region, err := unix.Mmap(-1, 0, count*pageSize, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		for page := 0; err == nil && page < count; page += 2 {
			err = unix.Mprotect(region[page*pageSize:][:pageSize], unix.PROT_READ)
		}
		return err
	case "sysv":
		_, err := unix.SysvShmGet(unix.IPC_PRIVATE, pageSize, unix.IPC_CREAT|0o600)
		return err
	case "userfaultfd":
		const userModeOnly = 1
		if _, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, userModeOnly, 0, 0); errno != 0 {
			return errno
		}
		return nil
	case "unix":
		// The first container to come listens, and the second connects.
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		if err != nil {
			return err
		}
		address := &unix.SockaddrUnix{Name: "@subject"}
		if unix.Bind(fd, address) != nil {
			return unix.Connect(fd, address)
		}
		err = unix.Listen(fd, 1)
		go func() { _, _, _ = unix.Accept(fd) }()
		return err
	default:
		return fmt.Errorf("cannot hold %q", what)
	}
}
