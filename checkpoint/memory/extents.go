package memory

import (
	"fmt"
	"io"
	"os"
	"slices"
	"sort"
)

// Extent is Length bytes of memory at Address, kept at Offset in the page file.
type Extent struct{ Address, Length, Offset uint64 }

// Addresses is the extent of a mere range. Its offset is its address, so that Add joins neighbours.
func Addresses(start, end uint64) Extent { return Extent{start, max(start, end) - start, start} }

// End is the address after the extent.
func (e Extent) End() uint64 { return e.Address + e.Length }

// Clip returns the part from start up to end, of which there must be any.
func (e Extent) Clip(start, end uint64) Extent {
	start, end = max(start, e.Address), min(end, e.End())
	return Extent{start, end - start, e.Offset + start - e.Address}
}

// Extents are in rising order of address, and do not overlap.
type Extents []Extent

// FirstAfter returns the index of the first extent that ends after address.
func (x Extents) FirstAfter(address uint64) int {
	return sort.Search(len(x), func(i int) bool { return x[i].End() > address })
}

// At returns the part of an extent from start, and up to end at most. It is false if x lacks start.
func (x Extents) At(start, end uint64) (Extent, bool) {
	i := x.FirstAfter(start)
	if i == len(x) || x[i].Address > start {
		return Extent{}, false
	}
	return x[i].Clip(start, end), true
}

// Add appends an extent that lies above all others.
func (x *Extents) Add(e Extent) {
	if n := len(*x); n > 0 {
		if last := &(*x)[n-1]; last.End() == e.Address && last.Offset+last.Length == e.Offset {
			last.Length += e.Length
			return
		}
	}
	*x = append(*x, e)
}

// Cut removes the addresses from start up to end, and returns what was there.
func (x *Extents) Cut(start, end uint64) []Extent {
	var removed, kept []Extent
	first := x.FirstAfter(start)
	last := first
	for ; last < len(*x) && (*x)[last].Address < end; last++ {
		e := (*x)[last]
		if e.Address < start {
			kept = append(kept, e.Clip(e.Address, start))
		}
		removed = append(removed, e.Clip(start, end))
		if e.End() > end {
			kept = append(kept, e.Clip(end, e.End()))
		}
	}
	*x = slices.Replace(*x, first, last, kept...)
	return removed
}

// Overlaps reports whether any address of the range is in x.
func (x Extents) Overlaps(r Extent) bool {
	i := x.FirstAfter(r.Address)
	return i < len(x) && x[i].Address < r.End()
}

// Split divides x into what lies in the ranges, which are in rising order, and the rest.
func (x Extents) Split(ranges Extents) (inside, outside Extents) {
	for _, e := range x {
		at := e.Address
		for i := ranges.FirstAfter(at); i < len(ranges) && ranges[i].Address < e.End(); i++ {
			if at < ranges[i].Address {
				outside = append(outside, e.Clip(at, ranges[i].Address))
			}
			inside, at = append(inside, e.Clip(ranges[i].Address, ranges[i].End())), ranges[i].End()
		}
		if at < e.End() {
			outside = append(outside, e.Clip(at, e.End()))
		}
	}
	return inside, outside
}

// CopyInto writes the extents from the page file to a process's memory.
func (x Extents) CopyInto(pid int, pages io.ReaderAt, buffer []byte) error {
	if len(x) == 0 {
		return nil
	}
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = mem.Close() }()
	for _, e := range x {
		if _, err := io.CopyBuffer(io.NewOffsetWriter(mem, int64(e.Address)), io.NewSectionReader(pages, int64(e.Offset), int64(e.Length)), buffer); err != nil {
			return fmt.Errorf("write the page at %#x: %w", e.Address, err)
		}
	}
	return nil
}
