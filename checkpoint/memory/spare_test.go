package memory

import (
	"bytes"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/state"
)

// moveAgain has a new Sender go on with what the last one has staged.
func (c *copier) moveAgain(way Tracking) {
	c.Close()
	first, aside := c.t.TempDir(), c.t.TempDir()
	require.NoError(c.t, os.Rename(c.dir, filepath.Join(first, "main")))
	require.NoError(c.t, SetAside(first, aside))
	c.dir, c.Sender = filepath.Join(aside, "main"), NewSender(Options{Tracking: way})
	c.t.Cleanup(c.Close)
	_, err := Open(c.dir)
	require.ErrorIs(c.t, err, fs.ErrNotExist, "nothing is restored from a spare")
	require.NoError(c.t, c.Reuse(c.t.Context(), c.dir))
}

func TestOnlyWhatASpareLacksIsSent(t *testing.T) {
	c := newCopier(t, Options{})
	c.pass(true)
	c.do("write", 70*pageSize, 0, 3*pageSize)
	c.moveAgain(Hashing)

	var stream bytes.Buffer
	p := c.openField(c.pid)
	defer p.close()
	require.NoError(t, c.newPass(&state.FrameWriter{W: &stream}, false).sendProcess(t.Context(), p))

	assert.EqualValues(t, 3, uint64(stream.Len())/pageSize)
	assert.EqualValues(t, fieldBytes, c.Tally().Reused)
}

func TestAFamilyGetsItsOwnMemoryWhateverASpareHolds(t *testing.T) {
	const pages = 3 * pagesPerBlock
	forEachTracking(t, func(t *testing.T, way Tracking) {
		for seed := range uint64(4) {
			random, f := rand.New(rand.NewPCG(seed, 0)), newFamily(t, way)
			for move := range 3 {
				if move > 0 {
					spare, err := os.OpenFile(filepath.Join(f.dir, pagesFile), os.O_WRONLY, 0)
					require.NoError(t, err)
					_, err = spare.WriteAt([]byte("decayed"), int64(random.Uint64N(pages)*pageSize))
					require.NoError(t, err)
					require.NoError(t, spare.Close())
					f.moveAgain(way)
				}
				for round := range 1 + random.IntN(5) {
					if len(f.members) < 4 && round == 0 {
						f.fork()
					}
					for range 20 {
						f.write(random.IntN(len(f.members)), random.Uint64N(pages), bytes.Repeat([]byte{byte(random.IntN(3))}, int(pageSize)*(1+random.IntN(8))))
					}
					f.do("discard", random.Uint64N(pages)*pageSize, 0, 2*blockSize)
					f.pass(false)
				}
				f.pass(true)
				for i, member := range f.members {
					f.requireSameAs(member, "seed %d, move %d, member %d", seed, move, i)
				}
			}
		}
	})
}
