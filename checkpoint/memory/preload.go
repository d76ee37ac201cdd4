package memory

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// preloadBytes are read between two looks at the context.
const preloadBytes = 4 << 20

// Preload brings what the page file in dir holds so far into the page cache, until ctx ends.
func Preload(ctx context.Context, dir string) error {
	pages, err := os.Open(filepath.Join(dir, pagesFile))
	if err != nil {
		return err
	}
	defer func() { _ = pages.Close() }()
	// Sending there waits for the disk and copies nothing. The kernel cuts a mere hint short.
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = null.Close() }()
	for offset := int64(0); ctx.Err() == nil; {
		if offset, err = pages.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := unix.Sendfile(int(null.Fd()), int(pages.Fd()), &offset, preloadBytes); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}
