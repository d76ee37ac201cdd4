package memory

import "drover.dev/drover/checkpoint/proc"

// lineage is where a process's first stack begins. fork keeps that and exec chooses it anew, so only
// processes of one lineage can share anonymous pages.
type lineage uint64

func countLineages(pids []int) map[lineage]int {
	counts := map[lineage]int{}
	for _, pid := range pids {
		stat, _ := proc.StatOf(pid) // One that has ended shares nothing.
		counts[lineage(stat.StartStack)]++
	}
	return counts
}

// twins finds the pages that forked processes still share, so that each is sent and
// stored once. It holds the blocks that a pass has read, by address.
//
// The first process of a pass that has such a page keeps it in its own block, and the
// others point there. The target tells from that which pages are shared.
type twins map[uint64][]*block

// share reports whether an earlier block stores the page. If none does, b offers it
// to later ones.
func (b *block) share(page uint64, hash pageHash, earlier []*block) bool {
	other := b.twinOf(page, hash, earlier)
	if other == nil {
		b.offered |= 1 << page
		return false
	}
	if b.twins == nil {
		b.twins = new([pagesPerBlock]*block)
	}
	b.twins[page] = other
	return true
}

func (b *block) twinOf(page uint64, hash pageHash, earlier []*block) *block {
	for _, other := range earlier {
		if other != b && other.offered&(1<<page) != 0 && other.hashes[page] == hash {
			return other
		}
	}
	return nil
}

// orphans returns those of the unwritten pages that another block stored in the last pass, and none does now.
func (b *block) orphans(unwritten, shared pageSet, earlier []*block) (lost pageSet) {
	for first, count := range (unwritten & b.live &^ b.sent).runs {
		for page := first; page < first+count; page++ {
			if shared&(1<<page) == 0 || b.twinOf(page, b.hashes[page], earlier) == nil {
				lost |= 1 << page
			}
		}
	}
	return lost
}

// storedRuns yields runs of live pages that lie together in the page file.
func (b *block) storedRuns(yield func(first, count uint64) bool) {
	for first, count := range b.live.runs {
		step := count
		if b.twins != nil {
			step = 1
		}
		for page := first; page < first+count; page += step {
			if !yield(page, step) {
				return
			}
		}
	}
}

// offsetOf returns where in the page file a live page is.
func (b *block) offsetOf(page uint64) uint64 {
	if b.twins != nil && b.twins[page] != nil {
		b = b.twins[page]
	}
	return b.offset + page*pageSize
}
