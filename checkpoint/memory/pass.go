package memory

import (
	"context"
	"fmt"
	"math/bits"

	"drover.dev/drover/checkpoint/state"
)

// pass is one look at all of a container's memory.
type pass struct {
	*Sender
	out *state.FrameWriter
	// final means that the processes are frozen, and nothing may be left out.
	final bool
	seen  twins
}

func (s *Sender) newPass(out *state.FrameWriter, final bool) *pass {
	s.passes, s.tally, s.reused = s.passes+1, Tally{Reused: s.reused}, 0
	return &pass{Sender: s, out: out, final: final, seen: twins{}}
}

func (s *pass) tolerates(err error) bool { return err != nil && !s.final && vanished(err) }

// run returns the processes that it has read, closed.
func (s *pass) run(ctx context.Context, pids []int) ([]*process, error) {
	var read []*process
	lineages := countLineages(pids)
	for _, pid := range pids {
		p, err := openProcess(pid)
		if s.tolerates(err) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("open the memory of process %d: %w", pid, err)
		}
		p.alone = lineages[p.lineage] == 1
		err = s.sendProcess(ctx, p)
		if p.close(); err != nil {
			return nil, fmt.Errorf("copy the memory of process %d: %w", pid, err)
		}
		read = append(read, p)
	}
	return read, nil
}

// job is a block to bring up to date.
type job struct {
	found residency
	block *block
	// clean pages are as the block describes them, and wanted ones are to be read.
	clean, wanted pageSet
	// earlier are the blocks at this address of the processes before.
	earlier []*block
}

func (s *pass) sendProcess(ctx context.Context, p *process) error {
	tracker := s.trackers.of(p, s.final)
	all, err := tracker.survey(p, s.entries, s.final)
	if s.tolerates(err) {
		return nil
	} else if err != nil {
		return err
	}
	unwatchable := !s.final && tracker != (blind{}) && p.usesDirectIO()

	// What a tracker says of a process's pages says nothing of those that an earlier one with its pid had.
	successor := s.holders[p.innerPid] != p.identity
	s.holders[p.innerPid] = p.identity

	var jobs []job
	for _, found := range all {
		if successor {
			found.unwritten = 0
		}
		if unwatchable {
			found.watched = 0
		}
		if next := s.plan(p, found); next.wanted|found.other != 0 {
			jobs = append(jobs, next)
		} else {
			next.block.live, next.block.watched = next.block.live&next.clean, found.watched
		}
	}
	readers := s.buffers.ForPass(s.final)
	if s.tally.Reused > 0 {
		readers = s.buffers // No link holds them back.
	}
	return readers.Each(ctx, len(jobs), func(i int, buffer []byte) error { return s.sendBlock(p, jobs[i], buffer) })
}

func (s *pass) plan(p *process, found residency) job {
	b, resident := s.block(p.innerPid, found.address), found.own|found.other
	next := job{found: found, block: b}
	if b.seenIn == s.passes-1 {
		next.clean = b.watched & found.unwritten
	}
	b.seenIn, b.watched, b.offered, b.twins = s.passes, 0, 0, nil
	if found.other != 0 {
		next.earlier = s.seen[found.address]
		s.seen[found.address] = append(next.earlier, b)
	}
	next.clean &^= b.orphans(next.clean, found.other, next.earlier)
	next.wanted = resident &^ next.clean
	if len(next.earlier) > 0 {
		s.tally.Inherited += (found.other & next.earlier[0].offered).bytes()
	}
	s.tally.Resident += resident.bytes()
	s.tally.Unwritten += next.clean.bytes()
	return next
}

func (s pageSet) bytes() int64 { return int64(bits.OnesCount64(uint64(s))) * int64(pageSize) }

func (s *pass) sendBlock(p *process, j job, buffer []byte) error {
	if err := p.read(j.found, j.wanted, buffer); s.tolerates(err) {
		return nil
	} else if err != nil {
		return err
	}
	for first, count := range s.compare(j, buffer).runs {
		if err := s.out.Put(framePages, j.block.offset+first*pageSize, buffer[first*pageSize:(first+count)*pageSize]); err != nil {
			return err
		}
	}
	return nil
}

// compare records the resident pages in the block, and returns those to send.
func (s *pass) compare(j job, buffer []byte) (changed pageSet) {
	b, wasLive := j.block, j.block.live
	b.live, b.watched = 0, j.found.watched
	for page := range uint64(pagesPerBlock) {
		bit := pageSet(1) << page
		if (j.clean|j.wanted)&bit == 0 {
			continue
		}
		hash := s.zeroHash
		if wasLive&bit != 0 {
			hash = b.hashes[page]
		}
		if j.wanted&bit != 0 {
			hash = s.key.Of(buffer[page*pageSize : (page+1)*pageSize])
		}
		if hash == s.zeroHash {
			continue
		}
		b.live |= bit
		if j.found.other&bit != 0 && b.share(page, hash, j.earlier) {
			if b.hashes[page] != hash {
				b.hashes[page], b.sent = hash, b.sent&^bit
			}
			continue
		}
		if b.sent&bit == 0 || b.hashes[page] != hash {
			b.hashes[page] = hash
			changed |= bit
		}
	}
	if b.sent |= changed; changed != 0 {
		b.changedIn = s.passes
	}
	return changed
}
