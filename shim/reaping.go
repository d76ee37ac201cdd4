package shim

import (
	"context"
	"os"
	"os/signal"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/tracee"
)

// takeOverReaping calls containerd's reaper in place of its own loop, which would take the stop of a traced container for its end.
func takeOverReaping(ctx context.Context) {
	children := make(chan os.Signal, 1)
	signal.Reset(unix.SIGCHLD)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		for range children {
			tracee.Reaping.Lock()
			err := reaper.Reap()
			if tracee.Reaping.Unlock(); err != nil {
				log.G(ctx).WithError(err).Error("Failed to reap a child")
			}
		}
	}()
}
