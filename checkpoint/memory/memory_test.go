package memory

import (
	"bytes"
	"encoding/binary"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/state"
	memoryv1 "drover.dev/drover/proto/memory/v1"
)

// arena is a mapping of the test's own process, which stands in for a pod's.
type arena struct {
	t     *testing.T
	pages []byte
	dir   string
	*Sender
}

func newArena(t *testing.T, pages uint64) *arena {
	mapping, err := unix.Mmap(-1, 0, int(pages*pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapping) })
	return &arena{t, mapping, t.TempDir(), NewSender(Options{})}
}

func (a *arena) start() uint64 { return uint64(uintptr(unsafe.Pointer(&a.pages[0]))) }

// pass sends the arena alone, since the rest of this process does not stand still.
// It returns the bytes sent.
func (a *arena) pass(final bool) int {
	p, err := openProcess(os.Getpid())
	require.NoError(a.t, err)
	defer p.close()
	var regions []region
	for _, r := range p.regions {
		if r.start, r.end = max(r.start, a.start()), min(r.end, a.start()+uint64(len(a.pages))); r.start < r.end {
			regions = append(regions, r)
		}
	}
	p.regions = regions

	var stream bytes.Buffer
	out := &state.FrameWriter{W: &stream}
	require.NoError(a.t, a.newPass(out, final).sendProcess(a.t.Context(), p))
	sent := stream.Len()
	if final {
		require.NoError(a.t, a.sendIndex(out, []*process{{innerPid: p.innerPid}}))
	}
	require.NoError(a.t, out.Put(frameEnd, 0, nil))
	require.NoError(a.t, Receive(&stream, a.dir))
	return sent
}

func (a *arena) staged() []byte {
	image, err := Open(a.dir)
	require.NoError(a.t, err)
	defer func() { _ = image.Pages.Close() }()
	staged := make([]byte, len(a.pages))
	for _, extents := range image.Processes {
		for _, e := range extents {
			_, err := image.Pages.ReadAt(staged[e.Address-a.start():][:e.Length], int64(e.Offset))
			require.NoError(a.t, err)
		}
	}
	return staged
}

func TestTheStagedMemoryEqualsTheLastState(t *testing.T) {
	const pages = 300
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		a := newArena(t, pages)
		someRun := func() []byte {
			first := random.Uint64N(pages)
			return a.pages[first*pageSize : min(pages, first+1+random.Uint64N(80))*pageSize]
		}
		for range 1 + random.IntN(4) {
			a.pass(false)
			for range 12 {
				switch run := someRun(); random.IntN(4) {
				case 0:
					require.NoError(t, unix.Madvise(run, unix.MADV_DONTNEED))
				case 1:
					clear(run)
				case 2:
					run[random.IntN(len(run))]++
				default:
					_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(run)
				}
			}
		}
		want := bytes.Clone(a.pages)
		require.NoError(t, unix.Mprotect(someRun(), unix.PROT_NONE))
		a.pass(true)
		require.True(t, bytes.Equal(want, a.staged()), "seed %d", seed)
	}
}

func TestOnlyChangedPagesThatHoldSomethingAreSent(t *testing.T) {
	a := newArena(t, 256)
	frame := func(pages uint64) int { return binary.Size(state.Frame{}) + int(pages*pageSize) }
	clear(a.pages)
	a.pages[0] = 1
	assert.Equal(t, frame(1), a.pass(false))
	assert.Zero(t, a.pass(false))
	a.pages[200*pageSize+9] = 1
	assert.Equal(t, frame(1), a.pass(true))
}

func TestPrecopyPassesOverAProcessThatHasEnded(t *testing.T) {
	const noSuchPid = 1 << 30
	var stream bytes.Buffer
	require.NoError(t, NewSender(Options{}).Precopy(t.Context(), &stream, []int{noSuchPid}))
	require.NoError(t, Receive(&stream, t.TempDir()))
	assert.ErrorIs(t, NewSender(Options{}).Final(t.Context(), &stream, []int{noSuchPid}), fs.ErrNotExist)
}

func TestABadStreamIsRefused(t *testing.T) {
	for cause, header := range map[string]state.Frame{
		"version 2":     {Version: 2, Kind: frameEnd},
		"kind 9":        {Version: 1, Kind: 9},
		"out of bounds": {Version: 1, Kind: framePages, Length: 1 << 30},
		"at -1":         {Version: 1, Kind: framePages, Length: 1, Offset: -1},
		"read pages":    {Version: 1, Kind: framePages, Length: 4096},
		"read a frame":  {Version: 1, Kind: framePages},
	} {
		var stream bytes.Buffer
		require.NoError(t, binary.Write(&stream, binary.LittleEndian, header))
		assert.ErrorContains(t, Receive(&stream, t.TempDir()), cause)
	}
}

func TestAnIndexThatLeavesThePageFileIsRefused(t *testing.T) {
	for name, p := range map[string]*memoryv1.Process{
		"past the end": {Addresses: []uint64{0}, Lengths: []uint64{2 * pageSize}, Offsets: []uint64{pageSize}},
		"wrapping":     {Addresses: []uint64{-pageSize}, Lengths: []uint64{2 * pageSize}, Offsets: []uint64{0}},
		"overlapping":  {Addresses: []uint64{0, 0}, Lengths: []uint64{pageSize, pageSize}, Offsets: []uint64{0, 0}},
		"misaligned":   {Addresses: []uint64{1}, Lengths: []uint64{pageSize}, Offsets: []uint64{0}},
		"ragged":       {Addresses: []uint64{0}},
	} {
		dir := t.TempDir()
		index, err := proto.Marshal(&memoryv1.Index{Version: formatVersion, PageSize: uint32(pageSize), Processes: []*memoryv1.Process{p}})
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, indexFile), index, 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(dir, pagesFile), make([]byte, 2*pageSize), 0o600))
		_, err = Open(dir)
		assert.ErrorContains(t, err, "memory index of process", name)
	}
}
