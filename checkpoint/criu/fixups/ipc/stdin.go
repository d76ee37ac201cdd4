package ipc

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	pipedata "github.com/checkpoint-restore/go-criu/v7/crit/images/pipe-data"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/reach"
)

// refillStdin writes what was unread on a container's standard input. That pipe is
// shared with the shim, so CRIU dumps its content but takes the new one as it is.
func refillStdin(c Container, restored restoredContainers) error {
	text, err := os.ReadFile(c.Images.Stdio())
	var streams [3]string
	if err := errors.Join(err, json.Unmarshal(text, &streams)); err != nil {
		return err
	}
	var pipe uint32
	if _, err := fmt.Sscanf(streams[0], "pipe:[%d]", &pipe); err != nil {
		return nil // It has no standard input, or a terminal.
	}
	_, contents, err := image.ReadRecords(c.Images.File("pipes-data"), (*pipedata.PipeDataEntry).GetBytes)
	unread := slices.IndexFunc(contents, func(r image.Record[*pipedata.PipeDataEntry]) bool {
		return r.Entry.GetPipeId() == pipe && len(r.Data) > 0
	})
	if unread < 0 {
		return err
	}
	files, err := image.Entries[fdinfo.FileEntry](c.Images.File("files"))
	reader := slices.IndexFunc(files, func(f *fdinfo.FileEntry) bool { return f.GetPipe().GetPipeId() == pipe })
	if reader < 0 {
		return err
	}
	return restored.borrow(c, files[reader].GetId(), func(fd int) error {
		return reach.FillPipe(fd, unix.O_WRONLY, int(contents[unread].Entry.GetSize()), contents[unread].Data)
	})
}
