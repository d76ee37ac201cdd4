// Package tmpfs writes and reads the gzipped tar file that CRIU keeps of each tmpfs in a container, such as /dev.
// GNU tar would need gzip and a shell on the node, and starting the three takes twice as long.
package tmpfs

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Pack writes all in dir but its sockets, which CRIU binds again. Nothing may be mounted below dir.
func Pack(w io.Writer, dir string) error {
	compressed, _ := gzip.NewWriterLevel(w, gzip.HuffmanOnly) // Only a bad level is an error.
	out, firstNames := tar.NewWriter(compressed), map[uint64]string{}
	// The slash follows a link, which CRIU's path is.
	dir += "/"
	err := filepath.Walk(dir, func(file string, info fs.FileInfo, err error) error {
		if err != nil || info.Mode().Type() == fs.ModeSocket {
			return err
		}
		target, _ := os.Readlink(file) // Only a link has one.
		header, err := tar.FileInfoHeader(numericOwner{info}, target)
		if err != nil {
			return err
		}
		header.Name, header.Format = "./"+file[len(dir):], tar.FormatPAX
		inode := info.Sys().(*syscall.Stat_t).Ino
		if first, seen := firstNames[inode]; seen {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
		}
		firstNames[inode] = header.Name
		if err := out.WriteHeader(header); err != nil || header.Size == 0 {
			return err
		}
		content, err := os.Open(file)
		if err == nil {
			_, err = io.Copy(out, content)
		}
		return errors.Join(err, content.Close())
	})
	return errors.Join(err, out.Close(), compressed.Close())
}

// numericOwner keeps the node's names of users out of the archive.
type numericOwner struct{ fs.FileInfo }

func (numericOwner) Uname() (string, error) { return "", nil }
func (numericOwner) Gname() (string, error) { return "", nil }

// Unpack fills dir, which is empty. It also reads what GNU tar wrote.
func Unpack(r io.Reader, dir string) error {
	plain, err := gzip.NewReader(r)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	var made []*tar.Header
	for in := tar.NewReader(plain); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		header.Name = path.Clean(header.Name)
		if err := create(root, header, in); err != nil {
			return fmt.Errorf("make %q: %w", header.Name, err)
		}
		made = append(made, header)
	}
	// Filling a folder changes its time, and a new owner clears the set-ID bits.
	for _, h := range slices.Backward(made) {
		if err = errors.Join(err, root.Lchown(h.Name, h.Uid, h.Gid)); h.Typeflag != tar.TypeSymlink && h.Typeflag != tar.TypeLink {
			err = errors.Join(err, root.Chmod(h.Name, h.FileInfo().Mode()&^fs.ModeType), root.Chtimes(h.Name, h.AccessTime, h.ModTime))
		}
	}
	return err
}

var specialFiles = map[byte]uint32{tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK, tar.TypeFifo: unix.S_IFIFO}

func create(root *os.Root, h *tar.Header, content io.Reader) error {
	switch h.Typeflag {
	case tar.TypeDir:
		return root.MkdirAll(h.Name, 0o700)
	case tar.TypeSymlink:
		return root.Symlink(h.Linkname, h.Name)
	case tar.TypeLink:
		return root.Link(h.Linkname, h.Name)
	case tar.TypeReg, tar.TypeGNUSparse:
		file, err := root.Create(h.Name)
		if err == nil {
			err = errors.Join(file.Truncate(h.Size), fill(file, content, h.Size))
		}
		return errors.Join(err, file.Close())
	}
	kind, known := specialFiles[h.Typeflag]
	if !known {
		return fmt.Errorf("unknown type %q", h.Typeflag)
	}
	folder, err := root.Open(path.Dir(h.Name))
	if err == nil {
		err = unix.Mknodat(int(folder.Fd()), path.Base(h.Name), kind, int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor))))
	}
	return errors.Join(err, folder.Close())
}

// fill leaves holes for pages of zeros, since a sparse file can be larger than its tmpfs.
func fill(file *os.File, content io.Reader, size int64) (err error) {
	var page, zeros [4096]byte
	for at := int64(0); at < size && err == nil; at += int64(len(page)) {
		next := page[:min(size-at, int64(len(page)))]
		if _, err = io.ReadFull(content, next); err == nil && !bytes.Equal(next, zeros[:len(next)]) {
			_, err = file.WriteAt(next, at)
		}
	}
	return err
}
