package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// give runs on the node. It changes the open files of a frozen process as that might have done just
// before the freeze. The order is KIND:PID.
func give(order string) error {
	kind, text, _ := strings.Cut(order, ":")
	pid, err := strconv.Atoi(text)
	if err != nil {
		return err
	}
	change := map[string]func(fd int) error{
		"notify": func(fd int) error {
			const created = 4 // DN_CREATE
			_, notifyErr := unix.FcntlInt(uintptr(fd), unix.F_NOTIFY, created)
			if notifyErr == nil {
				_, notifyErr = unix.FcntlInt(uintptr(fd), unix.F_SETOWN, pid)
			}
			return notifyErr
		},
		"tls": func(fd int) error { return unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_ULP, "tls") },
	}[kind]
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return err
	}
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		number, _ := strconv.Atoi(filepath.Base(link))
		if fd, err := unix.PidfdGetfd(process, number, 0); err == nil && change(fd) == nil {
			return nil
		}
	}
	return errors.New("no descriptor takes " + kind)
}

// holdFolderAndMapping keeps a folder open, and maps a file in it that it then closes.
func holdFolderAndMapping(folder string) error {
	if _, err := unix.Open(folder, unix.O_DIRECTORY, 0); err != nil {
		return err
	}
	file, err := os.Create(folder + "/mapped")
	if err != nil {
		return err
	}
	_, err = unix.Mmap(int(file.Fd()), 0, pageSize, unix.PROT_READ, unix.MAP_SHARED)
	return errors.Join(err, file.Truncate(pageSize), file.Close())
}
