package cow

import (
	"cmp"
	"slices"
	"sort"

	"drover.dev/drover/checkpoint/memory"
)

// extents are in rising order of address, and do not overlap.
type extents []memory.Extent

// at returns the part of an extent from start, and up to end at most.
func (x extents) at(start, end uint64) (memory.Extent, bool) {
	i := sort.Search(len(x), func(i int) bool { return x[i].End() > start })
	if i == len(x) || x[i].Address > start {
		return memory.Extent{}, false
	}
	return memory.Extent{Address: start, Length: min(end, x[i].End()) - start, Offset: x[i].Offset + start - x[i].Address}, true
}

// overlaps reports whether any address from start up to end is in x.
func (x extents) overlaps(start, end uint64) bool {
	i := sort.Search(len(x), func(i int) bool { return x[i].End() > start })
	return i < len(x) && x[i].Address < end
}

// add appends an extent that lies above all others.
func (x *extents) add(e memory.Extent) {
	if n := len(*x); n > 0 {
		if last := &(*x)[n-1]; last.End() == e.Address && last.Offset+last.Length == e.Offset {
			last.Length += e.Length
			return
		}
	}
	*x = append(*x, e)
}

// pieces yields, in rising order, the ranges between the bounds of all the extents.
// Each lies wholly inside or outside any one extent.
func pieces(lists ...extents) func(yield func(start, end uint64) bool) {
	var bounds []uint64
	for _, list := range lists {
		for _, e := range list {
			bounds = append(bounds, e.Address, e.End())
		}
	}
	slices.Sort(bounds)
	bounds = slices.Compact(bounds)
	return func(yield func(start, end uint64) bool) {
		for i := 1; i < len(bounds) && yield(bounds[i-1], bounds[i]); i++ {
		}
	}
}

// split divides x into what lies at the addresses of by, and the rest.
func (x extents) split(by extents) (inside, outside extents) {
	for start, end := range pieces(x, by) {
		if e, ok := x.at(start, end); ok && by.overlaps(start, end) {
			inside.add(e)
		} else if ok {
			outside.add(e)
		}
	}
	return inside, outside
}

// union fails if the two have different pages at one address.
func (x extents) union(other extents) (both extents, ok bool) {
	for start, end := range pieces(x, other) {
		a, inA := x.at(start, end)
		b, inB := other.at(start, end)
		if inA && inB && a != b {
			return nil, false
		} else if inA || inB {
			both.add(cmp.Or(a, b))
		}
	}
	return both, true
}

// anyShared reports whether two processes have a page of the page file in common.
func anyShared(processes map[int32][]memory.Extent) bool {
	if len(processes) < 2 {
		return false
	}
	var all []memory.Extent
	for _, list := range processes {
		all = append(all, list...)
	}
	slices.SortFunc(all, func(a, b memory.Extent) int { return cmp.Compare(a.Offset, b.Offset) })
	for i := 1; i < len(all); i++ {
		if all[i].Offset < all[i-1].Offset+all[i-1].Length {
			return true
		}
	}
	return false
}
