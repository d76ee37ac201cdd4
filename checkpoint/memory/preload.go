package memory

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// preloadBytes go to one reader at a time, which is enough for the kernel to read ahead in.
const preloadBytes = 64 << 20

// Preload brings what the page file in dir holds so far into the page cache, until ctx ends. It reads, since the
// kernel cuts a mere hint short, and in a virtual machine the first touch of a page can cost more than the disk.
func Preload(ctx context.Context, dir string) error {
	pages, err := os.Open(filepath.Join(dir, pagesFile))
	if err != nil {
		return err
	}
	defer func() { _ = pages.Close() }()
	var readers errgroup.Group
	readers.SetLimit(min(runtime.GOMAXPROCS(0), maxReaders))
	for offset := int64(0); ctx.Err() == nil; offset += preloadBytes {
		if offset, err = pages.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return errors.Join(err, readers.Wait())
		}
		section := io.NewSectionReader(pages, offset, preloadBytes)
		readers.Go(func() error { return readThrough(ctx, section) })
	}
	return readers.Wait()
}

func readThrough(ctx context.Context, r io.Reader) error {
	for scratch := make([]byte, blockSize); ctx.Err() == nil; {
		if _, err := r.Read(scratch); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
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
