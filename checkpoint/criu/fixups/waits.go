package fixups

import (
	"bytes"
	"os"
	"slices"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protowire"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/sleepers"
)

// RepeatWaits has each thread that was dumped as its wait failed with EINTR make that call again.
// Only amd64 has such threads.
func RepeatWaits(images image.Dir) error {
	const syscallSize = 2
	// Decoding every thread's registers takes ten times as long as this search.
	failure := -int64(unix.EINTR)
	encoded := protowire.AppendVarint(nil, uint64(failure))
	suspects := slices.DeleteFunc(images.Find("core-*"), func(path string) bool {
		thread, err := os.ReadFile(path)
		return err == nil && !bytes.Contains(thread, encoded)
	})
	return image.Edit(suspects, func(thread *core.CoreEntry) bool {
		r := thread.GetThreadInfo().GetGpregs()
		// Where a signal's handler caused the EINTR, the kernel has forgotten the call.
		if int64(r.GetAx()) != failure || r.GetMode().String() != "NATIVE" ||
			!sleepers.IsRepeatable(r.GetOrigAx(), [6]uint64{r.GetDi(), r.GetSi(), r.GetDx(), r.GetR10()}) {
			return false
		}
		r.Ax, r.Ip = new(r.GetOrigAx()), new(r.GetIp()-syscallSize)
		return true
	})
}
