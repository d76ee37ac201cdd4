package ipc

import (
	"fmt"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// firstInherited is above the descriptors that runc and CRIU set up for themselves.
const firstInherited = 2048

// inheritance holds descriptors for CRIU to use in place of dumped ones. containerd
// starts runc with no way to add any, so they stay open across exec. Each CRIU
// closes those that it has no use for.
type inheritance struct {
	options map[Container][]string
	fds     []int
}

// add offers a copy of fd for what CRIU calls name.
func (i *inheritance) add(c Container, name string, fd int) error {
	inherited, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD, firstInherited)
	if err != nil {
		return err
	}
	i.fds = append(i.fds, inherited)
	i.options[c] = append(i.options[c], fmt.Sprintf("inherit-fd fd[%d]:%s", inherited, name))
	return nil
}

func (i *inheritance) close() {
	for _, fd := range i.fds {
		_ = unix.Close(fd)
	}
	i.fds = nil
}

// restoredContainers remembers where restored, frozen containers hold their files.
type restoredContainers map[Container]*restoredContainer

type restoredContainer struct {
	pids        reach.Container
	descriptors map[uint32]proc.Descriptor
}

func (r restoredContainers) of(c Container) (*restoredContainer, error) {
	if known := r[c]; known != nil {
		return known, nil
	}
	pids, err := c.Bundle.PidsByInnerPid()
	if err != nil {
		return nil, err
	}
	found := &restoredContainer{pids: pids, descriptors: map[uint32]proc.Descriptor{}}
	holders, err := c.Images.Holders()
	for id, all := range holders {
		found.descriptors[id] = all[0]
	}
	r[c] = found
	return found, err
}

// borrow calls use with a descriptor of the container's open file description with that ID.
func (r restoredContainers) borrow(c Container, id uint32, use func(fd int) error) error {
	holder, err := r.of(c)
	if err != nil {
		return err
	}
	return holder.pids.Borrow(holder.descriptors[id], use)
}

// OfferSegments lets each CRIU that starts before withdraw is called inherit the shared memory that was
// pre-copied to a container's folder. It returns the options for that container's.
func OfferSegments(dir string) (options []string, withdraw func(), err error) {
	var c Container
	offer := &inheritance{options: map[Container][]string{}}
	if err := segments.Open(dir, func(key string, fd int) error { return offer.add(c, "/memfd:"+key, fd) }); err != nil {
		offer.close()
		return nil, nil, err
	}
	return offer.options[c], offer.close, nil
}
