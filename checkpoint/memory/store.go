package memory

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/state"
	memoryv1 "drover.dev/drover/proto/memory/v1"
)

// Receive applies one pass to the page file in dir. A pass that is cut short is
// an error.
func Receive(r io.Reader, dir string) error {
	return ReceiveNoting(r, dir, func(string, int64, int64) {})
}

// ReceiveNoting is Receive, and tells of each range of the page file before it is written.
func ReceiveNoting(r io.Reader, dir string, note func(path string, offset, length int64)) (err error) {
	pages, err := os.OpenFile(filepath.Join(dir, pagesFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pages.Close()) }()

	buffer := make([]byte, blockSize)
	for {
		header, err := state.ReadFrame(r)
		if err != nil {
			return err
		}
		switch length := uint64(header.Length); {
		case header.Kind == frameEnd:
			return nil
		case header.Kind == frameProof:
			return checkProof(r, dir)
		case header.Kind == framePages && length <= blockSize && uint64(header.Offset) <= math.MaxInt64-length:
			if _, err := io.ReadFull(r, buffer[:length]); err != nil {
				return fmt.Errorf("read pages: %w", err)
			}
			note(pages.Name(), header.Offset, int64(length))
			if _, err := pages.WriteAt(buffer[:length], header.Offset); err != nil {
				return err
			}
		case header.Kind == frameIndex && length <= maxIndexBytes:
			index := make([]byte, length)
			if _, err := io.ReadFull(r, index); err != nil {
				return fmt.Errorf("read the memory index: %w", err)
			}
			if err := os.WriteFile(filepath.Join(dir, indexFile), index, 0o600); err != nil {
				return err
			}
		default:
			return header.OutOfBounds()
		}
	}
}

// Image is a container's staged memory.
type Image struct {
	// Pages stays readable after the folder is removed.
	Pages *os.File
	// Processes holds each process's extents in rising order, by its pid inside
	// the container.
	Processes map[int32]Extents
	// Busy holds the addresses that each process wrote last, as a hint. Their offsets mean nothing.
	Busy map[int32][]Extent
	// Searched holds the mappings that the source looked through, if it said so. Their offsets mean nothing.
	Searched map[int32][]Extent
}

// Open reads and checks the memory in dir. The error is fs.ErrNotExist if no
// final pass has arrived there.
func Open(dir string) (*Image, error) { return open(dir, indexFile) }

func open(dir, indexName string) (*Image, error) {
	data, err := os.ReadFile(filepath.Join(dir, indexName))
	if err != nil {
		return nil, err
	}
	var index memoryv1.Index
	if err := proto.Unmarshal(data, &index); err != nil {
		return nil, fmt.Errorf("read the memory index: %w", err)
	}
	if index.GetVersion() != formatVersion || uint64(index.GetPageSize()) != pageSize {
		return nil, fmt.Errorf("memory index has version %d and page size %d, want %d and %d",
			index.GetVersion(), index.GetPageSize(), formatVersion, pageSize)
	}
	info, err := os.Stat(filepath.Join(dir, pagesFile))
	if err != nil {
		return nil, err
	}
	image := &Image{Processes: map[int32]Extents{}, Busy: map[int32][]Extent{}, Searched: map[int32][]Extent{}}
	for _, p := range index.GetProcesses() {
		if image.Processes[p.GetPid()], err = extentsOf(p, uint64(info.Size())); err != nil {
			return nil, fmt.Errorf("memory index of process %d: %w", p.GetPid(), err)
		}
		if !slices.IsSorted(p.SearchedBounds) || len(p.SearchedBounds)%2 != 0 {
			return nil, fmt.Errorf("memory index of process %d: its mappings are out of order", p.GetPid())
		}
		for bounds := range slices.Chunk(p.SearchedBounds, 2) {
			image.Searched[p.GetPid()] = append(image.Searched[p.GetPid()], Extent{Address: bounds[0], Length: bounds[1] - bounds[0]})
		}
		for i := range min(len(p.BusyAddresses), len(p.BusyLengths)) {
			if e := (Extent{Address: p.BusyAddresses[i], Length: p.BusyLengths[i]}); (e.Address|e.Length)%pageSize == 0 && e.Address < e.End() {
				image.Busy[p.GetPid()] = append(image.Busy[p.GetPid()], e)
			}
		}
	}
	if image.Pages, err = os.Open(filepath.Join(dir, pagesFile)); err != nil {
		return nil, err
	}
	return image, nil
}

func extentsOf(p *memoryv1.Process, fileSize uint64) ([]Extent, error) {
	if len(p.Lengths) != len(p.Addresses) || len(p.Offsets) != len(p.Addresses) {
		return nil, errors.New("its lists differ in length")
	}
	extents := make([]Extent, len(p.Addresses))
	var floor uint64
	for i := range extents {
		e := Extent{p.Addresses[i], p.Lengths[i], p.Offsets[i]}
		if (e.Address|e.Length|e.Offset)%pageSize != 0 || e.Address < floor || e.End() <= e.Address ||
			e.Offset > fileSize || e.Length > fileSize-e.Offset {
			return nil, fmt.Errorf("extent %#x+%#x at %d is misaligned, out of order or outside the page file", e.Address, e.Length, e.Offset)
		}
		extents[i], floor = e, e.End()
	}
	return extents, nil
}
