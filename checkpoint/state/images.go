package state

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"drover.dev/drover/checkpoint/criu/image"
)

// CRIU's images travel as a tar stream of plain files with plain names.

const maxImageFiles = 1 << 20

// A target may keep images in memory, but none that is large, and not too many bytes of them.
const largestInMemory, mostInMemory = 256 << 10, 256 << 20

var imageName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// conntrackImage matches what CRIU dumps of the pod's conntrack table, which it would restore
// without its translations and with the old pod's addresses.
var conntrackImage = regexp.MustCompile(`^netns-(ct|exp)-`)

// WriteImages writes a container's.
func WriteImages(w io.Writer, dir image.Dir) error {
	out := tar.NewWriter(w)
	if err := addImages(out, dir); err != nil {
		return err
	}
	return out.Close()
}

func addImages(out *tar.Writer, dir image.Dir) error {
	entries, err := os.ReadDir(string(dir))
	if err != nil {
		return err
	}
	buffer := newCopyBuffer()
	for _, entry := range entries {
		file, err := os.Open(filepath.Join(string(dir), entry.Name()))
		if errors.Is(err, fs.ErrNotExist) && entry.Type() == fs.ModeSymlink {
			continue // The dump has had no use for it.
		} else if err != nil {
			return err
		}
		info, err := file.Stat()
		if err == nil {
			err = out.WriteHeader(&tar.Header{Name: entry.Name(), Size: info.Size(), Mode: 0o600})
		}
		if err == nil {
			err = buffer.copy(out, file)
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// copyBuffer serves all of a container's images. Each connection and thread has a small one, and a buffer for each would keep the collector busy.
type copyBuffer []byte

func newCopyBuffer() copyBuffer { return make([]byte, 64<<10) }

// copy hides the methods by which a file would bring its own buffer.
func (b copyBuffer) copy(to io.Writer, from io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, b)
	return err
}

// WriteArchivedImages takes CRIU's images from an archive of the kubelet's, and Drover's own from dir.
// The archive's spec and its copy of the root are never used.
func WriteArchivedImages(w io.Writer, archive io.Reader, dir image.Dir) error {
	in, out := tar.NewReader(archive), tar.NewWriter(w)
	if err := addImages(out, dir); err != nil {
		return err
	}
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return out.Close()
		} else if err != nil {
			return fmt.Errorf("read the kubelet's archive: %w", err)
		}
		name, isImage := strings.CutPrefix(header.Name, "checkpoint/")
		if !isImage || header.Typeflag != tar.TypeReg {
			continue
		}
		if err := out.WriteHeader(&tar.Header{Name: name, Size: header.Size, Mode: 0o600}); err != nil {
			return err
		}
		if _, err := io.Copy(out, in); err != nil {
			return err
		}
	}
}

// ReadImages fills a folder that has none of them.
func ReadImages(r io.Reader, dir image.Dir) error {
	in, buffer := tar.NewReader(r), newCopyBuffer()
	var inMemory int64
	for range maxImageFiles {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read images: %w", err)
		}
		if header.Typeflag != tar.TypeReg || !imageName.MatchString(header.Name) {
			return fmt.Errorf("image %q is not a plain file with a plain name", header.Name)
		}
		if isSparse(header) {
			return fmt.Errorf("image %q is a sparse file", header.Name)
		}
		if conntrackImage.MatchString(header.Name) {
			continue
		}
		path := filepath.Join(string(dir), header.Name)
		if header.Size <= largestInMemory && inMemory < mostInMemory {
			inMemory += header.Size + int64(os.Getpagesize())
		} else if path, err = dir.PlaceOnDisk(header.Name); err != nil {
			return err
		}
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		if err := errors.Join(buffer.copy(file, in), file.Close()); err != nil {
			return err
		}
	}
	return fmt.Errorf("there are more than %d images", maxImageFiles)
}

// isSparse reports a file whose holes the reader fills, so that a short stream could fill the disk.
func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return false
}
