package reach

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

var processFile = regexp.MustCompile(`^/proc/\d`)

// Holdings sorts a container's descriptors by what is carried for them.
type Holdings struct {
	// These have one descriptor for each socket.
	TCP, UDP, UnixSockets, OtherSockets []proc.Descriptor
	// Pipes has all descriptors of each pipe, by its name.
	Pipes map[string][]proc.Descriptor
	FIFOs []proc.Descriptor
	// The ends of pseudo-terminals. Slaves has one descriptor for each.
	Masters, Slaves []proc.Descriptor
	ProcFiles       bool

	seen map[string]bool
}

// Holdings passes over what a running process closes meanwhile.
func (c Container) Holdings() (*Holdings, error) {
	h := &Holdings{Pipes: map[string][]proc.Descriptor{}, seen: map[string]bool{}}
	for _, inner := range c.InnerPids() {
		fds, err := proc.Fds(c[inner])
		if err != nil && !proc.Gone(err) {
			return nil, err
		}
		for _, fd := range fds {
			if err := h.add(proc.Descriptor{Pid: inner, Fd: fd}, proc.Link(c[inner], fd)); err != nil && !proc.Gone(err) {
				return nil, err
			}
		}
	}
	return h, nil
}

func (h *Holdings) add(d proc.Descriptor, link string) error {
	name, err := os.Readlink(link)
	switch {
	case err != nil:
		return err
	case strings.HasPrefix(name, "socket:") && h.isNew(name):
		return h.addSocket(d, link)
	case strings.HasPrefix(name, "pipe:"):
		h.Pipes[name] = append(h.Pipes[name], d)
	case processFile.MatchString(name):
		h.ProcFiles = true
	case strings.HasPrefix(name, "/"):
		return h.addFile(d, link)
	}
	return nil
}

func (h *Holdings) isNew(name string) bool {
	defer func() { h.seen[name] = true }()
	return !h.seen[name]
}

func (h *Holdings) addSocket(d proc.Descriptor, link string) error {
	var name [32]byte
	if _, err := unix.Getxattr(link, "system.sockprotoname", name[:]); err != nil {
		return fmt.Errorf("ask for a socket's protocol: %w", err)
	}
	switch protocol := unix.ByteSliceToString(name[:]); {
	case strings.HasPrefix(protocol, "TCP"):
		h.TCP = append(h.TCP, d)
	case strings.HasPrefix(protocol, "UDP"):
		h.UDP = append(h.UDP, d)
	case strings.HasPrefix(protocol, "UNIX"):
		h.UnixSockets = append(h.UnixSockets, d)
	default:
		h.OtherSockets = append(h.OtherSockets, d)
	}
	return nil
}

func (h *Holdings) addFile(d proc.Descriptor, link string) error {
	const masterMajor, masterMinor, firstSlaveMajor, lastSlaveMajor = 5, 2, 136, 143
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat); err != nil {
		return err
	}
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFIFO:
		h.FIFOs = append(h.FIFOs, d)
	case kind != unix.S_IFCHR:
	case stat.Rdev_major == masterMajor && stat.Rdev_minor == masterMinor:
		h.Masters = append(h.Masters, d)
	case stat.Rdev_major >= firstSlaveMajor && stat.Rdev_major <= lastSlaveMajor && h.isNew(fmt.Sprint(stat.Dev_minor, stat.Rdev_major, stat.Rdev_minor)):
		h.Slaves = append(h.Slaves, d)
	}
	return nil
}
