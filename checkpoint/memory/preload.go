package memory

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// preloadBytes go to one reader at a time, which is enough for the kernel to read ahead in.
const preloadBytes = 64 << 20

// Preload brings what the page file in dir holds so far into the page cache, until ctx ends. It begins at the end, as
// the loader does. It reads, since the kernel cuts a mere hint short.
func Preload(ctx context.Context, dir string) error {
	pages, err := os.Open(filepath.Join(dir, pagesFile))
	if err != nil {
		return err
	}
	defer func() { _ = pages.Close() }()
	var sections []int64
	for offset := int64(0); ; offset += preloadBytes {
		if offset, err = pages.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return err
		}
		sections = append(sections, offset)
	}
	var readers errgroup.Group
	readers.SetLimit(min(runtime.GOMAXPROCS(0), maxReaders))
	for _, offset := range slices.Backward(sections) {
		readers.Go(func() error { return readThrough(ctx, pages, offset) })
	}
	return readers.Wait()
}

// readThrough sends a section to nowhere, which copies nothing.
func readThrough(ctx context.Context, pages *os.File, offset int64) error {
	const stepBytes = 4 << 20
	nowhere, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = nowhere.Close() }()
	for end := offset + preloadBytes; offset < end && ctx.Err() == nil; {
		sent, err := unix.Sendfile(int(nowhere.Fd()), int(pages.Fd()), &offset, int(min(stepBytes, end-offset)))
		if !errors.Is(err, unix.EINTR) && sent <= 0 {
			return err
		}
	}
	return nil
}

// OpenPages returns the staged memory in each subfolder of dir, as far as it can be opened.
func OpenPages(dir string) (files []*os.File) {
	folders, _ := os.ReadDir(dir)
	for _, folder := range folders {
		if pages, err := os.Open(filepath.Join(dir, folder.Name(), pagesFile)); err == nil {
			files = append(files, pages)
		}
	}
	return files
}
