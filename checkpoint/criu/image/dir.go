package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/pstree"

	"drover.dev/drover/checkpoint/proc"
)

// Bits of a mapping's status.
const (
	MappingRegular          = 1 << 0
	MappingSharedFile       = 1 << 7
	MappingSharedAnonymous  = 1 << 8
	MappingPrivateAnonymous = 1 << 9
	MappingSysV             = 1 << 10
	MappingMemfd            = 1 << 14
)

// Dir is the folder of one container's images.
type Dir string

// File returns the path of the image with that name, such as "mm-1".
func (d Dir) File(format string, args ...any) string {
	return filepath.Join(string(d), fmt.Sprintf(format, args...)+".img")
}

// Stdio returns the path at which runc notes which pipes were the container's standard streams.
func (d Dir) Stdio() string { return filepath.Join(string(d), "descriptors.json") }

// Find returns the paths of the images that match a pattern, such as "mm-*".
func (d Dir) Find(pattern string) []string {
	names, _ := fs.Glob(os.DirFS(string(d)), pattern+".img") // Only a bad pattern is an error.
	for i, name := range names {
		names[i] = filepath.Join(string(d), name)
	}
	return names
}

// Entries returns the entries of images. CRIU leaves out empty images, so one
// that is missing has none.
func Entries[T any, M Message[T]](paths ...string) ([]M, error) {
	var all []M
	for _, path := range paths {
		_, entries, err := Read[T, M](path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		all = append(all, entries...)
	}
	return all, nil
}

// Processes reads the process tree, parents before their children.
func (d Dir) Processes() ([]*pstree.PstreeEntry, error) {
	return Entries[pstree.PstreeEntry](d.File("pstree"))
}

// Holders returns all descriptors of each open file description, by its ID.
func (d Dir) Holders() (map[uint32][]proc.Descriptor, error) {
	tree, err := d.Processes()
	if err != nil {
		return nil, err
	}
	holders := map[uint32][]proc.Descriptor{}
	for _, process := range tree {
		ids, err := Entries[core.TaskKobjIdsEntry](d.File("ids-%d", process.GetPid()))
		if err != nil {
			return nil, err
		}
		for _, id := range ids {
			table, err := Entries[fdinfo.FdinfoEntry](d.File("fdinfo-%d", id.GetFilesId()))
			if err != nil {
				return nil, err
			}
			for _, entry := range table {
				holders[entry.GetId()] = append(holders[entry.GetId()], proc.Descriptor{Pid: int(process.GetPid()), Fd: int(entry.GetFd())})
			}
		}
	}
	return holders, nil
}
