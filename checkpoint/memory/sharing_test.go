package memory

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/state"
)

// family copies a subject and the children that it forks, the subject first.
type family struct {
	*copier
	members []*subject
}

func newFamily(t *testing.T, way Tracking) *family {
	c := newCopier(t, Options{Tracking: way})
	return &family{c, []*subject{c.subject}}
}

func (f *family) fork() {
	pid, err := strconv.Atoi(f.ask("fork 0 0 0"))
	require.NoError(f.t, err)
	f.members = append(f.members, &subject{t: f.t, pid: pid})
}

func (f *family) write(member int, page uint64, data []byte) {
	mem, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", f.members[member].pid), os.O_WRONLY, 0)
	require.NoError(f.t, err)
	defer func() { _ = mem.Close() }()
	_, err = mem.WriteAt(data, int64(fieldStart+page*pageSize))
	require.NoError(f.t, err)
}

func (f *family) pass(final bool) Tally {
	var stream bytes.Buffer
	var read []*process
	out := &state.FrameWriter{W: &stream}
	pass := f.newPass(out, final)
	for _, member := range f.members {
		p := f.openField(member.pid)
		defer p.close()
		require.NoError(f.t, pass.sendProcess(f.t.Context(), p))
		read = append(read, p)
	}
	require.NoError(f.t, f.sendIndex(out, read))
	require.NoError(f.t, out.Put(frameEnd, 0, nil))
	require.NoError(f.t, Receive(&stream, f.dir))
	return f.Tally()
}

func TestPagesThatAChildStillSharesAreNotReadAgain(t *testing.T) {
	forEachTracking(t, func(t *testing.T, way Tracking) {
		f := newFamily(t, way)
		f.fork()
		f.pass(false)

		last := f.pass(true)

		assert.EqualValues(t, fieldBytes, last.Inherited)
		assert.Equal(t, way == Userfaultfd, last.Unwritten == last.Resident, "%+v", last)
		staged := f.image().Processes
		assert.Equal(t, staged[int32(f.pid)], staged[int32(f.members[1].pid)])
	})
}

func TestEachOfAFamilyGetsItsOwnMemory(t *testing.T) {
	const pages = 3 * pagesPerBlock
	forEachTracking(t, func(t *testing.T, way Tracking) {
		for seed := range uint64(6) {
			random, f := rand.New(rand.NewPCG(seed, 0)), newFamily(t, way)
			for range 2 + random.IntN(4) {
				if len(f.members) < 3 {
					f.fork()
				}
				f.pass(false)
				// With few contents, pages often come to be equal without being shared, and return to what was sent.
				for range 30 {
					f.write(random.IntN(len(f.members)), random.Uint64N(pages), bytes.Repeat([]byte{byte(random.IntN(3))}, int(pageSize)*(1+random.IntN(8))))
				}
				f.do("discard", random.Uint64N(pages)*pageSize, 0, 8*pageSize)
			}
			f.pass(true)
			for i, member := range f.members {
				f.requireSameAs(member, "seed %d, member %d", seed, i)
			}
		}
	})
}
