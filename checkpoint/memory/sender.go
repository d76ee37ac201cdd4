package memory

import (
	"context"
	"io"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/fingerprint"
	"drover.dev/drover/checkpoint/state"
	memoryv1 "drover.dev/drover/proto/memory/v1"
)

// Memory is tracked in aligned blocks, each with its own place in the page file.
const pagesPerBlock = 64

var blockSize = pagesPerBlock * pageSize

func blockOf(address uint64) uint64 { return address &^ (blockSize - 1) }

type pageHash = fingerprint.Sum

type block struct {
	offset uint64
	// sent pages are in the page file. They and the live ones have these hashes.
	sent   pageSet
	hashes [pagesPerBlock]pageHash
	// live pages held something other than zeros in the latest pass.
	live pageSet
	// watched pages were as described here after a tracker had begun to watch them, in the latest pass.
	watched pageSet
	// seenIn and changedIn are the latest passes that found the block resident, and changed.
	seenIn, changedIn int
	// offered pages were shared in the latest pass, and are stored in this block.
	offered pageSet
	// twins holds the block in which each other shared page is stored.
	twins *[pagesPerBlock]*block
}

// Options say how a Sender finds what has changed. The zero value hashes.
type Options struct {
	Tracking Tracking
	// Verify makes the final pass read all pages once more, and has the other side compare its copy with them by SHA-256.
	Verify bool
}

// Tally describes a pass.
type Tally struct {
	// Resident is the bytes that it found, and Unwritten those of them that the kernel vouched for.
	Resident, Unwritten int64
	// Inherited is about those that a process shares with an earlier one.
	Inherited int64
	// Reused is those of a spare that it was the first to compare.
	Reused int64
}

// Sender sends one container's memory. It reads the pages that may have been written, and sends those
// whose hashes have changed. The hashes cost it 0.4% of the memory's size. After an error it is of no
// further use.
type Sender struct {
	// spaces holds the blocks of each process, by inner pid and address.
	spaces map[int32]map[uint64]*block
	// holders has the process that had each inner pid when it was last read.
	holders  map[int32]identity
	fileSize uint64
	// vacant are the offsets of blocks that have been forgotten.
	vacant   []uint64
	key      fingerprint.Key
	zeroHash pageHash

	trackers trackers
	verify   bool
	passes   int
	tally    Tally
	// reused is for the next tally.
	reused int64

	entries []byte
	// buffers holds a block for each reader.
	buffers Readers
}

// busyPasses is how many of the last passes tell which memory is in use.
const busyPasses = 3

// NewSender returns a Sender that has sent nothing. Close it.
func NewSender(options Options) *Sender {
	s := &Sender{
		spaces: map[int32]map[uint64]*block{}, holders: map[int32]identity{},
		key: fingerprint.NewKey(), entries: make([]byte, 64<<10), verify: options.Verify,
		trackers: trackers{way: options.Tracking, attached: map[identity]tracker{}, attaches: map[identity]int{}},
		buffers:  NewReaders(int(blockSize)),
	}
	s.zeroHash = s.key.Of(zeroPage)
	return s
}

// Close ends the tracking, which takes the kernel some milliseconds for each GiB.
func (s *Sender) Close() { s.trackers.close() }

// Verify turns Options.Verify on.
func (s *Sender) Verify() { s.verify = true }

// Tally describes the latest pass.
func (s *Sender) Tally() Tally { return s.tally }

// Precopy sends what changed in running processes since the last pass. It takes
// one core unless it compares a spare, and leaves what vanishes under it to the final pass.
func (s *Sender) Precopy(ctx context.Context, w io.Writer, pids []int) error {
	out := &state.FrameWriter{W: w}
	if _, err := s.newPass(out, false).run(ctx, pids); err != nil {
		return err
	}
	s.forgetAbsent()
	return out.Put(frameEnd, 0, nil)
}

// Final sends what changed since the last pass, and then the index.
//
// Call it only after CRIU has dumped the processes. Being frozen is not enough: a
// thread frozen inside poll or recv finishes that call, and writes its results,
// when CRIU stops it. If the processes run on, so may the passes.
func (s *Sender) Final(ctx context.Context, w io.Writer, pids []int) error {
	out := &state.FrameWriter{W: w}
	processes, err := s.newPass(out, true).run(ctx, pids)
	if err != nil {
		return err
	}
	if err := s.sendIndex(out, processes); err != nil {
		return err
	}
	if s.verify {
		return s.sendProof(ctx, out, pids)
	}
	return out.Put(frameEnd, 0, nil)
}

func (s *Sender) block(pid int32, address uint64) *block {
	space := s.spaces[pid]
	if space == nil {
		space = map[uint64]*block{}
		s.spaces[pid] = space
	}
	b := space[address]
	if b == nil {
		if len(s.vacant) == 0 {
			s.vacant, s.fileSize = append(s.vacant, s.fileSize), s.fileSize+blockSize
		}
		b, s.vacant = &block{offset: s.vacant[0]}, s.vacant[1:]
		space[address] = b
	}
	return b
}

// absentPasses is how many in a row must miss a block before it is forgotten. One may, by a race.
const absentPasses = 3

// forgetAbsent keeps the page file and the trackers from growing while a standby's processes come and go.
func (s *Sender) forgetAbsent() {
	for pid, space := range s.spaces {
		for address, b := range space {
			if b.seenIn <= s.passes-absentPasses {
				s.vacant = append(s.vacant, b.offset)
				delete(space, address)
			}
		}
		if len(space) == 0 {
			delete(s.spaces, pid)
			delete(s.holders, pid)
		}
	}
	slices.Sort(s.vacant) // Neighbours in memory then stay neighbours in the file.
	s.trackers.forgetEnded()
}

func (s *Sender) sendIndex(out *state.FrameWriter, processes []*process) error {
	index := &memoryv1.Index{Version: formatVersion, PageSize: uint32(pageSize)}
	for _, p := range processes {
		space := s.spaces[p.innerPid]
		list := &memoryv1.Process{Pid: p.innerPid}
		for _, r := range p.regions {
			list.SearchedBounds = append(list.SearchedBounds, r.start, r.end)
		}
		var stored Extents
		for _, base := range slices.Sorted(maps.Keys(space)) {
			b := space[base]
			if b.seenIn != s.passes {
				continue
			}
			if b.changedIn > max(1, s.passes-busyPasses) {
				list.BusyAddresses, list.BusyLengths = append(list.BusyAddresses, base), append(list.BusyLengths, blockSize)
			}
			for first, count := range b.storedRuns {
				stored.Add(Extent{base + first*pageSize, count * pageSize, b.offsetOf(first)})
			}
		}
		for _, e := range stored {
			list.Addresses, list.Lengths, list.Offsets = append(list.Addresses, e.Address), append(list.Lengths, e.Length), append(list.Offsets, e.Offset)
		}
		index.Processes = append(index.Processes, list)
	}
	data, err := proto.Marshal(index)
	if err != nil {
		return err
	}
	return out.Put(frameIndex, 0, data)
}
