package store

import (
	"errors"
	"io"
	"slices"

	"github.com/restic/chunker"
)

const (
	// pagesSuffix marks a file of memory, in which a change stays where it is.
	pagesSuffix = ".pages"
	pageBytes   = 4 << 10

	// Any other file is cut by its content, so that an insertion changes only the blocks around it.
	leastBlock, mostBlock = 4 << 10, 64 << 10
	averageBlockBits      = 13
	polynomial            = chunker.Pol(0x3DA3358B4DC173)
)

// cutter cuts files into blocks, through one buffer. A block is valid only while it is being taken.
type cutter struct {
	chunks  *chunker.Chunker
	current []byte
}

func newCutter() *cutter {
	return &cutter{chunks: chunker.New(nil, polynomial), current: make([]byte, mostBlock)}
}

func (c *cutter) byContent(r io.Reader, take func(block []byte) error) error {
	c.chunks.ResetWithBoundaries(r, polynomial, leastBlock, mostBlock)
	c.chunks.SetAverageBits(averageBlockBits)
	for {
		chunk, err := c.chunks.Next(c.current)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := take(chunk.Data); err != nil {
			return err
		}
	}
}

// byPages cuts mostBlock bytes from an offset, and returns io.EOF if the file has ended before that.
func (c *cutter) byPages(r io.ReaderAt, offset int64, take func(block []byte) error) error {
	n, readErr := r.ReadAt(c.current, offset)
	for page := range slices.Chunk(c.current[:n], pageBytes) {
		if err := take(page); err != nil {
			return err
		}
	}
	return readErr
}
