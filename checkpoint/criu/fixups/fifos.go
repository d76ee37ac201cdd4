package fixups

import (
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
)

// OpenWithoutWriter has CRIU open the FIFOs that are only read, and quiet, as it does plain files. It opens a FIFO
// beside a writer of its own, whose leaving is a hang-up. It returns their descriptors.
func OpenWithoutWriter(images image.Dir, quiet map[proc.Descriptor]bool) (idle map[proc.Descriptor]bool, err error) {
	if len(quiet) == 0 {
		return nil, nil
	}
	holders, err := images.Holders()
	if err != nil {
		return nil, err
	}
	idle = map[proc.Descriptor]bool{}
	plain := map[uint32]uint32{} // A FIFO's entry refers to one for its path.
	err = image.Rewrite(images.File("files"), func(files []*fdinfo.FileEntry) ([]*fdinfo.FileEntry, error) {
		busy, paths := map[uint32]bool{}, map[uint32]bool{}
		for _, file := range files {
			if file.Fifo != nil && !slices.ContainsFunc(holders[file.GetId()], func(d proc.Descriptor) bool { return quiet[d] }) {
				busy[file.Fifo.GetPipeId()] = true
			}
		}
		for _, file := range files {
			if file.Fifo != nil && !busy[file.Fifo.GetPipeId()] {
				plain[file.GetId()], paths[file.Fifo.GetRegfId()] = file.Fifo.GetRegfId(), true
				for _, d := range holders[file.GetId()] {
					idle[d] = true
				}
			}
		}
		for _, file := range files {
			if file.Reg != nil && paths[file.GetId()] {
				const unseekable = ^uint64(0)
				file.Reg.Flags, file.Reg.Pos = new(file.Reg.GetFlags()|unix.O_NONBLOCK), new(unseekable)
			}
		}
		return slices.DeleteFunc(files, func(file *fdinfo.FileEntry) bool { return plain[file.GetId()] != 0 }), nil
	})
	if err != nil || len(plain) == 0 {
		return nil, err
	}
	return idle, image.Edit(images.Find("fdinfo-*"), func(entry *fdinfo.FdinfoEntry) bool {
		if id := plain[entry.GetId()]; id != 0 {
			entry.Id, entry.Type = &id, fdinfo.FdTypes_REG.Enum()
		}
		return true
	})
}
