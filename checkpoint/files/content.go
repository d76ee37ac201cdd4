package files

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/fingerprint"
)

// block is a run of data that the target has. It lies within one extent and
// one multiple of blockSize; what no block covers is a hole.
type block struct {
	offset, end int64
	hash        fingerprint.Sum
}

// clip returns what is left of blocks in a file cut to size. A block that was
// cut loses its hash.
func clip(blocks []block, size int64) []block {
	blocks = slices.DeleteFunc(blocks, func(b block) bool { return b.offset >= size })
	if last := len(blocks) - 1; last >= 0 && blocks[last].end > size {
		blocks[last] = block{offset: blocks[last].offset, end: size}
	}
	return blocks
}

// sendContent sends the blocks and holes in which file differs from the target.
func (e *edit) sendContent(ctx context.Context, file handle) error {
	size, olds := e.inode.size, e.inode.blocks()
	blocks := make([]block, 0, len(olds))
	unchanged, err := file.findUnchanged(ctx, e.key, olds)
	if err != nil {
		return err
	}
	skipTo := func(offset int64) {
		for len(olds) > 0 && olds[0].end <= offset {
			olds = olds[1:]
		}
	}
	for offset := int64(0); offset < size; {
		start, end, err := file.nextExtent(offset, size)
		if err != nil {
			return err
		}
		if skipTo(offset); offset < start && len(olds) > 0 && olds[0].offset < start {
			length := start - offset
			if start == size {
				length += blockSize // a last, partial block is freed only if covered whole
			}
			e.begin().put(record{Op: opPunch, Offset: offset, Length: length})
		}
		for offset = start; offset < end; {
			if err := errors.Join(ctx.Err(), e.out.err); err != nil {
				return err
			}
			data := e.buf[:min(end-offset, blockSize-offset%blockSize)]
			b := block{offset: offset, end: offset + int64(len(data))}
			skipTo(offset)
			if len(olds) > 0 && unchanged != nil && unchanged[len(unchanged)-len(olds)] && olds[0].offset == b.offset && olds[0].end == b.end {
				b = olds[0]
			} else if err := file.readPadded(data, offset); err != nil {
				return err
			} else if b.hash = e.key.Of(data); len(olds) == 0 || olds[0] != b {
				e.begin().putData(offset, data)
			}
			blocks = append(blocks, b)
			offset = b.end
		}
	}
	e.inode.setBlocks(blocks)
	return nil
}

// nextExtent finds the first data in [offset, size), or returns size twice.
// Seeking also waits for a buffered write under way, which set the file's
// times when it began.
func (h handle) nextExtent(offset, size int64) (start, end int64, err error) {
	if start, err = unix.Seek(int(h), offset, unix.SEEK_DATA); err == nil {
		end, err = unix.Seek(int(h), start, unix.SEEK_HOLE)
	}
	if errors.Is(err, unix.ENXIO) {
		return size, size, nil
	}
	return min(start, size), min(max(end, start+1), size), err
}

// readPadded fills buf, with zeros where the file has shrunk since the scan.
func (h handle) readPadded(buf []byte, offset int64) error {
	for len(buf) > 0 {
		n, err := unix.Pread(int(h), buf, offset)
		if err != nil {
			return err
		}
		if n == 0 {
			clear(buf)
			break
		}
		buf, offset = buf[n:], offset+int64(n)
	}
	return nil
}
