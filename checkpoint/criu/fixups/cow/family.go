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
	pages extents
	// lendable addresses may hold another page until the restore has ended.
	lendable extents

	// early are the pages that it gets before it forks, and not from the pager.
	early extents
	// owed are its own pages whose addresses it has lent.
	owed extents
}

// share decides which pages a process and its children get early. Call it for the
// children first.
//
// A page can be shared only by way of the parent. Where the parent has written to a
// page that several children still share, it lends them the address: it gets their
// page, forks, and gets its own afterwards.
func (m *member) share() {
	lists := []extents{m.pages, m.lendable}
	for _, child := range m.children {
		lists = append(lists, child.pages)
	}
	var pages extents
	inherited, wanted := make([]extents, len(m.children)), make([]memory.Extent, len(m.children))
	for start, end := range pieces(lists...) {
		own, ok := m.pages.at(start, end)
		if !ok {
			continue
		}
		for i, child := range m.children {
			wanted[i], _ = child.pages.at(start, end)
		}
		chosen := own
		if m.lendable.overlaps(start, end) {
			chosen = mostWanted(own, wanted)
		}
		if pages.add(chosen); chosen != own {
			m.owed.add(own)
		}
		if slices.Contains(wanted, chosen) {
			m.early.add(chosen)
		}
		for i := range wanted {
			if wanted[i] == chosen {
				inherited[i].add(chosen)
			}
		}
	}
	m.pages = pages
	for i, child := range m.children {
		child.early, _ = child.early.union(inherited[i]) // Both are parts of child.pages.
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
