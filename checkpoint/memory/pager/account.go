package pager

import (
	"errors"
	"fmt"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
)

// debt is what the pager owes a process.
type debt struct {
	lacking memory.Extents
	// busy are the addresses to load before the others.
	busy []memory.Extent
	// command holds the arguments and the environment, which others read through /proc without a fault.
	command memory.Extent
}

// account compares the staged memory of a process with CRIU's images. Drover and CRIU each decide which
// memory is private and anonymous, so a page that both left to the other would read as zeros.
func account(images image.Dir, staged *memory.Image, pid int32) (debt, error) {
	pages, ok := staged.Processes[pid]
	if !ok {
		return debt{}, errors.New("none was staged")
	}
	pagemap, err := image.ReadPagemap(images.File("pagemap-%d", pid))
	if err != nil {
		return debt{}, err
	}
	spaces, err := image.Entries[mm.MmEntry](images.File("mm-%d", pid))
	if err != nil {
		return debt{}, err
	} else if len(spaces) != 1 {
		return debt{}, fmt.Errorf("it has %d address spaces", len(spaces))
	}
	var lazy, restored, droppable memory.Extents
	for _, run := range pagemap.Runs {
		if run.Where&image.Lazy != 0 {
			lazy = append(lazy, memory.Addresses(run.Start, run.End))
		} else {
			restored = append(restored, memory.Addresses(run.Start, run.End))
		}
	}
	for _, m := range spaces[0].GetVmas() {
		if m.GetFlags()&unix.MAP_DROPPABLE != 0 {
			droppable = append(droppable, memory.Addresses(m.GetStart(), m.GetEnd()))
		}
	}
	if searched, known := staged.Searched[pid]; known {
		if _, missed := lazy.Split(searched); len(missed) > 0 {
			return debt{}, fmt.Errorf("CRIU has left out the page at %#x, and it was not copied either", missed[0].Address)
		}
	}
	lacking, others := pages.Split(lazy)
	_, others = others.Split(restored)
	if _, others = others.Split(droppable); len(others) > 0 {
		return debt{}, fmt.Errorf("the page at %#x was copied, and CRIU's images have no place for it", others[0].Address)
	}
	command := memory.Addresses(spaces[0].GetMmArgStart()&^(pageSize-1), (spaces[0].GetMmEnvEnd()+pageSize-1)&^(pageSize-1))
	return debt{lacking, slices.Clone(staged.Busy[pid]), command}, nil
}
