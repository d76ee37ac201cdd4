package memory

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"

	"drover.dev/drover/checkpoint/state"
)

// digest is the content of a frameDigest, whose offset is a block's address.
type digest struct {
	Pid int32
	Sum [sha256.Size]byte
}

var zeroPage = make([]byte, pageSize)

// sumOf is the SHA-256 of those of a block's pages that are not all zeros, each after its number.
func sumOf(block []byte, pages pageSet) (sum [sha256.Size]byte) {
	hash := sha256.New()
	for page := range uint64(pagesPerBlock) {
		if data := block[page*pageSize:][:pageSize]; pages&(1<<page) != 0 && !bytes.Equal(data, zeroPage) {
			hash.Write([]byte{byte(page)})
			hash.Write(data)
		}
	}
	hash.Sum(sum[:0])
	return sum
}

// sendDigests reads a frozen process afresh. It uses nothing that a tracker or a pass has noted.
func (s *Sender) sendDigests(ctx context.Context, out *state.FrameWriter, p *process) error {
	all, err := blind{}.survey(p, s.entries, true)
	if err != nil {
		return err
	}
	return s.buffers.Each(ctx, len(all), func(i int, buffer []byte) error {
		found := all[i]
		resident := found.own | found.other
		if err := p.read(found, resident, buffer); err != nil {
			return err
		}
		data, err := binary.Append(nil, binary.LittleEndian, digest{p.innerPid, sumOf(buffer, resident)})
		if err != nil {
			return err
		}
		return out.Put(frameDigest, found.address, data)
	})
}

// sendProof follows the index, and ends the pass.
func (s *Sender) sendProof(ctx context.Context, out *state.FrameWriter, pids []int) error {
	if err := out.Put(frameProof, 0, nil); err != nil {
		return err
	}
	for _, pid := range pids {
		p, err := openProcess(pid)
		if err == nil {
			err = s.sendDigests(ctx, out, p)
			p.close()
		}
		if err != nil {
			return fmt.Errorf("verify the memory of process %d: %w", pid, err)
		}
	}
	return out.Put(frameEnd, 0, nil)
}

// checkProof reads the rest of a pass, and compares its digests with what a restore would find in dir.
func checkProof(r io.Reader, dir string) error {
	image, err := Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = image.Pages.Close() }()

	buffer, proven := make([]byte, blockSize), map[int32]uint64{}
	for {
		header, err := state.ReadFrame(r)
		if err != nil {
			return err
		}
		if header.Kind == frameEnd {
			return image.holdsOnly(proven)
		}
		var want digest
		if header.Kind != frameDigest || int(header.Length) != binary.Size(want) || uint64(header.Offset) != blockOf(uint64(header.Offset)) {
			return fmt.Errorf("memory frame of kind %d, with %d bytes at %d, is no digest", header.Kind, header.Length, uint64(header.Offset))
		}
		if err := binary.Read(r, binary.LittleEndian, &want); err != nil {
			return fmt.Errorf("read a digest of memory: %w", err)
		}
		held, err := image.readBlock(want.Pid, uint64(header.Offset), buffer)
		if err != nil {
			return err
		}
		if sumOf(buffer, held) != want.Sum {
			return fmt.Errorf("the copy of process %d's memory differs from it between %#x and %#x", want.Pid, uint64(header.Offset), uint64(header.Offset)+blockSize)
		}
		proven[want.Pid] += uint64(held.bytes())
	}
}

// readBlock fills the pages of a block that the image has, and returns which those are.
func (i *Image) readBlock(pid int32, address uint64, block []byte) (held pageSet, err error) {
	extents := i.Processes[pid]
	for _, e := range extents[extents.FirstAfter(address):] {
		start, end := max(e.Address, address), min(e.End(), address+blockSize)
		if start >= end {
			break
		}
		if _, err := i.Pages.ReadAt(block[start-address:end-address], int64(e.Offset+start-e.Address)); err != nil {
			return 0, err
		}
		held |= (1<<((end-start)/pageSize) - 1) << ((start - address) / pageSize)
	}
	return held, nil
}

// holdsOnly fails if the image has more bytes of a process than were proven.
func (i *Image) holdsOnly(proven map[int32]uint64) error {
	for pid, extents := range i.Processes {
		var held uint64
		for _, e := range extents {
			held += e.Length
		}
		if held != proven[pid] {
			return fmt.Errorf("the copy of process %d's memory has %d bytes, of which the process has %d", pid, held, proven[pid])
		}
	}
	return nil
}
