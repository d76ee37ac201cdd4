package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// holder knows what it holds by the path that it was given.
type holder struct {
	files    map[string]*os.File
	mappings map[string][]byte
	inotify  int
	watches  map[int32]string
}

func newHolder() *holder {
	return &holder{files: map[string]*os.File{}, mappings: map[string][]byte{}, inotify: -1, watches: map[int32]string{}}
}

// open takes a path, and "rw" to create it or write to it.
func (h *holder) open(args []string) (_ string, err error) {
	flags := os.O_RDONLY
	if slices.Contains(args[1:], "rw") {
		flags = os.O_RDWR | os.O_CREATE
	}
	h.files[args[0]], err = os.OpenFile(args[0], flags, 0o640)
	return "", err
}

func (h *holder) close(args []string) (string, error) { return "", h.files[args[0]].Close() }

// read returns a file from its start.
func (h *holder) read(args []string) (string, error) {
	text, err := io.ReadAll(io.NewSectionReader(h.files[args[0]], 0, 1<<20))
	return string(text), err
}

// write writes at the file's position, as many times as a third argument says.
func (h *holder) write(args []string) (string, error) {
	times, err := 1, error(nil)
	if len(args) > 2 {
		times, err = strconv.Atoi(args[2])
	}
	for ; times > 0 && err == nil; times-- {
		_, err = h.files[args[0]].WriteString(args[1])
	}
	return "", err
}

func (h *holder) list(args []string) (string, error) {
	entries, err := os.ReadDir(h.procPath(args[0]))
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return strings.Join(names, " "), err
}

func (h *holder) procPath(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d", h.files[name].Fd())
}

// stat describes an open file with its content.
func (h *holder) stat(args []string) (string, error) {
	var st unix.Stat_t
	file := h.files[args[0]]
	position, err := file.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, unix.Fstat(int(file.Fd()), &st)); err != nil {
		return "", err
	}
	content, err := describeContent(file)
	return fmt.Sprintf("at %d: %o %d:%d %v size %d %s", position, st.Mode, st.Uid, st.Gid, st.Mtim, st.Size, content), err
}

// mapFile maps the first page of an open file, shared.
func (h *holder) mapFile(args []string) (_ string, err error) {
	protection := unix.PROT_READ
	if slices.Contains(args[1:], "rw") {
		protection |= unix.PROT_WRITE
	}
	h.mappings[args[0]], err = unix.Mmap(int(h.files[args[0]].Fd()), 0, os.Getpagesize(), protection, unix.MAP_SHARED)
	return "", err
}

func (h *holder) peek(args []string) (string, error) {
	return unix.ByteSliceToString(h.mappings[args[0]]), nil
}

func (h *holder) poke(args []string) (string, error) {
	copy(h.mappings[args[0]], args[1])
	return "", nil
}

func (h *holder) lock(args []string) (_ string, err error) {
	fd := h.files[args[0]].Fd()
	switch args[1] {
	case "flock":
		return "", unix.Flock(int(fd), unix.LOCK_EX|unix.LOCK_NB)
	case "posix":
		return "", errors.Join(
			unix.FcntlFlock(fd, unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 120, Len: 1}),
			unix.FcntlFlock(fd, unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: 128}))
	case "ofd":
		return "", unix.FcntlFlock(fd, unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 3, Len: 5})
	case "lease":
		_, err = unix.FcntlInt(fd, unix.F_SETLEASE, unix.F_WRLCK)
		return "", err
	}
	return "", fmt.Errorf("no lock is called %q", args[1])
}

var lockLine = regexp.MustCompile(`lock:\s+\d+: (\w+)\s+\w+\s+(\w+) \S+ \S+ (.*)`)

func (h *holder) locks(args []string) (string, error) {
	info, err := os.ReadFile(strings.Replace(h.procPath(args[0]), "/fd/", "/fdinfo/", 1))
	var locks []string
	for _, match := range lockLine.FindAllStringSubmatch(string(info), -1) {
		locks = append(locks, strings.Join(match[1:], " "))
	}
	slices.Sort(locks)
	return strings.Join(locks, ", "), err
}

var eventNames = map[uint32]string{
	unix.IN_MODIFY: "modify", unix.IN_ATTRIB: "attrib", unix.IN_CREATE: "create", unix.IN_DELETE: "delete", unix.IN_MOVED_TO: "moved",
	unix.IN_DELETE_SELF: "gone", unix.IN_IGNORED: "ignored", unix.IN_Q_OVERFLOW: "overflow",
}

// watch takes a path, and "reads", "linked", "once" or "nofollow".
func (h *holder) watch(args []string) (_ string, err error) {
	if h.inotify < 0 {
		if h.inotify, err = unix.InotifyInit1(unix.IN_NONBLOCK); err != nil {
			return "", err
		}
	}
	mask := uint32(unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_TO | unix.IN_DELETE_SELF)
	for _, flag := range args[1:] {
		mask |= map[string]uint32{"reads": unix.IN_OPEN | unix.IN_ACCESS | unix.IN_CLOSE_NOWRITE, "linked": unix.IN_EXCL_UNLINK, "once": unix.IN_ONESHOT, "nofollow": unix.IN_DONT_FOLLOW}[flag]
	}
	wd, err := unix.InotifyAddWatch(h.inotify, args[0], mask)
	h.watches[int32(wd)] = args[0]
	return "", err
}

// events empties the queue, and returns "EVENT WATCHED NAME" for each.
func (h *holder) events([]string) (string, error) {
	buf := make([]byte, 1<<20)
	n, err := unix.Read(h.inotify, buf)
	if errors.Is(err, unix.EAGAIN) {
		return "", nil
	}
	var lines []string
	for buf = buf[:max(n, 0)]; len(buf) > 0; {
		var event unix.InotifyEvent
		if _, err := binary.Decode(buf, binary.NativeEndian, &event); err != nil {
			return "", err
		}
		name := buf[unix.SizeofInotifyEvent:][:event.Len]
		lines = append(lines, strings.TrimSpace(fmt.Sprintln(eventNames[event.Mask&^unix.IN_ISDIR], h.watches[event.Wd], unix.ByteSliceToString(name))))
		buf = buf[unix.SizeofInotifyEvent+event.Len:]
	}
	return strings.Join(lines, "\n"), err
}

// listen binds a Unix socket, which is never closed.
func (h *holder) listen(args []string) (string, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return "", err
	}
	return "", errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: args[0]}), unix.Listen(fd, 1))
}
