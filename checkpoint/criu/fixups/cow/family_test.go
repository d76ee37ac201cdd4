package cow

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/memory"
)

const testPages = 40

// pagesOf makes extents from the version of each page, where 0 is no page.
func pagesOf(versions []uint64) (x memory.Extents) {
	for page, version := range versions {
		if address := uint64(page) * pageSize; version != 0 {
			x.Add(memory.Extent{Address: address, Length: pageSize, Offset: version*testPages*pageSize + address})
		}
	}
	return x
}

func TestChildrenShareAPageThatTheirParentHasRewritten(t *testing.T) {
	parent := &member{pages: pagesOf([]uint64{1, 2, 2}), lendable: pagesOf([]uint64{1, 1, 0})}
	for range 3 {
		parent.children = append(parent.children, &member{pages: pagesOf([]uint64{1, 1, 1})})
	}
	parent.share()
	require.Equal(t, pagesOf([]uint64{1, 1, 0}), parent.early)
	require.Equal(t, pagesOf([]uint64{0, 2, 0}), parent.owed)
	for _, child := range parent.children {
		require.Equal(t, parent.early, child.early)
	}
}

func TestEveryProcessEndsWithItsOwnPages(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		versions := [][]uint64{slices.Repeat([]uint64{1}, testPages)}
		members := []*member{{}}
		for version := uint64(2); version < 40; version++ {
			who := random.IntN(len(members))
			if version%4 == 0 {
				child := &member{}
				members[who].children = append(members[who].children, child)
				members, versions = append(members, child), append(versions, slices.Clone(versions[who]))
			}
			for page := random.IntN(testPages); page < testPages && random.IntN(5) > 0; page++ {
				versions[who][page] = version * uint64(min(1, random.IntN(6)))
			}
		}
		for i, m := range slices.Backward(members) {
			m.pages, m.lendable = pagesOf(versions[i]), memory.Extents{memory.Addresses(0, testPages/2*pageSize)}
			m.share()
		}
		for i, m := range members {
			own := pagesOf(versions[i])
			_, fromPager := own.Split(m.early)
			_, kept := m.early.Split(m.owed)
			all, _ := union(fromPager, kept)
			all, _ = union(all, m.owed)
			require.Equal(t, own, all)
			_, forbidden := m.owed.Split(m.lendable)
			require.Empty(t, forbidden)
		}
	}
}
