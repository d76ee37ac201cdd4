package carry

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// processState is what a process has set for all its threads.
type processState struct {
	Pid int
	// DenyWriteExecute holds the flags of PR_SET_MDWE.
	DenyWriteExecute uint64
	// MergeAll is PR_SET_MEMORY_MERGE.
	MergeAll uint64
	// LockFuture holds those of mlockall that apply to new mappings.
	LockFuture uint64
	// LockedOnFault are mappings that CRIU takes for plainly locked.
	LockedOnFault []extent
	Policies      []mappingPolicy
	Adjustments   []adjustment
}

type extent struct{ Start, End uint64 }

func (p processState) isNoteworthy() bool {
	return p.DenyWriteExecute|p.MergeAll|p.LockFuture != 0 || len(p.LockedOnFault)+len(p.Policies)+len(p.Adjustments) > 0
}

// smallestForeseen is the resident size from which smaps and numa_maps, at some 20 ms for each GiB, are slow to read.
const smallestForeseen = 16 << 20

// foresight holds what large processes had before the pause, by their pids on the node.
type foresight map[int]foreseen

type foreseen struct {
	// plainlyLocked is how much was locked, if nothing was locked on fault.
	plainlyLocked uint64
	noPolicies    bool
}

func foresee(pids []int) foresight {
	f := foresight{}
	for _, pid := range pids {
		status, err := proc.StatusOf(pid)
		if err != nil || status.Bytes("VmRSS") < smallestForeseen {
			continue
		}
		policies, err := mappingPolicies(pid)
		seen := foreseen{noPolicies: err == nil && len(policies) == 0}
		if locked := status.Bytes("VmLck"); locked > 0 {
			if extents, err := lockedOnFault(pid); err == nil && len(extents) == 0 {
				seen.plainlyLocked = locked
			}
		}
		f[pid] = seen
	}
	return f
}

func askProcess(halted tracee.Halted, pid int, seen foreseen, semaphores []semaphore) (p processState, err error) {
	status, err := proc.StatusOf(pid)
	if err != nil {
		return p, err
	}
	p.Pid = status.InnerID()
	if !seen.noPolicies {
		if p.Policies, err = mappingPolicies(pid); err != nil {
			return p, err
		}
	}
	if locked := status.Bytes("VmLck"); locked != 0 && locked != seen.plainlyLocked {
		if p.LockedOnFault, err = lockedOnFault(pid); err != nil {
			return p, err
		}
	}
	if len(semaphores) > 0 && lacksUndoList(pid) {
		semaphores = nil
	}
	err = halted.Borrow(pid, func(g *tracee.Guest) (err error) {
		// A kernel that does not know the request has no such mode.
		if p.DenyWriteExecute, err = g.Call(unix.SYS_PRCTL, unix.PR_GET_MDWE); err != nil && !errors.Is(err, unix.EINVAL) {
			return err
		}
		if p.MergeAll, err = g.Call(unix.SYS_PRCTL, unix.PR_GET_MEMORY_MERGE); err != nil && !errors.Is(err, unix.EINVAL) {
			return err
		}
		if p.LockFuture, err = futureLocking(g); err != nil {
			return err
		}
		p.Adjustments, err = adjustments(g, semaphores)
		return err
	})
	return p, err
}

func lockedOnFault(pid int) (extents []extent, err error) {
	smaps, err := proc.Read(pid, "smaps")
	var heading string
	for line := range strings.Lines(smaps) {
		if first := line[0]; first < 'A' || first > 'Z' {
			heading = line
		} else if strings.HasPrefix(line, "VmFlags:") && strings.Contains(line, " lf ") {
			var e extent
			if _, err := fmt.Sscanf(heading, "%x-%x", &e.Start, &e.End); err != nil {
				return nil, err
			}
			extents = append(extents, e)
		}
	}
	return extents, err
}

// futureLocking sees what becomes of a new mapping.
func futureLocking(g *tracee.Guest) (flags uint64, err error) {
	if err := g.MapPage(); errors.Is(err, unix.EAGAIN) {
		return unix.MCL_FUTURE, nil // It would pass the limit on locked memory.
	} else if errors.Is(err, unix.ENOMEM) {
		return 0, nil // It can make none.
	} else if err != nil {
		return 0, err
	}
	if _, err := g.Call(unix.SYS_MADVISE, g.Page, uint64(os.Getpagesize()), unix.MADV_DONTNEED); !errors.Is(err, unix.EINVAL) {
		return 0, err
	}
	present, err := proc.PageHas(g.Pid, g.Page, proc.PagePresent)
	if present {
		return unix.MCL_FUTURE, err
	}
	return unix.MCL_FUTURE | unix.MCL_ONFAULT, err
}

func setProcesses(c reach.Container, halted tracee.Halted, states []processState) error {
	for _, p := range states {
		if err := c.Inside(halted, p.Pid, p.set); err != nil {
			return err
		}
	}
	return nil
}

func (p processState) set(g *tracee.Guest) error {
	const lockOnFault = 1 // MLOCK_ONFAULT
	if err := adjust(g, p.Adjustments); err != nil {
		return fmt.Errorf("set what its end undoes on semaphores: %w", err)
	}
	for _, m := range p.Policies {
		if err := m.set(g); err != nil {
			return fmt.Errorf("set the memory policy of the mapping at %#x: %w", m.Extent.Start, err)
		}
	}
	for _, e := range p.LockedOnFault {
		if _, err := g.Call(unix.SYS_MLOCK2, e.Start, e.End-e.Start, lockOnFault); err != nil {
			return fmt.Errorf("lock the mapping at %#x on fault: %w", e.Start, err)
		}
	}
	if p.LockFuture != 0 {
		if _, err := g.Call(unix.SYS_MLOCKALL, p.LockFuture); err != nil {
			return fmt.Errorf("lock its future mappings: %w", err)
		}
	}
	if p.MergeAll != 0 {
		if _, err := g.Call(unix.SYS_PRCTL, unix.PR_SET_MEMORY_MERGE, p.MergeAll); err != nil {
			return fmt.Errorf("let its pages be merged (PR_SET_MEMORY_MERGE): %w", err)
		}
	}
	if p.DenyWriteExecute != 0 {
		if _, err := g.Call(unix.SYS_PRCTL, unix.PR_SET_MDWE, p.DenyWriteExecute); err != nil {
			return fmt.Errorf("deny it writable code (PR_SET_MDWE): %w", err)
		}
	}
	return nil
}
