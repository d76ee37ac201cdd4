package preflight

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/hidden"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/unixdiag"
	"drover.dev/drover/internal/errclass"
)

const (
	stockShim = "containerd-shim-runc-v2"
	// maxPipes is how many pipes with a reader CRIU dumps of one container.
	maxPipes    = 1024
	mqueueMagic = 0x19800202
	gfs2Magic   = 0x01161970
	lustreMagic = 0x0bd00bd0
)

var sharedFileSystems = []int64{
	unix.NFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC, unix.OCFS2_SUPER_MAGIC, gfs2Magic, lustreMagic,
}

// commons gathers what is judged across a pod's containers.
type commons struct {
	*Findings
	// stock is set for a pod on the stock runtime, which is held to what either of its engines can carry.
	stock   bool
	allowed allow.Words
	moved   bool
	// frozen is set for the inspection inside the pause.
	frozen bool
	// sockets holds the inodes of those that have been judged.
	sockets map[uint64]bool
	// holders has a process for each object that a restore makes anew.
	holders map[object]process
	// unixSockets holds where each Unix socket is open, by inode.
	unixSockets map[uint32]descriptor
	// earlier are the Unix sockets from before any descriptor was looked at.
	earlier   unixdiag.Sockets
	lockables lockables
	// hiddenUsers asks the kernel once, and only if a container may use such a feature.
	hiddenUsers func() (map[features.Feature][]int, error)
}

func newCommons(f *Findings, pod checkpoint.Pod) (*commons, error) {
	shim, err := pod.Sandbox.Shim()
	return &commons{
		Findings: f, stock: shim == stockShim, allowed: pod.Allowed, moved: pod.Moved, hiddenUsers: sync.OnceValues(hidden.Users),
		sockets: map[uint64]bool{}, holders: map[object]process{}, unixSockets: map[uint32]descriptor{},
		lockables: lockables{mapped: map[string]string{}, shown: map[string]bool{}},
	}, err
}

// object is a kernel object that no path leads to.
type object struct {
	kind          string
	device, inode uint64
}

type descriptor struct {
	process
	fd int
}

// eachDescriptor passes over what is closed meanwhile.
func (p process) eachDescriptor(inspect func(descriptor) error) error {
	fds, err := proc.Fds(p.PID)
	for _, fd := range fds {
		if err := inspect(descriptor{p, fd}); err != nil && !proc.Gone(err) {
			return err
		}
	}
	return err
}

func (d descriptor) link() string { return proc.Link(d.PID, d.fd) }

// info returns the descriptor's fdinfo, or "" if it has been closed.
func (d descriptor) info() string {
	text, _ := proc.Info(d.PID, d.fd)
	return text
}

// borrow calls use with a copy of the descriptor, unless that is closed meanwhile.
func (d descriptor) borrow(use func(fd int) error) error { return proc.BorrowIfOpen(d.PID, d.fd, use) }

// query asks a copy of the descriptor. It returns 0 for one that is closed meanwhile.
func (d descriptor) query(ask func(fd int) (int, error)) (answer int) {
	_ = d.borrow(func(fd int) (err error) { answer, err = ask(fd); return err })
	return answer
}

// inspectHoldings judges what a process holds other than files.
func (c *container) inspectHoldings(p process) error {
	if err := p.eachDescriptor(c.inspectHolding); err != nil {
		return err
	}
	if len(c.pipes) > maxPipes {
		c.Add(errclass.UnsupportedFile, "container %s reads more than %d pipes", c.name, maxPipes)
	}
	maps, err := p.ProcMaps()
	for _, m := range maps {
		if m.Inode != 0 {
			c.lockables.noteMapping(p, m)
		}
		switch {
		case m.Pathname == "[uprobes]":
			c.Add(errclass.UnsupportedProcess, "%s has been probed with uprobes", p.title)
		case m.Perms.Shared && strings.HasPrefix(m.Pathname, "/memfd:"):
			c.inspectMemfd(p, proc.MappingLink(p.PID, m))
		}
	}
	return err
}

