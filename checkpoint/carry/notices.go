package carry

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	filelock "github.com/checkpoint-restore/go-criu/v7/crit/images/file-lock"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fown"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/pstree"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/tracee"
)

const ownerIsThread = 0 // F_OWNER_TID

// threadOwner is a file whose signals go to a thread other than the first. CRIU would name the thread before it exists.
type threadOwner struct {
	at  descriptor
	tid uint32
}

func ownerOf(f *fdinfo.FileEntry) *fown.FownEntry {
	return cmp.Or(f.GetReg().GetFown(), f.GetIsk().GetFown(), f.GetUsk().GetFown(), f.GetPipe().GetFown(), f.GetTty().GetFown(), f.GetMemfd().GetFown(),
		f.GetNlsk().GetFown(), f.GetPsk().GetFown(), f.GetIfy().GetFown(), f.GetEfd().GetFown(), f.GetEpfd().GetFown(), f.GetSgfd().GetFown(), f.GetTfd().GetFown())
}

// postponeOwners takes such owners out of the images.
func postponeOwners(images image.Dir) (postponed []threadOwner, err error) {
	header, files, err := image.Read[fdinfo.FileEntry](images.File("files"))
	isThreads := func(f *fdinfo.FileEntry) bool {
		o := ownerOf(f)
		return o.GetPid() != 0 && o.GetPidType() == ownerIsThread
	}
	if err != nil || !slices.ContainsFunc(files, isThreads) {
		return nil, err
	}
	tree, err := images.Processes()
	if err != nil {
		return nil, err
	}
	holders, err := holdersOf(images, tree)
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		if file.Fifo != nil { // Its owner is with its path.
			holders[file.Fifo.GetRegfId()] = holders[file.GetId()]
		}
	}
	for _, file := range files {
		owner := ownerOf(file)
		if !isThreads(file) || slices.ContainsFunc(tree, func(p *pstree.PstreeEntry) bool { return p.GetPid() == owner.GetPid() }) {
			continue
		}
		if held := holders[file.GetId()]; len(held) > 0 {
			postponed = append(postponed, threadOwner{held[0], owner.GetPid()})
		}
		owner.Pid = new(uint32(0))
	}
	return postponed, image.Write(images.File("files"), header, files)
}

func (c container) setOwners(halted tracee.Halted, owners []threadOwner) error {
	for _, o := range owners {
		err := c.inside(halted, o.at.Pid, func(g *guest) error {
			owner, err := g.put([2]uint32{ownerIsThread, o.tid})
			if err == nil {
				_, err = g.call(unix.SYS_FCNTL, uint64(o.at.Fd), unix.F_SETOWN_EX, owner)
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("send the signals of descriptor %d to thread %d: %w", o.at.Fd, o.tid, err)
		}
	}
	return nil
}

// takeLeasesOnce leaves each lease to the first descriptor of its file. CRIU takes it through every
// copy, and the lease's signal names the last.
func takeLeasesOnce(images image.Dir) error {
	const leaseFlag = 8
	isLease := func(lock *filelock.FileLockEntry) bool { return lock.GetFlag()&leaseFlag != 0 }
	locks, err := image.Entries[filelock.FileLockEntry](images.File("filelocks"))
	if !slices.ContainsFunc(locks, isLease) {
		return err
	}
	tree, err := images.Processes()
	if err != nil {
		return err
	}
	holders, err := holdersOf(images, tree)
	if err != nil {
		return err
	}
	fileOf := map[descriptor]uint32{}
	for id, held := range holders {
		for _, d := range held {
			fileOf[d] = id
		}
	}
	taken := map[uint32]bool{}
	return image.Rewrite(images.File("filelocks"), func(locks []*filelock.FileLockEntry) ([]*filelock.FileLockEntry, error) {
		return slices.DeleteFunc(locks, func(lock *filelock.FileLockEntry) bool {
			id, known := fileOf[descriptor{int(lock.GetPid()), int(lock.GetFd())}]
			if !known || !isLease(lock) {
				return false
			}
			defer func() { taken[id] = true }()
			return taken[id]
		}), nil
	})
}
