package reach

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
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
	// protocols holds each socket's, by its name. So does earlier, which may be nil.
	protocols, earlier map[string]string
}

// Holdings passes over what a running process closes meanwhile.
func (c Container) Holdings() (*Holdings, error) {
	tables, err := proc.TablesOf(slices.Collect(maps.Values(c)))
	if err != nil {
		return nil, err
	}
	return c.HoldingsIn(tables, &Holdings{})
}

// HoldingsIn is Holdings for descriptors that have been read. It does not ask again about the sockets that an earlier one has.
func (c Container) HoldingsIn(tables proc.Tables, earlier *Holdings) (*Holdings, error) {
	h := &Holdings{Pipes: map[string][]proc.Descriptor{}, seen: map[string]bool{}, protocols: map[string]string{}, earlier: earlier.protocols}
	for _, inner := range c.InnerPids() {
		for _, file := range tables[c[inner]] {
			if err := h.add(proc.Descriptor{Pid: inner, Fd: file.Fd}, proc.Link(c[inner], file.Fd), file.Name); err != nil && !proc.Gone(err) {
				return nil, err
			}
		}
	}
	return h, nil
}

func (h *Holdings) add(d proc.Descriptor, link, name string) error {
	switch {
	case strings.HasPrefix(name, "socket:") && h.isNew(name):
		return h.addSocket(d, link, name)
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

func (h *Holdings) addSocket(d proc.Descriptor, link, name string) error {
	protocol, known := h.earlier[name]
	if !known {
		var text [32]byte
		_, err := unix.Getxattr(link, "system.sockprotoname", text[:])
		if now, _ := os.Readlink(link); now != name {
			return nil // A running process has closed it since.
		} else if err != nil {
			return fmt.Errorf("ask for a socket's protocol: %w", err)
		}
		protocol = unix.ByteSliceToString(text[:])
	}
	switch h.protocols[name] = protocol; {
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
