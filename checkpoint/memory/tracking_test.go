package memory

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/state"
)

// copier copies the field of a subject, and none of its runtime's memory, which does not stand still.
type copier struct {
	*subject
	*Sender
	dir string
}

func newCopier(t *testing.T, options Options) *copier {
	c := &copier{startSubject(t), NewSender(options), t.TempDir()}
	t.Cleanup(c.Close)
	return c
}

func (c *copier) openField(pid int) *process {
	p, err := openProcess(pid)
	require.NoError(c.t, err)
	p.regions = slices.DeleteFunc(p.regions, func(r region) bool { return r.start < fieldStart || r.end > fieldStart+fieldBytes })
	return p
}

func (c *copier) tryPass(final bool) error {
	p := c.openField(c.pid)
	defer p.close()
	var stream bytes.Buffer
	out := &state.FrameWriter{W: &stream}
	if err := c.newPass(out, final).sendProcess(c.t.Context(), p); err != nil {
		return err
	}
	require.NoError(c.t, c.sendIndex(out, []*process{{innerPid: p.innerPid}}))
	if final {
		require.NoError(c.t, out.Put(frameProof, 0, nil))
		require.NoError(c.t, c.sendDigests(c.t.Context(), out, p))
	}
	require.NoError(c.t, out.Put(frameEnd, 0, nil))
	return Receive(&stream, c.dir)
}

func (c *copier) pass(final bool) Tally {
	require.NoError(c.t, c.tryPass(final))
	return c.Tally()
}

func (c *copier) image() *Image {
	image, err := Open(c.dir)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = image.Pages.Close() })
	return image
}

func (c *copier) requireSame(story ...any) { c.requireSameAs(c.subject, story...) }

func (c *copier) requireSameAs(s *subject, story ...any) {
	image, staged := c.image(), make([]byte, fieldBytes)
	for _, e := range image.Processes[int32(s.pid)] {
		_, err := image.Pages.ReadAt(staged[e.Address-fieldStart:][:e.Length], int64(e.Offset))
		require.NoError(c.t, err)
	}
	require.True(c.t, bytes.Equal(s.field(), staged), story...)
}

// forEachTracking is the contract suite's frame: every way passes the same tests.
func forEachTracking(t *testing.T, test func(*testing.T, Tracking)) {
	for _, way := range []Tracking{Userfaultfd, SoftDirty, Hashing} {
		t.Run(string(way), func(t *testing.T) {
			if !slices.Contains(Trackings(), way) || way != Hashing && os.Geteuid() != 0 {
				t.Skip("NOT TESTED: it needs root, and a kernel that has it")
			}
			test(t, way)
		})
	}
}

func TestEveryTrackingNoticesEveryChange(t *testing.T) {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(changes)), func(name string) bool { return name == "open-direct" || name == "mremap-all" })
	forEachTracking(t, func(t *testing.T, way Tracking) {
		for seed := range uint64(8) {
			random, c := rand.New(rand.NewPCG(seed, 0)), newCopier(t, Options{Tracking: way})
			pages := fieldBytes / pageSize
			for range 1 + random.IntN(4) {
				c.pass(false)
				for _, i := range random.Perm(len(names)) {
					length := 1 + random.Uint64N(pages/16)
					if names[i] == "huge" {
						length = pages - 1
					}
					c.do(names[i], random.Uint64N(pages-length)*pageSize, random.Uint64N(pages-length)*pageSize, length*pageSize)
				}
			}
			c.pass(true)
			c.requireSame("seed %d", seed)
		}
	})
}

func TestEveryTrackingNoticesThatWholePageTablesHaveMoved(t *testing.T) {
	forEachTracking(t, func(t *testing.T, way Tracking) {
		c := newCopier(t, Options{Tracking: way})
		c.do("small-pages", 0, 0, fieldBytes)
		c.pass(false)
		c.pass(false)
		c.do("mremap-all", 0, fieldBytes/2, fieldBytes/2)
		c.pass(true)
		c.requireSame()
	})
}

