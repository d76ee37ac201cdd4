package proc

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// OnSpareThread calls do on a thread that runs nothing else and then ends, and so may be changed.
func OnSpareThread(do func() error) error {
	done := make(chan error)
	go func() {
		// The first thread would not end with the goroutine. While it is held, no other goroutine gets it.
		if runtime.LockOSThread(); unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done <- OnSpareThread(do)
			return
		}
		done <- do()
	}()
	return <-done
}

// InNamespace calls do on a thread that has entered the namespace at path. It suits IPC
// and network namespaces, which a single thread can enter.
func InNamespace(path string, do func() error) error {
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = namespace.Close() }()
	return OnSpareThread(func() error {
		if err := unix.Setns(int(namespace.Fd()), 0); err != nil {
			return fmt.Errorf("enter %s: %w", path, err)
		}
		return do()
	})
}
