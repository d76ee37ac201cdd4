package carry

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sort"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// The kernel shows nobody what SEM_UNDO will add to a semaphore when a process ends. But it keeps that amount
// within 16 bits, and carries out a list of operations either whole or not at all. So a list that shifts the
// amount and then cannot go on changes nothing, and its error tells whether the shift went out of range.

// adjustment is what the end of a process adds to a semaphore.
type adjustment struct {
	Set    int
	Number uint16
	Amount int
}

type semaphore struct {
	set    int
	number uint16
	value  int16
}

// operation is struct sembuf.
type operation struct {
	Number       uint16
	Change, Flag int16
}

const (
	highestAmount, lowestAmount = 1<<15 - 1, -1 << 15

	undoFlag = 0x1000 // SEM_UNDO
	getValue = 12     // GETVAL
	// probedAtOnce keeps a list within the 500 operations that the kernel takes by default.
	probedAtOnce = 48
)

// listSemaphores lists those in a process's IPC namespace, set after set.
func listSemaphores(pid int) (all []semaphore, err error) {
	err = proc.InNamespace(fmt.Sprintf("/proc/%d/ns/ipc", pid), func() error {
		table, err := os.ReadFile("/proc/sysvipc/sem")
		for line := range strings.Lines(string(table)) {
			var key, mode string
			var set, count int
			_, _ = fmt.Sscan(line, &key, &set, &mode, &count) // The heading has no count.
			for number := range count {
				value, _, errno := unix.Syscall6(unix.SYS_SEMCTL, uintptr(set), uintptr(number), getValue, 0, 0, 0)
				if errno != 0 {
					return fmt.Errorf("read semaphore %d of set %d: %w", number, set, errno)
				}
				all = append(all, semaphore{set, uint16(number), int16(value)})
			}
		}
		return err
	})
	return all, err
}

// shift lists operations that add to the process's adjustment, one amount after another, and leave the value.
func (s semaphore) shift(amounts ...int) []operation {
	list := []operation{{s.number, -s.value, unix.IPC_NOWAIT}}
	for _, amount := range amounts {
		for amount != 0 {
			step := max(min(amount, highestAmount), -highestAmount)
			if amount -= step; step > 0 {
				list = append(list, operation{s.number, int16(step), 0}, operation{s.number, int16(-step), undoFlag | unix.IPC_NOWAIT})
			} else {
				list = append(list, operation{s.number, int16(-step), undoFlag}, operation{s.number, int16(step), unix.IPC_NOWAIT})
			}
		}
	}
	return append(list, operation{s.number, s.value, unix.IPC_NOWAIT})
}

func operate(g *tracee.Guest, set int, list []operation) error {
	at, err := g.Put(list)
	if err == nil {
		_, err = g.Call(unix.SYS_SEMTIMEDOP, uint64(set), at, uint64(len(list)), 0)
	}
	return err
}

// overflows reports whether shifting the adjustments of semaphores of one set would take any out of range.
func overflows(g *tracee.Guest, some []semaphore, amounts ...int) (bool, error) {
	var list []operation
	for _, s := range some {
		list = append(list, s.shift(amounts...)...)
	}
	// No value is this high.
	list = append(list, operation{some[0].number, lowestAmount, unix.IPC_NOWAIT})
	switch err := operate(g, some[0].set, list); {
	case errors.Is(err, unix.ERANGE):
		return true, nil
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EACCES):
		return false, nil
	case errors.Is(err, unix.E2BIG) && len(some) > 1:
		return true, nil // Each is then asked by itself.
	default:
		return false, fmt.Errorf("probe the semaphores of set %d: %w", some[0].set, err)
	}
}

func adjustments(g *tracee.Guest, all []semaphore) (found []adjustment, err error) {
	for len(all) > 0 {
		some := all[:min(len(all), probedAtOnce)]
		if other := slices.IndexFunc(some, func(s semaphore) bool { return s.set != some[0].set }); other > 0 {
			some = some[:other]
		}
		all = all[len(some):]
		more, err := adjustmentsAmong(g, some)
		if err != nil {
			return nil, err
		}
		found = append(found, more...)
	}
	return found, nil
}

func adjustmentsAmong(g *tracee.Guest, some []semaphore) ([]adjustment, error) {
	if adjusted, err := overflows(g, some, highestAmount, lowestAmount-highestAmount); !adjusted || err != nil {
		return nil, err
	}
	if half := len(some) / 2; half > 0 {
		first, err := adjustmentsAmong(g, some[:half])
		second, secondErr := adjustmentsAmong(g, some[half:])
		return append(first, second...), errors.Join(err, secondErr)
	}
	var failure error
	room := sort.Search(highestAmount-lowestAmount+1, func(shift int) bool {
		over, err := overflows(g, some, shift+1)
		failure = errors.Join(failure, err)
		return over
	})
	return []adjustment{{some[0].set, some[0].number, highestAmount - room}}, failure
}

// lacksUndoList spares the many workers of a server the probing. Processes compare as equal if both have
// no list, or if they share one, which is then found in the parent.
func lacksUndoList(pid int) bool {
	same, _ := proc.Share(pid, parentOf(pid), proc.UndoList)
	return same
}

func adjust(g *tracee.Guest, all []adjustment) error {
	for _, a := range all {
		value, err := g.Call(unix.SYS_SEMCTL, uint64(a.Set), uint64(a.Number), getValue, 0)
		if err != nil {
			return err
		}
		if a.Amount < lowestAmount || a.Amount > highestAmount {
			return unix.ERANGE
		}
		if err := operate(g, a.Set, semaphore{a.Set, a.Number, int16(value)}.shift(a.Amount)); err != nil {
			return err
		}
	}
	return nil
}
