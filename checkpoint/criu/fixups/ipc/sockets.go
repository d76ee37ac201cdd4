package ipc

import (
	"fmt"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	skunix "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-unix"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/reach"
)

const (
	// external marks the entry that stands for a peer outside the dump.
	external = 1
	// stateUnconnected is TCP_CLOSE, which Unix sockets borrow.
	stateUnconnected = 7
)

// end is a Unix socket in a container's images.
type end struct {
	container Container
	entry     *skunix.UnixSkEntry
}

// prepareSockets finds the Unix sockets whose peers are in another container.
func (p *plan) prepareSockets(containers []Container) error {
	headers, files := map[Container]image.Header{}, map[Container][]*fdinfo.FileEntry{}
	var ends []end
	byInode := map[uint32]end{}
	for _, c := range containers {
		var err error
		if headers[c], files[c], err = image.Read[fdinfo.FileEntry](c.Images.File("files")); err != nil {
			return err
		}
		for _, file := range files[c] {
			if file.Usk != nil && !isExternal(file) {
				if _, twice := byInode[file.Usk.GetIno()]; twice {
					return fmt.Errorf("two containers hold socket %d", file.Usk.GetIno())
				}
				ends = append(ends, end{c, file.Usk})
				byInode[file.Usk.GetIno()] = end{c, file.Usk}
			}
		}
	}

	var pairs [][2]end
	changed := map[Container]bool{}
	for _, own := range ends {
		peer, inPod := byInode[own.entry.GetPeer()]
		switch {
		case own.entry.GetPeer() == 0 || peer.container == own.container:
			continue
		case !inPod:
			return fmt.Errorf("socket %d is connected to a process outside the pod", own.entry.GetIno())
		case peer.entry.GetPeer() != own.entry.GetIno() || own.isNamedDatagram() && peer.isNamedDatagram():
			p.calls = append(p.calls, call{own, peer})
		case own.entry.GetIno() < peer.entry.GetIno():
			pairs = append(pairs, [2]end{own, peer})
		}
		changed[own.container] = true
	}
	if err := p.makePairs(pairs); err != nil {
		return err
	}
	for _, c := range p.calls {
		c.client.disconnect()
	}
	for c := range changed {
		if err := image.Write(c.Images.File("files"), headers[c], slices.DeleteFunc(files[c], isExternal)); err != nil {
			return err
		}
	}
	return nil
}

func isExternal(file *fdinfo.FileEntry) bool { return file.GetUsk().GetUflags()&external != 0 }

func (e end) isNamedDatagram() bool {
	return e.entry.GetType() == unix.SOCK_DGRAM && len(e.entry.GetName()) > 0
}

func (e end) disconnect() {
	e.entry.Peer, e.entry.State = new(uint32(0)), new(uint32(stateUnconnected))
}

// call is a one-way connection to a named socket: that of a datagram client, or
// one that a listener has not accepted yet. Its client is restored unconnected.
type call struct{ client, server end }

// connect connects the restored client to the restored server.
func (c call) connect(restored restoredContainers) error {
	connectTo := func(name string) error {
		return restored.borrow(c.client.container, c.client.entry.GetId(), func(client int) error { return unix.Connect(client, &unix.SockaddrUnix{Name: name}) })
	}
	if name := c.server.entry.GetName(); len(name) == 0 || name[0] == 0 {
		return connectTo(string(name))
	}
	// The path means something only in the server's container, if it still exists.
	return restored.borrow(c.server.container, c.server.entry.GetId(), func(server int) error {
		file, err := reach.OpenSocketFile(server)
		if err != nil {
			return err
		}
		defer reach.Close(file)
		return connectTo(reach.LinkOf(file))
	})
}
