package fixups

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// View is a mount namespace in which a dump runs, so that CRIU alone sees the files laid over others.
// It belongs to one thread, and ends when that and the dump have.
type View chan func()

// NewView makes one. Closing the channel ends it.
func NewView() (View, error) {
	v, entered := make(View), make(chan error)
	go func() { _ = proc.OnSpareThread(func() error { v.serve(entered); return nil }) }()
	return v, <-entered
}

func (v View) serve(entered chan<- error) {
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

// Inside calls do in the namespace. A process that it starts stays there.
func (v View) Inside(do func() error) error {
	done := make(chan error)
	v <- func() { done <- do() }
	return <-done
}

// cover shows the file, which may be a symbolic link, in place of the one at path.
func (v View) cover(path, file string) error {
	return v.Inside(func() error {
		tree, err := unix.OpenTree(unix.AT_FDCWD, file, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_SYMLINK_NOFOLLOW)
		if err == nil {
			err = unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
			_ = unix.Close(tree)
		}
		if err != nil {
			return fmt.Errorf("cover %s: %w", path, err)
		}
		return nil
	})
}

// Join also puts what is started inside into the network namespace at path.
func (v View) Join(path string) error {
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = namespace.Close() }()
	return v.Inside(func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET) })
}
