package cow

import (
	"cmp"
	"maps"
	"slices"

	"drover.dev/drover/checkpoint/memory"
)

// pieces yields, in rising order, the ranges between the bounds of all the extents.
// Each lies wholly inside or outside any one extent.
func pieces(lists ...memory.Extents) func(yield func(start, end uint64) bool) {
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

// union fails if the two have different pages at one address.
func union(x, other memory.Extents) (both memory.Extents, ok bool) {
	for start, end := range pieces(x, other) {
		a, inA := x.At(start, end)
		b, inB := other.At(start, end)
		if inA && inB && a != b {
			return nil, false
		} else if inA || inB {
			both.Add(cmp.Or(a, b))
		}
	}
	return both, true
}

// anyShared reports whether two processes have a page of the page file in common.
func anyShared(processes map[int32]memory.Extents) bool {
	if len(processes) < 2 {
		return false
	}
	all := slices.Concat(slices.Collect(maps.Values(processes))...)
	slices.SortFunc(all, func(a, b memory.Extent) int { return cmp.Compare(a.Offset, b.Offset) })
	for i := 1; i < len(all); i++ {
		if all[i].Offset < all[i-1].Offset+all[i-1].Length {
			return true
		}
	}
	return false
}