// inspectHolding passes over a descriptor that is closed meanwhile.
func (c *container) inspectHolding(d descriptor) error {
	link := d.link()
	var stat unix.Stat_t
	var system unix.Statfs_t
	name, err := os.Readlink(link)
	if err != nil || unix.Stat(link, &stat) != nil || unix.Statfs(link, &system) != nil {
		return nil //nolint:nilerr // It is closed.
	}
	if strings.HasPrefix(name, "/") {
		info := d.info()
		c.lockables.noteDescriptor(info)
		// The frozen source would keep the lock, and the restore would wait for it.
		if strings.Contains(info, "\nlock:") && slices.Contains(sharedFileSystems, system.Type) {
			c.addPassing(errclass.UnsupportedFile, "%s holds a lock on %q, on a file system that nodes share", d.title, name)
		}
	}
	switch kind := stat.Mode & unix.S_IFMT; {
	case system.Type == mqueueMagic && kind == unix.S_IFREG:
		c.Add(errclass.SysVIPC, "%s has a POSIX message queue open", d.title)
	case system.Type == unix.PIPEFS_MAGIC:
		c.claim(d.process, object{"pipe", stat.Dev, stat.Ino})
		flags := proc.Flags(d.PID, d.fd)
		if flags&unix.O_DIRECT != 0 {
			c.Add(errclass.UnsupportedFile, "%s has a pipe in packet mode", d.title)
		}
		if flags&unix.O_WRONLY == 0 {
			c.pipes[stat.Ino] = true
		}
	case kind == unix.S_IFDIR && d.isNotified():
		c.Add(errclass.UnsupportedFile, "%s watches %q with F_NOTIFY", d.title, name)
	case system.Type == unix.SOCKFS_MAGIC && kind == unix.S_IFSOCK:
		c.claim(d.process, object{"socket", stat.Dev, stat.Ino})
		return c.inspectSocket(d, stat.Ino)
	case name == "anon_inode:[eventfd]":
		if id, err := strconv.ParseUint(proc.Field(d.info(), "eventfd-id"), 10, 64); err == nil {
			c.claim(d.process, object{"eventfd", 0, id})
		}
	case name == "anon_inode:inotify":
		c.inspectInotify(d)
	case strings.Contains(name, "pidfd") && !strings.HasPrefix(name, "/"):
		c.inspectPidfd(d)
	case kind == unix.S_IFCHR && stat.Rdev == unix.Mkdev(5, 0):
		c.terminalAliases = append(c.terminalAliases, d.process)
	case strings.HasPrefix(name, "/memfd:"):
		c.inspectMemfd(d.process, link)
	}
	return nil
}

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

func (c *container) inspectPidfd(d descriptor) {
	if proc.Flags(d.PID, d.fd)&unix.O_EXCL != 0 {
		c.Add(errclass.UnsupportedFile, "%s has a pidfd of a single thread", d.title)
	}
	if pid, _ := strconv.Atoi(proc.Field(d.info(), "Pid")); c.isStranger(pid) {
		c.Add(errclass.UnsupportedFile, "%s has a pidfd of a process outside its container", d.title)
	}
}

// inspectMemfd finds one that the first container's restore would seal before the
// second could map it.
func (c *container) inspectMemfd(p process, link string) {
	var stat unix.Stat_t
	if sealedAgainstNewWriters(link) && unix.Stat(link, &stat) == nil {
		c.claim(p, object{"memfd with F_SEAL_FUTURE_WRITE", stat.Dev, stat.Ino})
	}
}

func sealedAgainstNewWriters(link string) bool {
	memfd, err := unix.Open(link, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(memfd) }()
	seals, err := unix.FcntlInt(uintptr(memfd), unix.F_GET_SEALS, 0)
	return err == nil && seals&unix.F_SEAL_FUTURE_WRITE != 0
}

// claim finds an object that was passed from one container to another. Each would get a copy.
func (c *commons) claim(p process, held object) {
	if other, known := c.holders[held]; !known {
		c.holders[held] = p
	} else if other.container != p.container {
		c.addPassing(errclass.UnsupportedFile, "%s and %s hold the same %s", other.title, p.title, held.kind)
	}
}
