package fixups

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	filelock "github.com/checkpoint-restore/go-criu/v7/crit/images/file-lock"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fown"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/pstree"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/siginfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// OwnerIsThread is F_OWNER_TID.
const OwnerIsThread = 0

// ThreadOwner is a file whose signals go to a thread other than the first. CRIU would name the thread before it exists.
type ThreadOwner struct {
	At  proc.Descriptor
	Tid uint32
}

func ownerOf(f *fdinfo.FileEntry) *fown.FownEntry {
	return cmp.Or(f.GetReg().GetFown(), f.GetIsk().GetFown(), f.GetUsk().GetFown(), f.GetPipe().GetFown(), f.GetTty().GetFown(), f.GetMemfd().GetFown(),
		f.GetNlsk().GetFown(), f.GetPsk().GetFown(), f.GetIfy().GetFown(), f.GetEfd().GetFown(), f.GetEpfd().GetFown(), f.GetSgfd().GetFown(), f.GetTfd().GetFown())
}

// PostponeOwners takes such owners out of the images.
func PostponeOwners(images image.Dir) (postponed []ThreadOwner, err error) {
	header, files, err := image.Read[fdinfo.FileEntry](images.File("files"))
	isThreads := func(f *fdinfo.FileEntry) bool {
		o := ownerOf(f)
		return o.GetPid() != 0 && o.GetPidType() == OwnerIsThread
	}
	if err != nil || !slices.ContainsFunc(files, isThreads) {
		return nil, err
	}
	tree, err := images.Processes()
	if err != nil {
		return nil, err
	}
	holders, err := images.Holders()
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
			postponed = append(postponed, ThreadOwner{held[0], owner.GetPid()})
		}
		owner.Pid = new(uint32(0))
	}
	return postponed, image.Write(images.File("files"), header, files)
}

// TakeLeasesOnce leaves each lease to the first descriptor of its file. CRIU takes it through every
// copy, and the lease's signal names the last.
func TakeLeasesOnce(images image.Dir) error {
	const leaseFlag = 8
	isLease := func(lock *filelock.FileLockEntry) bool { return lock.GetFlag()&leaseFlag != 0 }
	locks, err := image.Entries[filelock.FileLockEntry](images.File("filelocks"))
	if !slices.ContainsFunc(locks, isLease) {
		return err
	}
	holders, err := images.Holders()
	if err != nil {
		return err
	}
	fileOf := map[proc.Descriptor]uint32{}
	for id, held := range holders {
		for _, d := range held {
			fileOf[d] = id
		}
	}
	taken := map[uint32]bool{}
	return image.Rewrite(images.File("filelocks"), func(locks []*filelock.FileLockEntry) ([]*filelock.FileLockEntry, error) {
		return slices.DeleteFunc(locks, func(lock *filelock.FileLockEntry) bool {
			id, known := fileOf[proc.Descriptor{Pid: int(lock.GetPid()), Fd: int(lock.GetFd())}]
			if !known || !isLease(lock) {
				return false
			}
			defer func() { taken[id] = true }()
			return taken[id]
		}), nil
	})
}

// PostponeContinue takes a SIGCONT that is pending in the first process out of the images, and reports whether there was one. The
// facade leaves one in a process that blocks it.
func PostponeContinue(images image.Dir) (postponed bool, err error) {
	err = editFirstQueue(images, func(queue *siginfo.SignalQueueEntry) bool {
		before := len(queue.Signals)
		queue.Signals = slices.DeleteFunc(queue.Signals, isContinue)
		postponed = len(queue.Signals) < before
		return postponed
	})
	return postponed, err
}

// CheckContinue fails if that SIGCONT did not come from outside the container, as it will when it is sent again. It
// is for the source, which can still thaw: a stored checkpoint that no node restores is lost.
func CheckContinue(images image.Dir) error {
	const codeAt, senderEnd = 8, 24 // In a siginfo_t: si_code, which is 0 for kill, to si_uid.
	var refusal error
	err := editFirstQueue(images, func(queue *siginfo.SignalQueueEntry) bool {
		for _, signal := range queue.Signals {
			if isContinue(signal) && !bytes.HasPrefix(signal.Siginfo[min(codeAt, len(signal.Siginfo)):], make([]byte, senderEnd-codeAt)) {
				refusal = errclass.UnsupportedProcess.Errorf("a container's first process has a pending SIGCONT")
			}
		}
		return false
	})
	return cmp.Or(err, refusal)
}

func isContinue(signal *siginfo.SiginfoEntry) bool {
	return bytes.HasPrefix(signal.Siginfo, binary.NativeEndian.AppendUint32(nil, uint32(unix.SIGCONT)))
}

// editFirstQueue is image.Edit for the signals that are pending in the first process as a whole.
func editFirstQueue(images image.Dir, change func(*siginfo.SignalQueueEntry) bool) error {
	tree, err := images.Processes()
	if err != nil || len(tree) == 0 {
		return err
	}
	return image.Edit([]string{images.File("core-%d", tree[0].GetPid())}, func(first *core.CoreEntry) bool {
		queue := first.GetTc().GetSignalsS()
		return queue != nil && change(queue)
	})
}
