package pager

import (
	"cmp"
	"slices"

	"drover.dev/drover/checkpoint/memory"
)

// A thread announces a change of the mappings after it has made it and let go of their lock. So the
// events of several threads come in any order, and do not name their threads. What is known:
//
//   - When no change is under way, all earlier ones have been read. Nothing is placed at other times.
//   - Cuts (munmap and madvise) commute, so only a move makes the order matter.
//   - From the first move on the threads are held, so each has at most one call among those that follow.
//   - Calls that overlap in time touch the same address only if one has left it and the other taken it:
//     by a move, or by growing a mapping upwards, which has no event.

// change is a munmap, a madvise that discards pages, or an mremap.
type change struct {
	event uint8
	// from is the range that loses its pages, and to is where a move puts them.
	from, to memory.Extent
}

func changeOf(m message) change {
	if m.event == eventRemap {
		return change{m.event, memory.Addresses(m.args[0], m.args[0]+m.args[2]), memory.Addresses(m.args[1], m.args[1]+m.args[2])}
	}
	return change{event: m.event, from: memory.Addresses(m.args[0], m.args[1])}
}

func (c change) moves() bool { return c.event == eventRemap }

func overlap(a, b memory.Extent) (first uint64, ok bool) {
	first = max(a.Address, b.Address)
	return first, first < min(a.End(), b.End())
}

// changes are those that were read since the last time that none was under way.
type changes struct {
	all []change
	// escaped is the index of a move whose thread was free until just after its event was read, or -1.
	escaped int
	// registered reports whether a page is in a mapping that is served, now that all have ended.
	registered func(address uint64) bool
}

// apply brings lacking up to date, and returns the extents that have a new address.
func (c changes) apply(lacking *memory.Extents) (moved []memory.Extent) {
	if c.escaped >= 0 && c.wasFollowed(c.escaped) {
		earlier, later := c, c
		earlier.all, later.all = slices.Clone(c.all[:c.escaped+1]), nil
		for _, other := range c.all[c.escaped+1:] {
			if c.madeRoom(other) {
				earlier.all = append(earlier.all, other)
			} else {
				later.all = append(later.all, other)
			}
		}
		earlier.applyTogether(lacking)
		return later.applyTogether(lacking)
	}
	return c.applyTogether(lacking)
}

// wasFollowed reports whether the thread of a move went on to change what it had moved, or the place that it came
// from. Only one that used MREMAP_DONTUNMAP can have: any other still had the event of its munmap to deliver.
func (c changes) wasFollowed(index int) bool {
	move, later := c.all[index], c.all[index+1:]
	return !c.vacates(move) && slices.ContainsFunc(later, func(other change) bool {
		// A place that is mapped again was left before the move took it, unless a later move has filled it.
		if at, touches := overlap(other.from, move.to); touches {
			return !c.vacates(other) || !c.registered(at)
		}
		at, touches := overlap(other.from, move.from)
		return touches && (!c.vacates(other) || !c.registered(at) || landsOn(later, at))
	})
}

// madeRoom reports whether a change that was read after the escaped move had left the place which that move took.
func (c changes) madeRoom(other change) bool {
	at, touches := overlap(other.from, c.all[c.escaped].to)
	return touches && c.vacates(other) && c.registered(at) && !landsOn(c.all[c.escaped+1:], at)
}

// landsOn reports whether one of the changes moves something to that page.
func landsOn(all []change, address uint64) bool {
	return slices.ContainsFunc(all, func(other change) bool {
		_, lands := overlap(other.to, memory.Addresses(address, address+pageSize))
		return lands
	})
}

// vacates reports whether a change has left its range unmapped.
func (c changes) vacates(own change) bool {
	return own.event == eventUnmap || own.moves() && slices.ContainsFunc(c.all, func(other change) bool {
		return other.event == eventUnmap && other.from == own.from
	})
}

// applyTogether takes every moved range out before it puts any in.
func (c changes) applyTogether(lacking *memory.Extents) (moved []memory.Extent) {
	moves := slices.DeleteFunc(slices.Clone(c.all), func(own change) bool { return !own.moves() })
	var lateCuts []change
	for _, cut := range c.all {
		if cut.moves() {
			continue
		} else if slices.ContainsFunc(moves, func(move change) bool { return c.cutFollows(cut, move, moves) }) {
			lateCuts = append(lateCuts, cut)
		} else {
			lacking.Cut(cut.from.Address, cut.from.End())
		}
	}
	// Of two that overlap, the lower one has grown into the place that the higher one had left.
	slices.SortFunc(moves, func(a, b change) int { return cmp.Compare(b.from.Address, a.from.Address) })
	taken := make([][]memory.Extent, len(moves))
	for i, move := range moves {
		taken[i] = lacking.Cut(move.from.Address, move.from.End())
	}
	for _, cut := range lateCuts {
		lacking.Cut(cut.from.Address, cut.from.End())
	}
	for i, move := range moves {
		for j := range taken[i] {
			taken[i][j].Address += move.to.Address - move.from.Address
		}
		lacking.Cut(move.to.Address, move.to.End())
		*lacking = slices.Insert(*lacking, lacking.FirstAfter(move.to.Address), taken[i]...)
		moved = append(moved, taken[i]...)
	}
	return moved
}

// cutFollows reports whether a cut was made in a range after a move had left it.
func (c changes) cutFollows(cut, move change, moves []change) bool {
	at, touches := overlap(cut.from, move.from)
	if !touches || cut.event == eventUnmap {
		return touches && at == move.from.Address
	}
	// If the range is mapped again and no move has brought that, a neighbour has grown into it.
	return c.vacates(move) && c.registered(at) && !landsOn(moves, at)
}
