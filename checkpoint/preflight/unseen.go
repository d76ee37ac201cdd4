package preflight

import (
	"fmt"
	"os"
	"regexp"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/internal/errclass"
)

// CRIU finds locks and notifications through a process's descriptors. It drops those
// that no descriptor shows, and says nothing.

// fileLock matches a lock that belongs to an open file, and captures its device and inode.
var fileLock = regexp.MustCompile(`\d: (?:FLOCK|OFDLCK) +\w+ +\w+ +-?\d+ (\S+)`)

// lockables holds files by their device and inode, as the kernel prints those for a lock.
type lockables struct {
	// mapped describes each file that the pod maps.
	mapped map[string]string
	shown  map[string]bool
}

func (l lockables) noteDescriptor(fdinfo string) {
	for _, lock := range fileLock.FindAllStringSubmatch(fdinfo, -1) {
		l.shown[lock[1]] = true
	}
}

func (l lockables) noteMapping(p process, m *procfs.ProcMap) {
	l.mapped[fmt.Sprintf("%02x:%02x:%d", unix.Major(m.Dev), unix.Minor(m.Dev), m.Inode)] = fmt.Sprintf("%s maps %q", p.title, m.Pathname)
}

// inspectMappedLocks follows the inspection of all containers.
func (c *commons) inspectMappedLocks() error {
	all, err := os.ReadFile("/proc/locks")
	for _, lock := range fileLock.FindAllSubmatch(all, -1) {
		if file := string(lock[1]); c.lockables.mapped[file] != "" && !c.lockables.shown[file] {
			// It may have been taken since its descriptor was looked at.
			c.addPassing(errclass.UnsupportedFile, "%s, which has a lock that no descriptor of the pod holds", c.lockables.mapped[file])
		}
	}
	return err
}

// isNotified reports whether a folder's descriptor has an owner to signal, which F_NOTIFY gives it.
func (d descriptor) isNotified() bool {
	return d.query(func(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_GETOWN, 0) }) > 0
}
