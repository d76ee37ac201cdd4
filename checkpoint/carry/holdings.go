package carry

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

var processFile = regexp.MustCompile(`^/proc/\d`)

// holdings sorts a container's descriptors by what is carried for them.
type holdings struct {
	// These have one descriptor for each socket.
	tcp, udp, unixSockets, otherSockets []descriptor
	// pipes has all descriptors of each pipe, by its name.
	pipes map[string][]descriptor
	fifos []descriptor
	// The ends of pseudo-terminals. slaves has one descriptor for each.
	masters, slaves []descriptor
	procFiles       bool

	seen map[string]bool
}

// holdings passes over what a running process closes meanwhile.
func (c container) holdings() (*holdings, error) {
	h := &holdings{pipes: map[string][]descriptor{}, seen: map[string]bool{}}
	for _, inner := range c.innerPids() {
		fds, err := numbersIn("/proc/%d/fd", c[inner])
		if err != nil && !proc.Gone(err) {
			return nil, err
		}
		for _, fd := range fds {
			if err := h.add(descriptor{inner, fd}, fmt.Sprintf("/proc/%d/fd/%d", c[inner], fd)); err != nil && !proc.Gone(err) {
				return nil, err
			}
		}
	}
	return h, nil
}

func (h *holdings) add(d descriptor, link string) error {
	name, err := os.Readlink(link)
	switch {
	case err != nil:
		return err
	case strings.HasPrefix(name, "socket:") && h.isNew(name):
		return h.addSocket(d, link)
	case strings.HasPrefix(name, "pipe:"):
		h.pipes[name] = append(h.pipes[name], d)
	case processFile.MatchString(name):
		h.procFiles = true
	case strings.HasPrefix(name, "/"):
		return h.addFile(d, link)
	}
	return nil
}

func (h *holdings) isNew(name string) bool {
	defer func() { h.seen[name] = true }()
	return !h.seen[name]
}

func (h *holdings) addSocket(d descriptor, link string) error {
	var name [32]byte
	if _, err := unix.Getxattr(link, "system.sockprotoname", name[:]); err != nil {
		return fmt.Errorf("ask for a socket's protocol: %w", err)
	}
	switch protocol := unix.ByteSliceToString(name[:]); {
	case strings.HasPrefix(protocol, "TCP"):
		h.tcp = append(h.tcp, d)
	case strings.HasPrefix(protocol, "UDP"):
		h.udp = append(h.udp, d)
	case strings.HasPrefix(protocol, "UNIX"):
		h.unixSockets = append(h.unixSockets, d)
	default:
		h.otherSockets = append(h.otherSockets, d)
	}
	return nil
}

func (h *holdings) addFile(d descriptor, link string) error {
	const masterMajor, masterMinor, firstSlaveMajor, lastSlaveMajor = 5, 2, 136, 143
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat); err != nil {
		return err
	}
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFIFO:
		h.fifos = append(h.fifos, d)
	case kind != unix.S_IFCHR:
	case stat.Rdev_major == masterMajor && stat.Rdev_minor == masterMinor:
		h.masters = append(h.masters, d)
	case stat.Rdev_major >= firstSlaveMajor && stat.Rdev_major <= lastSlaveMajor && h.isNew(fmt.Sprint(stat.Dev_minor, stat.Rdev_major, stat.Rdev_minor)):
		h.slaves = append(h.slaves, d)
	}
	return nil
}
