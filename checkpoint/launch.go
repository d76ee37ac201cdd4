package checkpoint

import (
	"strings"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/unixdiag"
)

// Launchable returns, by container, what the target needs to start the restores before the pause.
// It returns nothing if they must start inside it: a CRIU that runs already can inherit nothing, and
// that is how containers get back a Unix socket or a memfd that they share. Call it after Prepare.
func (c *Capture) Launchable() (stdio map[string][]byte) {
	if len(c.pod.Containers) > 1 && !c.pod.sharesNoDescriptor() {
		return nil
	}
	stdio = map[string][]byte{}
	for _, container := range c.pod.Containers {
		note, err := containerDir(c.dir, container.Name).Stdio()
		if err != nil {
			return nil // The engine prepares no dump.
		}
		stdio[container.Name] = note
	}
	return stdio
}

// sharesNoDescriptor reports whether no Unix socket or memfd links two containers, and no listener could.
func (p Pod) sharesNoDescriptor() bool {
	sockets, err := p.UnixSockets()
	if err != nil || sockets.AnyListens() {
		return false
	}
	withMemfds := 0
	for _, c := range p.Containers {
		held, err := c.held()
		if err != nil || held.leadsOutside(sockets) {
			return false
		}
		if held.memfd {
			withMemfds++
		}
	}
	return withMemfds < 2
}

// holdings are what a container's processes have open or mapped.
type holdings struct {
	sockets map[uint32]bool
	memfd   bool
}

func (c Container) held() (holdings, error) {
	h := holdings{sockets: map[uint32]bool{}}
	pids, err := c.Pids()
	for _, pid := range pids {
		// A process that ends meanwhile holds nothing.
		for _, name := range proc.Descriptors(pid) {
			h.sockets[proc.SocketOf(name)], h.memfd = true, h.memfd || strings.HasPrefix(name, "/memfd:")
		}
		mappings, _ := proc.Mappings(pid)
		for _, m := range mappings {
			h.sockets[proc.SocketOf(m.Pathname)], h.memfd = true, h.memfd || strings.HasPrefix(m.Pathname, "/memfd:")
		}
	}
	return h, err
}

func (h holdings) leadsOutside(sockets unixdiag.Sockets) bool {
	for inode := range h.sockets {
		if peer := sockets[inode].Peer; peer != 0 && !h.sockets[peer] {
			return true
		}
	}
	return false
}

// ReadyMounts makes the sources of the containers' mounts what the restore will find, which runc
// looks at when it starts. It needs one whole pass. No Receive may be running.
func (s *Staging) ReadyMounts() error { return s.arrival.BindSubPaths() }