func TestOnlyWrittenPagesAreReadAgain(t *testing.T) {
	forEachTracking(t, func(t *testing.T, way Tracking) {
		c := newCopier(t, Options{Tracking: way})
		descriptors := func() int {
			open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", c.pid))
			require.NoError(t, err)
			return len(open)
		}
		before := descriptors()
		assert.Equal(t, Tally{Resident: fieldBytes}, c.pass(false))
		assert.Equal(t, before, descriptors())

		c.do("write", 3*blockSize, 0, 2*pageSize)
		read := fieldBytes - c.pass(true).Unwritten
		switch way {
		case Userfaultfd:
			assert.EqualValues(t, 2*pageSize, read)
		case SoftDirty: // A huge page has one bit.
			assert.Contains(t, []int64{2 * int64(pageSize), 2 << 20}, read)
		case Hashing:
			assert.EqualValues(t, fieldBytes, read)
		}
		c.requireSame()
		assert.Equal(t, [][]Extent{{{Address: fieldStart + 3*blockSize, Length: blockSize}}}, slices.Collect(maps.Values(c.image().Busy)))
	})
}

// mremap refuses a range of several mappings.
func TestTrackingDoesNotDivideAMappingThatHasJustGrown(t *testing.T) {
	forEachTracking(t, func(t *testing.T, way Tracking) {
		c, field := newCopier(t, Options{Tracking: way}), region{start: fieldStart, end: fieldStart + fieldBytes, readable: true}
		p, err := openProcess(c.pid)
		require.NoError(t, err)
		defer p.close()
		require.Contains(t, p.regions, field)
		p.regions = []region{{start: field.start, end: field.end - pageSize, readable: true}}
		require.NoError(t, c.newPass(&state.FrameWriter{W: io.Discard}, false).sendProcess(t.Context(), p))

		regions, err := regionsOf(c.pid)
		require.NoError(t, err)
		assert.Contains(t, regions, field)
		assert.Equal(t, way == Userfaultfd, p.isRegistered(field.end-pageSize))
	})
}

func TestAProcessThatUsesDirectIOIsHashed(t *testing.T) {
	forEachTracking(t, func(t *testing.T, way Tracking) {
		c := newCopier(t, Options{Tracking: way})
		if answer := c.ask("open-direct 0 0 0"); answer != "<nil>" {
			t.Skip("NOT TESTED: this file system has no direct I/O: ", answer)
		}
		c.pass(false)
		assert.Zero(t, c.pass(true).Unwritten)
	})
}

// gullible calls every page unwritten.
type gullible struct{ blind }

func (g gullible) survey(p *process, entries []byte, final bool) ([]residency, error) {
	all, err := g.blind.survey(p, entries, final)
	for i := range all {
		all[i].unwritten, all[i].watched = all[i].own, all[i].own
	}
	return all, err
}

// A forked child inherits soft-dirty bits that are clear.
func TestAProcessWithAnEarlierOnesPidIsReadWhole(t *testing.T) {
	c := newCopier(t, Options{})
	earlier, later := c.openField(c.pid), c.openField(startSubject(t).pid)
	defer earlier.close()
	defer later.close()
	later.innerPid = earlier.innerPid
	for _, p := range []*process{earlier, later} {
		c.trackers.attached[p.identity] = gullible{}
		require.NoError(t, c.newPass(&state.FrameWriter{W: io.Discard}, false).sendProcess(t.Context(), p))
		assert.Zero(t, c.Tally().Unwritten)
	}
}

func TestVerifyingCatchesATrackerThatMissesAWrite(t *testing.T) {
	c := newCopier(t, Options{})
	p, err := openProcess(c.pid)
	require.NoError(t, err)
	p.close()
	c.trackers.attached[p.identity] = gullible{}
	c.pass(false)
	c.pass(true)
	c.do("poke", 0, 0, pageSize)
	assert.ErrorContains(t, c.tryPass(true), fmt.Sprintf("differs from it between %#x", fieldStart))
}

func TestVerifyingCatchesACopyThatFingerprintsCallRight(t *testing.T) {
	c := newCopier(t, Options{})
	c.pass(true)
	pages, err := os.OpenFile(filepath.Join(c.dir, pagesFile), os.O_WRONLY, 0)
	require.NoError(t, err)
	defer func() { _ = pages.Close() }()
	_, err = pages.WriteAt([]byte("damage"), int64(2*blockSize))
	require.NoError(t, err)
	assert.ErrorContains(t, c.tryPass(true), fmt.Sprintf("differs from it between %#x", fieldStart+2*blockSize))
}

func TestVerifyingCatchesPagesThatTheProcessDoesNotHave(t *testing.T) {
	c := newCopier(t, Options{})
	c.pass(true)
	var stream bytes.Buffer
	require.NoError(t, (&state.FrameWriter{W: &stream}).Put(frameEnd, 0, nil))
	assert.ErrorContains(t, checkProof(&stream, c.dir), "of which the process has 0")
}
