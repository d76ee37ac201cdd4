package main

import (
	"errors"
	"os"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// useFeatures takes each optional kernel feature that there is, for good, and names those.
func useFeatures() string {
	var used []string
	if _, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP); err == nil {
		used = append(used, "mptcp")
	}
	var parameters [120]byte // struct io_uring_params
	if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&parameters)), 0); errno == 0 {
		used = append(used, "io_uring")
	}
	if key, _, errno := unix.Syscall(unix.SYS_PKEY_ALLOC, 0, 0, 0); errno == 0 {
		must(protectWith(key))
		used = append(used, "pkeys")
	}
	var aioContext uint64
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, 1, uintptr(unsafe.Pointer(&aioContext)), 0); errno == 0 {
		used = append(used, "aio")
	}
	const archPrctl, requestPermission, tileData = 158, 0x1023, 18
	if runtime.GOARCH == "amd64" {
		if _, _, errno := unix.Syscall(archPrctl, requestPermission, tileData, 0); errno == 0 {
			used = append(used, "amx")
		}
	}
	// For these three it is enough that they answer.
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION); errno == 0 {
		used = append(used, "landlock")
	}
	if _, err := unix.KeyctlGetKeyringID(unix.KEY_SPEC_SESSION_KEYRING, false); err == nil {
		used = append(used, "keyrings")
	}
	if unix.Prctl(unix.PR_SET_SYSCALL_USER_DISPATCH, unix.PR_SYS_DISPATCH_OFF, 0, 0, 0) == nil {
		used = append(used, "syscall_dispatch")
	}
	if page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err == nil && unix.Mseal(page, 0) == nil {
		used = append(used, "mseal")
	}
	return strings.Join(used, ",")
}

func protectWith(key uintptr) error {
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	if _, _, errno := unix.Syscall6(unix.SYS_PKEY_MPROTECT, uintptr(unsafe.Pointer(&page[0])), uintptr(len(page)), unix.PROT_READ, key, 0, 0); errno != 0 {
		return errors.Join(errors.New("pkey_mprotect"), errno)
	}
	return nil
}
