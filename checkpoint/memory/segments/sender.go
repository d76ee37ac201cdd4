package segments

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/fingerprint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/state"
)

// Sender sends one container's segments. Its hashes cost 0.4% of their size. After an error it is of
// no further use.
type Sender struct {
	// Verify has the other side compare its copy by SHA-256, in the final pass.
	Verify bool

	segments map[ID]*segment
	// taken also has those that were given up, which are not taken again. It is false once a pass has left one out.
	taken map[ID]bool
	// closed means that no segment is taken any more.
	closed   bool
	key      fingerprint.Key
	zeroHash fingerprint.Sum
	// readers are made for the first segment.
	readers memory.Readers
}

type segment struct {
	id   ID
	name string
	// file is nil after LetGo, and if the process by which Survey was to open it had just ended.
	file *os.File
	size int64
	// blocks describes what the other side has, by offset. All else is zeros there.
	blocks map[int64]*block
}

type block [pagesPerBlock]fingerprint.Sum

// NewSender returns a Sender that has sent nothing. Close it.
func NewSender() *Sender {
	s := &Sender{segments: map[ID]*segment{}, taken: map[ID]bool{}, key: fingerprint.NewKey()}
	s.zeroHash = s.key.Of(make([]byte, pageSize))
	return s
}

// Survey decides which segments the next pass sends, and returns their sizes.
func (s *Sender) Survey(processes Processes) map[ID]int64 {
	if s.closed && len(s.segments) == 0 {
		return nil
	}
	all := processes.find()
	s.keepIf(func(seg *segment) bool { f, ok := all[seg.id]; return ok && seg.isStill(f) })
	for id, f := range all {
		if _, taken := s.taken[id]; s.closed || taken || len(s.segments) == maxSegments {
			continue
		}
		if file, size := f.open(id); file != nil {
			s.segments[id], s.taken[id] = &segment{id, f.name, file, size, map[int64]*block{}}, true
		}
	}
	sizes := map[ID]int64{}
	for id, seg := range s.segments {
		sizes[id] = seg.size
	}
	return sizes
}

// TakeNoMore leaves each segment that appears from now on to CRIU.
func (s *Sender) TakeNoMore() { s.closed = true }

// Reopen undoes TakeNoMore. A segment that the other side has dropped may then be taken again.
func (s *Sender) Reopen() {
	s.closed = false
	maps.DeleteFunc(s.taken, func(_ ID, held bool) bool { return !held })
}

// Keep leaves all other segments to CRIU.
func (s *Sender) Keep(ids []ID) {
	s.keepIf(func(seg *segment) bool { return slices.Contains(ids, seg.id) })
}

func (s *Sender) keepIf(keep func(*segment) bool) {
	for id, seg := range s.segments {
		if !keep(seg) {
			seg.letGo()
			delete(s.segments, id)
		}
	}
}

// Used reports whether there is, or was, anything to send.
func (s *Sender) Used() bool { return len(s.taken) > 0 }

// Resident is about the bytes that the latest pass has compared.
func (s *Sender) Resident() (bytes int64) {
	for _, seg := range s.segments {
		bytes += int64(len(seg.blocks)) * blockSize
	}
	return bytes
}

// LetGo closes the segments until the next Survey. One that the program frees meanwhile would go on counting against its limit.
func (s *Sender) LetGo() {
	for _, seg := range s.segments {
		seg.letGo()
	}
}

// Close forgets the segments.
func (s *Sender) Close() { s.Keep(nil) }

// Precopy sends what changed since the last pass. It takes one core.
func (s *Sender) Precopy(ctx context.Context, w io.Writer) error { return s.pass(ctx, w, false) }

// Final is like Precopy, on all cores. Call it only after CRIU has dumped the processes, which can
// make a frozen thread finish a system call.
func (s *Sender) Final(ctx context.Context, w io.Writer) error { return s.pass(ctx, w, true) }

