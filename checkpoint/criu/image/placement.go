package image

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Each thread and connection has an image of its own, and a disk's file system takes longer to make such a file than
// CRIU does to fill it. So the folder can be a tmpfs. Images that may be large are then links to a folder beside it.
const (
	onDisk = "large-images"
	// spareImages is how many objects of shared memory, and how many removed files, a dump puts there.
	spareImages = 512
)

// KeepInMemory mounts a tmpfs on the empty folder.
func (d Dir) KeepInMemory() error {
	if err := unix.Mount("drover-images", string(d), "tmpfs", unix.MS_NODEV|unix.MS_NOSUID|unix.MS_NOEXEC, "mode=0700"); err != nil {
		return &os.PathError{Op: "mount a tmpfs on", Path: string(d), Err: err}
	}
	return nil
}

// ExpectDump keeps the pages of so many processes, and the content of files, out of memory. Some of its links will lead nowhere.
func (d Dir) ExpectDump(processes int) (err error) {
	for i := 1; i <= processes+spareImages && err == nil; i++ {
		_, err = d.PlaceOnDisk(fmt.Sprintf("pages-%d.img", i))
		if err == nil && i <= spareImages {
			_, err = d.PlaceOnDisk(fmt.Sprintf("ghost-file-%x.img", i))
		}
	}
	return err
}

// PlaceOnDisk makes a name in the folder lead to the path that it returns, at which nothing is yet.
func (d Dir) PlaceOnDisk(name string) (string, error) {
	// CRIU follows the link from inside the container's root, where only a relative one works.
	target := filepath.Join("..", onDisk, name)
	path := filepath.Join(string(d), target)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	return path, os.Symlink(target, filepath.Join(string(d), name))
}

// Empty removes all images.
func (d Dir) Empty() error {
	entries, err := os.ReadDir(string(d))
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(string(d), entry.Name())))
	}
	return errors.Join(err, os.RemoveAll(filepath.Join(string(d), "..", onDisk)))
}
