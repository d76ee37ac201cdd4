package pager

import (
	"testing"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/vma"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
)

func TestEveryPageIsAccountedFor(t *testing.T) {
	images := image.Dir(t.TempDir())
	run := func(first, count uint64, where image.Whereabouts) image.Run {
		return image.Run{Start: first * pageSize, End: (first + count) * pageSize, Where: where}
	}
	pagemap := image.Pagemap{Runs: []image.Run{run(10, 4, image.Lazy), run(14, 1, image.Present), run(15, 1, image.InParent)}}
	require.NoError(t, pagemap.Write(images.File("pagemap-1")))
	droppable := &vma.VmaEntry{Start: new(20 * pageSize), End: new(21 * pageSize), Flags: new(uint32(unix.MAP_DROPPABLE))}
	require.NoError(t, image.Write(images.File("mm-1"), image.Header{}, []*mm.MmEntry{{Vmas: []*vma.VmaEntry{droppable}}}))
	accountFor := func(searched memory.Extent, staged ...memory.Extent) (debt, error) {
		return account(images, &memory.Image{Processes: map[int32]memory.Extents{1: staged}, Searched: map[int32][]memory.Extent{1: {searched}}}, 1)
	}

	owed, err := accountFor(pages(10, 20), pages(12, 4), pages(20, 1))
	require.NoError(t, err)
	assert.Equal(t, memory.Extents{pages(12, 2)}, owed.lacking)

	_, err = accountFor(pages(11, 20), pages(12, 4))
	assert.ErrorContains(t, err, "it was not copied either")
	_, err = accountFor(pages(10, 20), pages(12, 5))
	assert.ErrorContains(t, err, "no place for it")
}
