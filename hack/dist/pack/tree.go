package pack

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
)

// epoch is the time of every packed file. tar warns of files from 1970.
var epoch = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// tree is a temporary folder that is filled and then packed. After the first error its methods do nothing.
type tree struct {
	dir   string
	bytes int64
	err   error
}

func (r Release) newTree() *tree {
	t := &tree{}
	if t.dir, t.err = os.MkdirTemp(r.Out, ".tree-"); t.err == nil {
		t.err = os.Chmod(t.dir, 0o755)
	}
	return t
}

func (t *tree) remove() { _ = os.RemoveAll(t.dir) }

// place makes the folders above a name, whatever the umask, and then has create make the file.
func (t *tree) place(name string, create func(path string) error) {
	if t.err != nil {
		return
	}
	path := filepath.Join(t.dir, name)
	t.err = os.MkdirAll(filepath.Dir(path), 0o755)
	for dir := filepath.Dir(path); len(dir) > len(t.dir); dir = filepath.Dir(dir) {
		t.err = errors.Join(t.err, os.Chmod(dir, 0o755))
	}
	if t.err == nil {
		t.err = create(path)
	}
}

func (t *tree) write(name string, content []byte, mode fs.FileMode) {
	t.bytes += int64(len(content))
	t.place(name, func(path string) error { return errors.Join(os.WriteFile(path, content, mode), os.Chmod(path, mode)) })
}

// copy takes a file, through symbolic links, with each pair of strings replaced. Of its mode it keeps whether it can be run.
func (t *tree) copy(name, source string, replacements ...string) {
	if t.err != nil {
		return
	}
	var info fs.FileInfo
	var content []byte
	if info, t.err = os.Stat(source); t.err != nil {
		return
	}
	if content, t.err = os.ReadFile(source); len(replacements) > 0 {
		content = []byte(strings.NewReplacer(replacements...).Replace(string(content)))
	}
	mode := fs.FileMode(0o644)
	if info.Mode()&0o100 != 0 {
		mode = 0o755
	}
	t.write(name, content, mode)
}

// copyAll is copy for each file below a folder.
func (t *tree) copyAll(name, source string, replacements ...string) {
	err := fs.WalkDir(os.DirFS(source), ".", func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			t.copy(filepath.Join(name, file), filepath.Join(source, file), replacements...)
		}
		return err
	})
	t.err = errors.Join(t.err, err)
}

// archive writes the tree as a gzipped tar file, in which all belongs to root.
func (t *tree) archive(path string, fast bool) error {
	if t.err != nil {
		return t.err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	level := gzip.DefaultCompression
	if fast {
		level = gzip.NoCompression
	}
	compressed, err := gzip.NewWriterLevel(file, level)
	if err != nil {
		return err
	}
	out := tar.NewWriter(compressed)
	err = fs.WalkDir(os.DirFS(t.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return t.addTo(out, name)
	})
	return errors.Join(err, out.Close(), compressed.Close(), file.Close())
}

func (t *tree) addTo(out *tar.Writer, name string) error {
	file, err := os.Open(filepath.Join(t.dir, name))
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := out.WriteHeader(&tar.Header{Name: name, Mode: int64(info.Mode().Perm()), Size: info.Size(), ModTime: epoch}); err != nil {
		return err
	}
	_, err = io.Copy(out, file)
	return err
}
