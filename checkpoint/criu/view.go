package criu

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// view is a mount namespace in which a dump runs, so that CRIU alone sees the files laid over /proc.
// It belongs to one thread, and ends when that and the dump have.
type view chan func()

func newView() (view, error) {
	v, entered := make(view), make(chan error)
	go v.serve(entered)
	return v, <-entered
}

func (v view) serve(entered chan<- error) {
	// The thread ends with the goroutine, which the main one would not.
	if runtime.LockOSThread(); unix.Gettid() == unix.Getpid() {
		defer runtime.UnlockOSThread()
		other := make(chan error)
		go v.serve(other)
		entered <- <-other
		return
	}
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
	}
	if err != nil {
		entered <- fmt.Errorf("make a mount namespace for the dump: %w", err)
		return
	}
	entered <- nil
	for do := range v {
		do()
	}
}

// inside calls do in the namespace. A process that it starts stays there.
func (v view) inside(do func() error) error {
	done := make(chan error)
	v <- func() { done <- do() }
	return <-done
}

// cover shows the file in place of the one at path.
func (v view) cover(path, file string) error {
	return v.inside(func() error {
		if err := unix.Mount(file, path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("cover %s: %w", path, err)
		}
		return nil
	})
}
