package criu

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// hastenCgroupMoves makes moves between cgroups quick, until stop is called or a second has passed.
//
// A move waits some 10 ms for an RCU grace period, unless another has just been made, and a restore
// makes two that are far apart. So this process keeps moving to the cgroup that it is in.
func hastenCgroupMoves(ctx context.Context, own string) (stop func()) {
	const interval = 2 * time.Millisecond
	ctx, stop = context.WithTimeout(ctx, time.Second)
	go func() {
		procs, err := os.OpenFile(filepath.Join(own, "cgroup.procs"), os.O_WRONLY, 0)
		if err != nil {
			return
		}
		defer func() { _ = procs.Close() }()
		for tick := time.Tick(interval); err == nil && ctx.Err() == nil; <-tick {
			_, err = procs.WriteString(strconv.Itoa(os.Getpid()))
		}
	}()
	return stop
}
