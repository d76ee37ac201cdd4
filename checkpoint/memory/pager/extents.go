package pager

import (
	"slices"
	"sort"

	"drover.dev/drover/checkpoint/memory"
)

// extents is the memory that a process still lacks, in rising order of address.
type extents []memory.Extent

// firstAfter returns the index of the first extent that ends after address.
func (x extents) firstAfter(address uint64) int {
	return sort.Search(len(x), func(i int) bool { return x[i].End() > address })
}

// from returns up to limit bytes that begin at address, or false if that page
// is not lacking.
func (x extents) from(address, limit uint64) (memory.Extent, bool) {
	i := x.firstAfter(address)
	if i == len(x) || x[i].Address > address {
		return memory.Extent{}, false
	}
	return clip(x[i], address, address+limit), true
}

// cut removes the addresses from start up to end, and returns what was there.
func (x *extents) cut(start, end uint64) []memory.Extent {
	var removed, kept []memory.Extent
	first := x.firstAfter(start)
	last := first
	for ; last < len(*x) && (*x)[last].Address < end; last++ {
		e := (*x)[last]
		if e.Address < start {
			kept = append(kept, clip(e, e.Address, start))
		}
		removed = append(removed, clip(e, start, end))
		if e.End() > end {
			kept = append(kept, clip(e, end, e.End()))
		}
	}
	*x = slices.Replace(*x, first, last, kept...)
	return removed
}

// overlaps reports whether any address of the range is in x.
func (x extents) overlaps(r memory.Extent) bool {
	i := x.firstAfter(r.Address)
	return i < len(x) && x[i].Address < r.End()
}

// split divides x into what lies in the ranges, which are in rising order, and the rest.
func (x extents) split(ranges extents) (inside, outside extents) {
	for _, e := range x {
		at := e.Address
		for i := ranges.firstAfter(at); i < len(ranges) && ranges[i].Address < e.End(); i++ {
			if at < ranges[i].Address {
				outside = append(outside, clip(e, at, ranges[i].Address))
			}
			inside, at = append(inside, clip(e, ranges[i].Address, ranges[i].End())), ranges[i].End()
		}
		if at < e.End() {
			outside = append(outside, clip(e, at, e.End()))
		}
	}
	return inside, outside
}

func clip(e memory.Extent, start, end uint64) memory.Extent {
	start, end = max(start, e.Address), min(end, e.End())
	return memory.Extent{Address: start, Length: end - start, Offset: e.Offset + start - e.Address}
}
