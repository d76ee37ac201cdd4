package memory

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// A page file from which a container was restored is a spare: most of it stays true for a while, so a move
// within the node need not write it again. Its index has another name, under which no restore finds it.

// SetAside moves the staged memory in each subfolder of dir to the same subfolder of aside, as a spare.
// Whatever was restored from it must have all its memory.
func SetAside(dir, aside string) error {
	folders, err := os.ReadDir(dir)
	for _, folder := range folders {
		from, to := filepath.Join(dir, folder.Name()), filepath.Join(aside, folder.Name())
		if _, missing := os.Stat(filepath.Join(from, indexFile)); missing == nil {
			err = errors.Join(err, os.MkdirAll(to, 0o700),
				os.Rename(filepath.Join(from, pagesFile), filepath.Join(to, pagesFile)),
				os.Rename(filepath.Join(from, indexFile), filepath.Join(to, spareIndexFile)))
		}
	}
	return err
}

// Reuse comes before the first pass, and takes the folder in which the passes will be received. If that has a spare,
// they leave out the pages that it holds already. The spare is read, so nothing rests on where it has come from.
func (s *Sender) Reuse(ctx context.Context, dir string) error {
	spare, err := open(dir, spareIndexFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = spare.Pages.Close() }()
	blocks := s.layOutAs(spare)
	return s.buffers.Each(ctx, len(blocks), func(i int, buffer []byte) error {
		b := blocks[i]
		for first, count := range b.sent.runs {
			if _, err := spare.Pages.ReadAt(buffer[:count*pageSize], int64(b.offset+first*pageSize)); err != nil {
				return err
			}
			for page := range count {
				b.hashes[first+page] = s.key.Of(buffer[page*pageSize:][:pageSize])
			}
		}
		return nil
	})
}

// layOutAs gives blocks their places in a spare, and returns them in its order. A place that forked processes
// have shared goes to the first of them.
func (s *Sender) layOutAs(spare *Image) (blocks []*block) {
	taken := map[uint64]*block{}
	for _, pid := range slices.Sorted(maps.Keys(spare.Processes)) {
		space := map[uint64]*block{}
		for _, e := range spare.Processes[pid] {
			for address := blockOf(e.Address); address < e.End(); address += blockSize {
				piece := e.Clip(address, address+blockSize)
				offset := blockOf(piece.Offset)
				if space[address] == nil && taken[offset] == nil {
					space[address] = &block{offset: offset}
					taken[offset], s.fileSize = space[address], max(s.fileSize, offset+blockSize)
				}
				if b := space[address]; b != nil && b.offset == offset {
					b.sent |= (1<<(piece.Length/pageSize) - 1) << ((piece.Address - address) / pageSize)
					s.reused += int64(piece.Length)
				}
			}
		}
		s.spaces[pid] = space
	}
	for offset := uint64(0); offset < s.fileSize; offset += blockSize {
		if b := taken[offset]; b != nil {
			blocks = append(blocks, b)
		} else {
			s.vacant = append(s.vacant, offset)
		}
	}
	return blocks
}
