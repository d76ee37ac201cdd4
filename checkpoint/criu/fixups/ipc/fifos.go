package ipc

import (
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mnt"
	pipedata "github.com/checkpoint-restore/go-criu/v7/crit/images/pipe-data"

	"drover.dev/drover/checkpoint/criu/image"
)

// fifo names a FIFO of the source node.
type fifo struct{ device, inode uint32 }

// keepOneFIFOCopy leaves a FIFO's unread data with one of the containers that may
// read it. Each has it in its dump, and would write it.
func keepOneFIFOCopy(containers []Container) error {
	filled := map[fifo]bool{}
	for _, c := range containers {
		path := c.Images.File("fifo-data")
		header, contents, err := image.ReadRecords(path, (*pipedata.PipeDataEntry).GetBytes)
		if err != nil {
			return err
		} else if len(contents) == 0 {
			continue
		}
		fifos, err := fifosOf(c.Images)
		if err != nil {
			return err
		}
		contents = slices.DeleteFunc(contents, func(content image.Record[*pipedata.PipeDataEntry]) bool {
			id := fifos[content.Entry.GetPipeId()]
			defer func() { filled[id] = true }()
			return filled[id]
		})
		if err := image.WriteRecords(path, header, contents); err != nil {
			return err
		}
	}
	return nil
}

// fifosOf returns a container's FIFOs by CRIU's ID for them, which is the inode alone.
func fifosOf(dir image.Dir) (map[uint32]fifo, error) {
	mounts, err := image.Entries[mnt.MntEntry](dir.Find("mountpoints-*")...)
	if err != nil {
		return nil, err
	}
	files, err := image.Entries[fdinfo.FileEntry](dir.File("files"))
	if err != nil {
		return nil, err
	}
	deviceOfMount, deviceOfFile := map[uint32]uint32{}, map[uint32]uint32{}
	for _, m := range mounts {
		deviceOfMount[m.GetMntId()] = m.GetRootDev()
	}
	for _, file := range files {
		if file.Reg != nil {
			deviceOfFile[file.GetId()] = deviceOfMount[uint32(file.Reg.GetMntId())]
		}
	}
	fifos := map[uint32]fifo{}
	for _, file := range files {
		if f := file.Fifo; f != nil {
			fifos[f.GetPipeId()] = fifo{deviceOfFile[f.GetRegfId()], f.GetPipeId()}
		}
	}
	return fifos, nil
}
