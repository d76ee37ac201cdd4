package preflight

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/internal/errclass"
)

// inspectInotify finds a program that leaves events unread, which nobody but the kernel can queue again. One that
// keeps up has a few at most when it is frozen, and is told of their loss as inotify always tells it.
func (c *container) inspectInotify(d descriptor) {
	if c.frozen {
		return
	}
	if !c.allowed.Has(allow.ReadEvents) && watchesReads(d.info()) {
		c.Add(errclass.UnsupportedFile, "%s has an inotify watch for opens or reads, which would report the copying of its files (%s)", d.title, allow.ReadEvents.Hint())
		c.Untouchable = true
	}
	if !c.allowed.Has(allow.LostEvents) && d.query(reach.UnreadBytes) > 0 {
		c.addPassing(errclass.UnsupportedFile, "%s has unread inotify events (%s)", d.title, allow.LostEvents.Hint())
	}
}

func watchesReads(fdinfo string) bool {
	for line := range strings.Lines(fdinfo) {
		var mask uint32
		_, rest, _ := strings.Cut(line, " mask:")
		if _, _ = fmt.Sscanf(rest, "%x", &mask); mask&(unix.IN_OPEN|unix.IN_ACCESS|unix.IN_CLOSE_NOWRITE) != 0 {
			return true
		}
	}
	return false
}
