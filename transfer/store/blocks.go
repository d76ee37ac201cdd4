package store

import (
	"bufio"
	"errors"
	"io"
	"strings"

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

// cutter cuts files into blocks, through one set of buffers.
type cutter struct {
	pages   *bufio.Reader
	chunks  *chunker.Chunker
	current []byte
}

func newCutter() *cutter {
	return &cutter{pages: bufio.NewReaderSize(nil, 1<<20), chunks: chunker.New(nil, polynomial), current: make([]byte, mostBlock)}
}

// cut calls take with each block, which is valid only during the call.
func (c *cutter) cut(name string, r io.Reader, take func(block []byte) error) error {
	next := c.nextPage
	if c.pages.Reset(r); !strings.HasSuffix(name, pagesSuffix) {
		c.chunks.ResetWithBoundaries(r, polynomial, leastBlock, mostBlock)
		c.chunks.SetAverageBits(averageBlockBits)
		next = c.nextChunk
	}
	for {
		block, err := next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := take(block); err != nil {
			return err
		}
	}
}

func (c *cutter) nextPage() ([]byte, error) {
	n, err := io.ReadFull(c.pages, c.current[:pageBytes])
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = nil
	}
	return c.current[:n], err
}

func (c *cutter) nextChunk() ([]byte, error) {
	chunk, err := c.chunks.Next(c.current)
	return chunk.Data, err
}
