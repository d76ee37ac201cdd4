package cow

import (
	"slices"

	"drover.dev/drover/checkpoint/memory"
)

// member is a process, as far as the sharing of its memory goes.
type member struct {
	pid      int32
	children []*member
	// pages are what it may get before it forks. They begin as its own.
	pages memory.Extents
	// lendable addresses may hold another page until the restore has ended.
	lendable memory.Extents

	// early are the pages that it gets before it forks, and not from the pager.
	early memory.Extents
	// owed are its own pages whose addresses it has lent.
	owed memory.Extents
}

// share decides which pages a process and its children get early. Call it for the
// children first.
//
// A page can be shared only by way of the parent. Where the parent has written to a
// page that several children still share, it lends them the address: it gets their
// page, forks, and gets its own afterwards.
func (m *member) share() {
	lists := []memory.Extents{m.pages, m.lendable}
	for _, child := range m.children {
		lists = append(lists, child.pages)
	}
	var pages memory.Extents
	inherited, wanted := make([]memory.Extents, len(m.children)), make([]memory.Extent, len(m.children))
	for start, end := range pieces(lists...) {
		own, ok := m.pages.At(start, end)
		if !ok {
			continue
		}
		for i, child := range m.children {
			wanted[i], _ = child.pages.At(start, end)
		}
		chosen := own
		if m.lendable.Overlaps(memory.Addresses(start, end)) {
			chosen = mostWanted(own, wanted)
		}
		if pages.Add(chosen); chosen != own {
			m.owed.Add(own)
		}
		if slices.Contains(wanted, chosen) {
			m.early.Add(chosen)
		}
		for i := range wanted {
			if wanted[i] == chosen {
				inherited[i].Add(chosen)
			}
		}
	}
	m.pages = pages
	for i, child := range m.children {
		child.early, _ = union(child.early, inherited[i]) // Both are parts of child.pages.
	}
}

// mostWanted returns the page that saves the most copies.
func mostWanted(own memory.Extent, wanted []memory.Extent) memory.Extent {
	users := map[uint64]int{own.Offset: 1}
	best := own
	for _, e := range wanted {
		if e.Length > 0 {
			users[e.Offset]++
		}
	}
	for _, e := range wanted {
		if e.Length > 0 && users[e.Offset] > users[best.Offset] {
			best = e
		}
	}
	return best
}
