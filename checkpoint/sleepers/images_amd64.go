package sleepers

import (
	"io/fs"
	"os"
	"path/filepath"
	"time"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

// Mend marks the threads of a dump that were not marked before it, if their timeouts need no shortening.
func Mend(images string) error {
	const syscallSize = 2
	names, err := fs.Glob(os.DirFS(images), "core-*.img")
	for _, name := range names {
		path := filepath.Join(images, name)
		header, threads, err := image.Read[core.CoreEntry](path)
		if err != nil {
			return err
		}
		for _, thread := range threads {
			r := thread.GetThreadInfo().GetGpregs()
			c := call{number: r.GetOrigAx(), args: [6]uint64{r.GetDi(), r.GetSi(), r.GetDx(), r.GetR10()}}
			// Where a signal's handler caused the EINTR, the kernel has forgotten the call.
			if int64(r.GetAx()) != -int64(unix.EINTR) || r.GetMode().String() != "NATIVE" || !c.isRepeatable() {
				continue
			}
			r.Ax, r.Ip = new(r.GetOrigAx()), new(r.GetIp()-syscallSize)
			if err := image.Write(path, header, threads); err != nil {
				return err
			}
		}
	}
	return err
}

func (c call) isRepeatable() bool {
	limit, known := c.limit()
	short := limit.unit == milliseconds && time.Duration(int32(c.args[limit.argument]))*time.Millisecond <= longestRepeat
	return known && (limit.unit == untimed || short || limit.isCountdown(c))
}
