package preflight

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

var (
	// writeLease matches a lease that any reader of the file would break.
	writeLease = regexp.MustCompile(`\nlock:.* LEASE +\w+ +WRITE`)
	// sillyName is what NFS calls a file that was removed while it was open.
	sillyName = regexp.MustCompile(`/\.nfs[0-9a-f]{24}$`)
	// kernelFile matches the files that the kernel makes for memory, which are on no mount.
	kernelFile = regexp.MustCompile(`^/(memfd:|dev/zero |anon_hugepage |SYSV)`)
)

// movableKernelObjects are the anonymous inodes that CRIU restores.
var movableKernelObjects = []string{"eventfd", "eventpoll", "signalfd", "timerfd", "pidfd", "inotify"}

func (c *container) inspectDescriptors(p process) error {
	if err := p.eachDescriptor(c.inspectDescriptor); err != nil {
		return err
	}
	return c.inspectLink(p, p.path("cwd"))
}

func (c *container) inspectDescriptor(d descriptor) error {
	link := d.link()
	name, err := os.Readlink(link)
	if err != nil {
		return err
	}
	switch {
	case strings.HasPrefix(name, "socket:"), strings.HasPrefix(name, "pipe:"), strings.HasPrefix(name, "pidfd:"):
		return nil // These are holdings.
	case slices.ContainsFunc(c.namespaces, func(own ownNamespace) bool { return own.id == name }):
		return nil
	case !strings.HasPrefix(name, "/") && !strings.HasPrefix(name, "anon_inode:"):
		c.Add(errclass.UnsupportedFile, "%s holds %s, which is no file and none of its own namespaces", d.title, name)
		return nil
	case strings.HasPrefix(name, "/"):
		if writeLease.MatchString(d.info()) {
			c.Add(errclass.UnsupportedFile, "%s holds a write lease on %q, which copying it would break", d.title, name)
		}
	}
	return c.inspectLink(d.process, link)
}

func (c *container) inspectMappings(p process) error {
	maps, err := p.ProcMaps()
	if err != nil {
		return err
	}
	if len(maps) > 0 && maps[len(maps)-1].EndAddr <= 1<<32 && slices.ContainsFunc(maps, func(m *procfs.ProcMap) bool { return m.Pathname == "[stack]" }) {
		c.Add(errclass.UnsupportedProcess, "%s is a 32-bit program", p.title)
	}
	for _, m := range maps {
		if strings.HasPrefix(m.Pathname, "/[aio]") {
			c.Add(errclass.UnsupportedFile, "%s uses Linux AIO (%s)", p.title, features.AIO.Hint())
			continue
		}
		// Shared anonymous memory has no limit on size.
		if m.Inode == 0 || strings.HasPrefix(m.Pathname, "/SYSV") || m.Pathname == "/dev/zero (deleted)" {
			continue
		}
		if err := c.inspectLink(p, proc.MappingLink(p.PID, m)); err != nil && !proc.Gone(err) {
			return err
		}
	}
	return nil
}

// inspectLink judges the file behind one of a process's links in /proc.
func (c *container) inspectLink(p process, link string) error {
	name, err := os.Readlink(link)
	if err != nil {
		return err
	}
	if object, ok := strings.CutPrefix(name, "anon_inode:"); ok {
		if object = strings.Trim(object, "[]"); object == string(features.IOUring) {
			c.Add(errclass.UnsupportedFile, "%s uses io_uring (%s)", p.title, features.IOUring.Hint())
		} else if !slices.Contains(movableKernelObjects, object) {
			c.Add(errclass.UnsupportedFile, "%s uses %s", p.title, object)
		}
		return nil
	}
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, link, 0, unix.STATX_TYPE|unix.STATX_MNT_ID, &stat); err != nil {
		return err
	}
	kind := stat.Mode & unix.S_IFMT
	switch {
	case kind == unix.S_IFBLK, kind == unix.S_IFCHR && !movableDevice(unix.Mkdev(stat.Rdev_major, stat.Rdev_minor)):
		c.Add(errclass.Device, "%s uses the device %q", p.title, name)
	case kind == unix.S_IFSOCK && strings.HasPrefix(name, "/"):
		c.addPassing(errclass.UnsupportedFile, "%s holds the socket's file %q with O_PATH", p.title, name)
	case c.sharesPids && c.isOfStranger(name):
		c.addPassing(errclass.UnsupportedFile, "%s holds %q, of a process in another container", p.title, name)
	case sillyName.MatchString(name):
		c.Add(errclass.UnsupportedFile, "%s holds %q, a removed file that NFS drops with the old pod", p.title, name)
	case !c.hasMount(stat.Mnt_id) && (kind == unix.S_IFREG || kind == unix.S_IFDIR) && strings.HasPrefix(name, "/") && !kernelFile.MatchString(name):
		// A message queue is on a mount of the kernel's own, and is refused as what it is.
		if system := new(unix.Statfs_t); unix.Statfs(link, system) == nil && system.Type == mqueueMagic {
			return nil
		}
		// A descriptor that was reused meanwhile has another name now.
		if again, _ := os.Readlink(link); again == name {
			c.Add(errclass.UnsupportedFile, "%s holds %q, which is on no mount of that container", p.title, name)
		}
	}
	return nil
}

// isOfStranger reports whether a path is in the folder of a process that is restored apart from this container.
func (c *container) isOfStranger(path string) bool {
	var inner int
	if _, err := fmt.Sscanf(path, "/proc/%d", &inner); err != nil || inner == 1 {
		return false
	}
	cgroups, err := proc.Read(c.initPid, fmt.Sprintf("root/proc/%d/cgroup", inner))
	return err == nil && !strings.Contains(cgroups, c.id)
}

// movableDevice accepts null, zero, full, random, urandom, tty and pseudo-terminals.
func movableDevice(device uint64) bool {
	const memoryMajor, ttyMajor, firstPtsMajor, lastPtsMajor = 1, 5, 136, 143
	major := unix.Major(device)
	return major == memoryMajor && slices.Contains([]uint32{3, 5, 7, 8, 9}, unix.Minor(device)) ||
		major == ttyMajor && unix.Minor(device) != 1 ||
		major >= firstPtsMajor && major <= lastPtsMajor
}
