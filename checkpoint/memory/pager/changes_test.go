package pager

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/checkpoint/memory"
)

// Places of one page each. W lies just below X.
const (
	placeW = 9 + iota
	placeX
	_
	placeY
	_
	placeZ
	_
	placeV
)

func pages(first, count uint64) memory.Extent {
	return memory.Addresses(first*pageSize, (first+count)*pageSize)
}

func moved(from, to, count uint64) change {
	return change{eventRemap, pages(from, count), pages(to, count)}
}
func unmapped(at, count uint64) change { return change{event: eventUnmap, from: pages(at, count)} }
func discarded(at uint64) change       { return change{event: eventRemove, from: pages(at, 1)} }

// interleavings yields every order in which the events of two threads can be read.
func interleavings(a, b []change) (all [][]change) {
	if len(a) == 0 || len(b) == 0 {
		return [][]change{slices.Concat(a, b)}
	}
	for _, rest := range interleavings(a[1:], b) {
		all = append(all, slices.Concat(a[:1], rest))
	}
	for _, rest := range interleavings(a, b[1:]) {
		all = append(all, slices.Concat(b[:1], rest))
	}
	return all
}

func TestChangesAreAppliedAsTheyWereMadeInWhateverOrderTheyAreRead(t *testing.T) {
	for name, c := range map[string]struct {
		first, second []change
		// want holds, by place, the place at which its page was staged. Other mapped places are zeros.
		want   map[uint64]uint64
		mapped []uint64
	}{
		"a move into a place that a move has left": {
			first: []change{moved(placeX, placeZ, 1), unmapped(placeX, 1)}, second: []change{moved(placeY, placeX, 1), unmapped(placeY, 1)},
			want: map[uint64]uint64{placeZ: placeX, placeX: placeY},
		},
		"a move into a place that was unmapped": {
			first: []change{unmapped(placeX, 1)}, second: []change{moved(placeY, placeX, 1), unmapped(placeY, 1)},
			want: map[uint64]uint64{placeX: placeY},
		},
		"a neighbour grows into a place that a move has left, and is unmapped": {
			first: []change{moved(placeX, placeZ, 1), unmapped(placeX, 1)}, second: []change{unmapped(placeW, 2)},
			want: map[uint64]uint64{placeZ: placeX, placeY: placeY},
		},
		"a neighbour grows into a place that a move has left, and discards it": {
			first: []change{moved(placeX, placeZ, 1), unmapped(placeX, 1)}, second: []change{discarded(placeX)},
			want: map[uint64]uint64{placeZ: placeX, placeY: placeY}, mapped: []uint64{placeX},
		},
		"a neighbour grows into a place that a move has left, and moves": {
			first: []change{moved(placeX, placeZ, 1), unmapped(placeX, 1)}, second: []change{moved(placeW, placeV, 2), unmapped(placeW, 2)},
			want: map[uint64]uint64{placeZ: placeX, placeY: placeY},
		},
		"a neighbour grows into a place that was unmapped, and moves": {
			first: []change{unmapped(placeX, 1)}, second: []change{moved(placeW, placeV, 2), unmapped(placeW, 2)},
			want: map[uint64]uint64{placeY: placeY},
		},
		"one thread discards a page and moves it": {
			first: []change{discarded(placeX), moved(placeX, placeZ, 1), unmapped(placeX, 1)},
			want:  map[uint64]uint64{placeY: placeY}, mapped: []uint64{placeZ},
		},
		"one thread moves a page without unmapping, and discards it": {
			first: []change{moved(placeX, placeZ, 1), discarded(placeZ)},
			want:  map[uint64]uint64{placeY: placeY}, mapped: []uint64{placeX, placeZ},
		},
		"one thread moves a page without unmapping, and discards its old place": {
			first: []change{moved(placeX, placeZ, 1), discarded(placeX)},
			want:  map[uint64]uint64{placeZ: placeX, placeY: placeY}, mapped: []uint64{placeX},
		},
		"one thread moves two pages without unmapping, and unmaps the second's old place": {
			first: []change{moved(placeW, placeZ-1, 2), unmapped(placeX, 1)},
			want:  map[uint64]uint64{placeZ: placeX, placeY: placeY}, mapped: []uint64{placeW},
		},
		"one thread moves two pages without unmapping, and moves a third to the second's old place": {
			first: []change{moved(placeW, placeZ-1, 2), unmapped(placeX, 1), moved(placeY, placeX, 1), unmapped(placeY, 1)},
			want:  map[uint64]uint64{placeZ: placeX, placeX: placeY}, mapped: []uint64{placeW},
		},
		"a move without unmapping into a place that was unmapped, and the start of its old place is unmapped": {
			first: []change{moved(placeW, placeZ-1, 2), unmapped(placeW, 1)}, second: []change{unmapped(placeZ-1, 2)},
			want: map[uint64]uint64{placeZ: placeX, placeY: placeY}, mapped: []uint64{placeX, placeZ - 1},
		},
		"a move without unmapping into a place that was unmapped, and its old place is discarded": {
			first: []change{moved(placeX, placeZ, 1), discarded(placeX)}, second: []change{unmapped(placeZ, 1)},
			want: map[uint64]uint64{placeZ: placeX, placeY: placeY}, mapped: []uint64{placeX},
		},
		"one thread moves a page without unmapping, and moves it on": {
			first: []change{moved(placeX, placeZ, 1), moved(placeZ, placeV, 1), unmapped(placeZ, 1)},
			want:  map[uint64]uint64{placeV: placeX, placeY: placeY}, mapped: []uint64{placeX},
		},
	} {
		for _, read := range interleavings(c.first, c.second) {
			lacking := memory.Extents{{Address: placeX * pageSize, Length: pageSize, Offset: placeX}, {Address: placeY * pageSize, Length: pageSize, Offset: placeY}}
			changes{read, slices.IndexFunc(read, change.moves), func(address uint64) bool {
				return c.want[address/pageSize] != 0 || slices.Contains(c.mapped, address/pageSize)
			}}.apply(&lacking)
			got := map[uint64]uint64{}
			for _, e := range lacking {
				got[e.Address/pageSize] = e.Offset
			}
			assert.Equal(t, c.want, got, "%s: %v", name, read)
		}
	}
}
