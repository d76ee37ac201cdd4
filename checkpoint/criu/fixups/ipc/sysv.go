package ipc

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"unsafe"

	ipcmsg "github.com/checkpoint-restore/go-criu/v7/crit/images/ipc-msg"
	ipcshm "github.com/checkpoint-restore/go-criu/v7/crit/images/ipc-shm"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/vma"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const (
	// ipcImages matches the lists of segments, semaphore sets and message queues.
	ipcImages = "ipcns-[sm][hes][mg]-*"
	// shmRemoved is in the mode of a segment that ends with its last user.
	shmRemoved = 0o1000
	// attachedAlready is CRIU's mark on the later mappings of one attachment.
	attachedAlready = 0x7fffffff
)

// ipcObjects are the System V objects of a pod. Every container's dump has them
// all, and CRIU makes them in the namespace that a container joins.
type ipcObjects struct {
	// host is the container whose restore makes them, and whose cgroup pays for them.
	host *Container
	// guests attach segments, and so have to wait for the host.
	guests []Container
}

// DropCopies removes from a pod's images what Restore would, so that it need not be sent.
func DropCopies(containers []Container) error {
	if len(containers) < 2 {
		return nil
	}
	_, err := keepOneIPCCopy(containers)
	return err
}

// keepOneIPCCopy may be repeated.
func keepOneIPCCopy(containers []Container) (*ipcObjects, error) {
	objects := &ipcObjects{}
	candidates := slices.DeleteFunc(slices.Clone(containers), func(c Container) bool { return len(c.Images.Find(ipcImages)) == 0 })
	if len(candidates) == 0 {
		return objects, nil
	}
	attached, limits := map[Container]uint64{}, map[Container]int64{}
	for _, c := range containers {
		var err error
		if attached[c], err = attachedBytes(c.Images); err != nil {
			return nil, err
		}
		if limits[c], err = memoryLimit(c); err != nil {
			return nil, err
		}
	}
	objects.host = new(slices.MaxFunc(candidates, func(a, b Container) int {
		return cmp.Or(cmp.Compare(attached[a], attached[b]), cmp.Compare(limits[a], limits[b]))
	}))
	for _, c := range containers {
		if c == *objects.host {
			continue
		}
		if err := removeIPCImages(c.Images); err != nil {
			return nil, err
		}
		if attached[c] > 0 {
			objects.guests = append(objects.guests, c)
			if err := attachExisting(c.Images); err != nil {
				return nil, err
			}
		}
	}
	return objects, nil
}

func memoryLimit(c Container) (int64, error) {
	if pid, err := c.Bundle.Pid(); err == nil {
		return freezer.MemoryLimit(pid), nil
	}
	spec, err := c.Bundle.Spec()
	if err != nil {
		return 0, err
	}
	if r := spec.Linux.Resources; r != nil && r.Memory != nil && r.Memory.Limit != nil && *r.Memory.Limit > 0 {
		return *r.Memory.Limit, nil
	}
	return math.MaxInt64, nil
}

func isSegment(m *vma.VmaEntry) bool { return m.GetStatus()&image.MappingSysV != 0 }

// attachedBytes counts each segment once.
func attachedBytes(dir image.Dir) (total uint64, err error) {
	spaces, err := image.Entries[mm.MmEntry](dir.Find("mm-*")...)
	seen := map[[2]uint64]bool{}
	for _, space := range spaces {
		for _, m := range space.GetVmas() {
			if part := [2]uint64{m.GetShmid(), m.GetPgoff()}; isSegment(m) && !seen[part] {
				seen[part] = true
				total += m.GetEnd() - m.GetStart()
			}
		}
	}
	return total, err
}

func removeIPCImages(dir image.Dir) error {
	segments, err := image.Entries[ipcshm.IpcShmEntry](dir.Find("ipcns-shm-*")...)
	if err != nil {
		return err
	}
	paths := dir.Find(ipcImages)
	for _, segment := range segments {
		path := dir.File("pagemap-shmem-%d", segment.GetDesc().GetId())
		content, err := image.ReadPagemap(path)
		if err != nil {
			return err
		}
		paths = append(append(paths, path), dir.Find(fmt.Sprint("pages-", content.PagesID))...)
	}
	for _, path := range paths {
		err = errors.Join(err, os.Remove(path))
	}
	return err
}

// attachExisting makes CRIU attach segments that it has not made. It would look up
// a shared mapping among its own; for any other it takes the segment's ID from the
// field for a descriptor, and PROT_EXEC to mean that it is writable.
func attachExisting(dir image.Dir) error {
	return image.Edit(dir.Find("mm-*"), func(space *mm.MmEntry) bool {
		for _, m := range space.GetVmas() {
			if !isSegment(m) {
				continue
			}
			*m.Status &^= image.MappingSharedAnonymous
			if m.Fd = new(int64(m.GetShmid())); m.GetPgoff() > 0 {
				*m.Fd = attachedAlready
			} else if m.Fdflags == nil || m.GetFdflags() == unix.O_RDWR {
				*m.Prot |= unix.PROT_EXEC
			}
		}
		return true
	})
}

// complete sets what CRIU dumps but does not restore: the mark on a removed
// segment, and a queue's capacity.
func (o *ipcObjects) complete() error {
	if o.host == nil {
		return nil
	}
	segments, err := image.Entries[ipcshm.IpcShmEntry](o.host.Images.Find("ipcns-shm-*")...)
	if err != nil {
		return err
	}
	var queues []*ipcmsg.IpcMsgEntry
	for _, path := range o.host.Images.Find("ipcns-msg-*") {
		if queues, err = image.ReadMessageQueues(path); err != nil {
			return err
		}
	}
	return o.host.Bundle.InNamespace(specs.IPCNamespace, func() error {
		for _, segment := range segments {
			if id := segment.GetDesc().GetId(); segment.GetDesc().GetMode()&shmRemoved != 0 {
				if _, err := unix.SysvShmCtl(int(id), unix.IPC_RMID, nil); err != nil {
					return fmt.Errorf("mark shared memory segment %d as removed: %w", id, err)
				}
			}
		}
		for _, queue := range queues {
			if err := setCapacity(queue.GetDesc().GetId(), queue.GetQbytes()); err != nil {
				return fmt.Errorf("set the capacity of message queue %d: %w", queue.GetDesc().GetId(), err)
			}
		}
		return nil
	})
}

func setCapacity(queue, bytes uint32) error {
	// This is struct msqid64_ds on 64-bit machines.
	var state struct {
		_        unix.SysvIpcPerm
		_        [5]uint64
		capacity uint64
		_        [3]uint64
	}
	for _, command := range []uintptr{unix.IPC_STAT, unix.IPC_SET} {
		if _, _, errno := unix.Syscall(unix.SYS_MSGCTL, uintptr(queue), command, uintptr(unsafe.Pointer(&state))); errno != 0 {
			return errno
		}
		state.capacity = uint64(bytes)
	}
	return nil
}
