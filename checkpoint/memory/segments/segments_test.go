package segments

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/state"
)

// The test's own process is the container.
var self = Processes{Own: []int{os.Getpid()}}

func mapShared(t *testing.T, fd, size, flags int) []byte {
	t.Helper()
	memory, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory
}

func mapAnonymous(t *testing.T, size int) []byte {
	t.Helper()
	return mapShared(t, -1, size, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
}

type link struct {
	t        *testing.T
	dir      string
	sender   *Sender
	receiver *Receiver
}

func newLink(t *testing.T) link {
	l := link{t: t, dir: t.TempDir(), sender: NewSender()}
	l.receiver = NewReceiver(l.dir)
	t.Cleanup(func() { l.sender.Close(); assert.NoError(t, l.receiver.Close()) })
	return l
}

// pass returns the length of its stream.
func (l link) pass() int {
	l.t.Helper()
	var stream bytes.Buffer
	require.NoError(l.t, l.sender.Final(l.t.Context(), &stream))
	length := stream.Len()
	require.NoError(l.t, l.receiver.Receive(&stream))
	return length
}

// arrived returns the segments as a shim would find them, and the memory that they take.
func (l link) arrived() (contents [][]byte, allocated int64) {
	l.t.Helper()
	require.NoError(l.t, Open(l.dir, func(_ string, fd int) error {
		var stat unix.Stat_t
		require.NoError(l.t, unix.Fstat(fd, &stat))
		content := make([]byte, stat.Size)
		_, err := unix.Pread(fd, content, 0)
		contents, allocated = append(contents, content), allocated+stat.Blocks*512
		return err
	}))
	return contents, allocated
}

func TestEachPassLeavesAnExactCopy(t *testing.T) {
	pages := 10*pagesPerBlock + 3
	for seed := range uint64(10) {
		t.Run("", func(t *testing.T) {
			random, l := rand.New(rand.NewPCG(seed, 0)), newLink(t)
			memory := mapAnonymous(t, pages*int(pageSize))
			require.Len(t, l.sender.Survey(self), 1)
			for range 6 {
				for range random.IntN(8) {
					first := random.IntN(pages)
					run := memory[first*int(pageSize) : min(pages, first+1+random.IntN(100))*int(pageSize)]
					switch random.IntN(4) {
					case 0:
						require.NoError(t, unix.Madvise(run, unix.MADV_REMOVE))
					case 1:
						clear(run)
					case 2:
						run[random.IntN(len(run))]++
					default:
						copy(run, bytes.Repeat([]byte{byte(random.Uint32())}, len(run)))
					}
				}
				l.pass()
				contents, _ := l.arrived()
				require.Len(t, contents, 1)
				require.True(t, bytes.Equal(memory, contents[0]), "seed %d", seed)
			}
		})
	}
}

func TestOnlyChangedPagesAreSentAndZerosTakeNoMemory(t *testing.T) {
	l, memory := newLink(t), mapAnonymous(t, 64<<20)
	memory[0], memory[32<<20] = 1, 1
	clear(memory[1<<20 : 8<<20])
	l.sender.Survey(self)
	l.pass()

	memory[0], memory[32<<20] = 2, 0
	assert.Less(t, l.pass(), int(pageSize)+200)
	_, allocated := l.arrived()
	assert.Equal(t, pageSize, allocated)
}

func TestWhatIsUsedOtherThanByASharedMappingIsLeftToCRIU(t *testing.T) {
	memfd := func(t *testing.T, size int64) *os.File {
		fd, err := unix.MemfdCreate("subject", unix.MFD_CLOEXEC)
		require.NoError(t, err)
		file := os.NewFile(uintptr(fd), "subject")
		t.Cleanup(func() { _ = file.Close() })
		require.NoError(t, file.Truncate(size))
		mapShared(t, fd, int(size), unix.MAP_SHARED)
		return file
	}
	for name, c := range map[string]struct {
		arrange   func(*testing.T)
		processes Processes
		taken     int
	}{
		"only mapped":          {func(t *testing.T) { _ = memfd(t, smallest).Close() }, self, 1},
		"small":                {func(t *testing.T) { _ = memfd(t, smallest-pageSize).Close() }, self, 0},
		"ending within a page": {func(t *testing.T) { _ = memfd(t, smallest+1).Close() }, self, 0},
		"open":                 {func(t *testing.T) { memfd(t, smallest) }, self, 0},
		"in another container": {func(t *testing.T) { mapAnonymous(t, smallest) }, Processes{self.Own, self.Own}, 0},
		"mapped privately too": {func(t *testing.T) {
			file := memfd(t, smallest)
			mapShared(t, int(file.Fd()), smallest, unix.MAP_PRIVATE)
			_ = file.Close()
		}, self, 0},
	} {
		t.Run(name, func(t *testing.T) {
			c.arrange(t)
			assert.Len(t, newLink(t).sender.Survey(c.processes), c.taken)
		})
	}
}

func TestASegmentThatIsGivenUpIsDropped(t *testing.T) {
	l := newLink(t)
	mapAnonymous(t, smallest)[0] = 1
	l.sender.Survey(self)
	l.pass()

	l.sender.Keep(nil)
	l.sender.TakeNoMore()
	mapAnonymous(t, smallest)[0] = 1
	assert.Empty(t, l.sender.Survey(self))
	l.pass()
	contents, _ := l.arrived()
	assert.Empty(t, contents)
}

func stream(frames ...state.Frame) []byte {
	var data []byte
	for _, f := range frames {
		f.Version = state.FrameVersion
		data, _ = binary.Append(data, binary.LittleEndian, f)
		if f.Kind != frameHole {
			data = append(data, bytes.Repeat([]byte{'x'}, int(f.Length))...)
		}
	}
	return data
}

var (
	announced = state.Frame{Kind: frameSegment, Object: 1, Offset: 4096, Length: 1}
	ended     = state.Frame{Kind: frameEnd}
)

func TestABadStreamIsRefused(t *testing.T) {
	for name, frames := range map[string][]state.Frame{
		"past the end":     {announced, {Kind: framePages, Object: 1, Offset: 1, Length: 4096}, ended},
		"before the start": {announced, {Kind: frameHole, Object: 1, Offset: -1, Length: 1}, ended},
		"of no segment":    {announced, {Kind: framePages, Object: 2, Length: 1}, ended},
		"a long name":      {{Kind: frameSegment, Length: maxName + 1}, ended},
	} {
		assert.ErrorContains(t, newLink(t).receiver.Receive(bytes.NewReader(stream(frames...))), "out of bounds", name)
	}
	assert.ErrorIs(t, newLink(t).receiver.Receive(bytes.NewReader(stream(announced))), io.EOF)
}

func FuzzReceive(f *testing.F) {
	f.Add(stream(announced, state.Frame{Kind: framePages, Object: 1, Length: 8}, state.Frame{Kind: frameHole, Object: 1, Length: 4096}, ended))
	f.Fuzz(func(t *testing.T, data []byte) {
		receiver := newLink(t).receiver
		_ = receiver.Receive(bytes.NewReader(data))
		assert.LessOrEqual(t, len(receiver.segments), maxSegments)
	})
}

func TestVerifyingCatchesACopyThatFingerprintsCallRight(t *testing.T) {
	l := newLink(t)
	l.sender.Verify = true
	memory := mapAnonymous(t, 2*smallest)
	memory[0], memory[smallest+1] = 1, 2
	require.Len(t, l.sender.Survey(self), 1)
	l.pass()
	memory[0] = 0
	l.pass()

	require.NoError(t, Open(l.dir, func(_ string, fd int) error {
		_, err := unix.Pwrite(fd, []byte{3}, smallest/2)
		return err
	}))
	var stream bytes.Buffer
	require.NoError(t, l.sender.Final(t.Context(), &stream))
	assert.ErrorContains(t, l.receiver.Receive(&stream), "the copy differs")
}

func TestNeitherSideKeepsASegmentThatTheProgramHasFreed(t *testing.T) {
	const size = 1 << 20
	l := newLink(t)
	first := mapAnonymous(t, size)
	first[0] = 1
	l.sender.Survey(self)
	l.pass()
	l.sender.LetGo()
	for _, name := range proc.Descriptors(os.Getpid()) {
		assert.NotEqual(t, "/dev/zero (deleted)", name)
	}

	require.NoError(t, unix.Munmap(first))
	mapAnonymous(t, size)[0] = 2
	l.receiver.Allocate = func(int, int64, int64) error {
		assert.Len(t, l.receiver.segments, 1)
		return nil
	}
	l.sender.Survey(self)
	l.pass()

	contents, _ := l.arrived()
	require.Len(t, contents, 1)
	assert.EqualValues(t, 2, contents[0][0])
}