func (s *Sender) pass(ctx context.Context, w io.Writer, final bool) error {
	out := &state.FrameWriter{W: w}
	// The other side's memory has the same limit.
	for id, held := range s.taken {
		if held && s.segments[id] == nil {
			if err := out.Write(state.Frame{Kind: frameDrop, Object: uint64(id)}, nil); err != nil {
				return err
			}
		}
	}
	for _, seg := range s.segments {
		err := s.sendSegment(ctx, out, seg, final)
		if err == nil && final && s.Verify {
			err = seg.sendDigest(out)
		}
		if err != nil {
			return err
		}
	}
	for id := range s.taken {
		s.taken[id] = s.segments[id] != nil
	}
	return out.Write(state.Frame{Kind: frameEnd}, nil)
}

func (s *Sender) sendSegment(ctx context.Context, out *state.FrameWriter, seg *segment, final bool) error {
	if err := out.Write(state.Frame{Kind: frameSegment, Object: uint64(seg.id), Offset: seg.size, Length: uint32(len(seg.name))}, []byte(seg.name)); err != nil {
		return err
	}
	if seg.file == nil && !final {
		return nil
	} else if seg.file == nil {
		return fmt.Errorf("shared memory %d cannot be opened", seg.id)
	} else if err := s.addBlocks(seg); err != nil {
		return err
	}
	offsets := slices.Sorted(maps.Keys(seg.blocks))
	if s.readers == nil {
		s.readers = memory.NewReaders(int(blockSize))
	}
	return s.readers.ForPass(final).Each(ctx, len(offsets), func(i int, buffer []byte) error { return s.sendBlock(out, seg, offsets[i], buffer) })
}

// isStill opens the segment again, and reports whether it has its name and size as before.
func (seg *segment) isStill(f found) bool {
	seg.letGo()
	file, size := f.open(seg.id)
	seg.file = file
	return f.name == seg.name && (size == unknownSize || size == seg.size)
}

func (seg *segment) letGo() {
	_ = seg.file.Close()
	seg.file = nil
}

// addBlocks adds those that have begun to hold data.
func (s *Sender) addBlocks(seg *segment) error {
	for offset := int64(0); offset < seg.size; offset += blockSize {
		if seg.blocks[offset] != nil {
			continue
		}
		data, err := seg.file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || data >= seg.size {
			break
		} else if err != nil {
			return err
		}
		if offset = data - data%blockSize; seg.blocks[offset] == nil {
			seg.blocks[offset] = (*block)(slices.Repeat([]fingerprint.Sum{s.zeroHash}, pagesPerBlock))
		}
	}
	return nil
}

// sendBlock sends each run of changed pages. What lies past the segment's end counts as zeros.
func (s *Sender) sendBlock(out *state.FrameWriter, seg *segment, offset int64, buffer []byte) error {
	n, err := seg.file.ReadAt(buffer[:min(blockSize, seg.size-offset)], offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	clear(buffer[n:])
	const unchanged state.FrameKind = 0
	var kinds [pagesPerBlock]state.FrameKind
	b := seg.blocks[offset]
	for page := range int64(pagesPerBlock) {
		hash := s.key.Of(buffer[page*pageSize : (page+1)*pageSize])
		switch hash {
		case b[page]:
		case s.zeroHash:
			kinds[page] = frameHole
		default:
			kinds[page] = framePages
		}
		b[page] = hash
	}
	for first, end := int64(0), int64(0); first < pagesPerBlock; first = end {
		for end < pagesPerBlock && kinds[end] == kinds[first] {
			end++
		}
		run := state.Frame{Kind: kinds[first], Object: uint64(seg.id), Offset: offset + first*pageSize, Length: uint32((end - first) * pageSize)}
		var data []byte
		if run.Kind == unchanged {
			continue
		} else if run.Kind == framePages {
			data = buffer[first*pageSize : end*pageSize]
		}
		if err := out.Write(run, data); err != nil {
			return err
		}
	}
	return nil
}
