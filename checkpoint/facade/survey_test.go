package facade

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

func TestASurveyLeavesOutWhatIsOpenedAfterItsList(t *testing.T) {
	own, err := os.Create(filepath.Join(t.TempDir(), "the program's"))
	require.NoError(t, err)
	listed, err := proc.TablesOf([]int{os.Getpid()})
	require.NoError(t, err)
	// The list has the descriptor that it was read with, so this one is far above.
	later, err := os.Create(filepath.Join(t.TempDir(), "the dump's"))
	require.NoError(t, err)
	high, err := unix.FcntlInt(later.Fd(), unix.F_DUPFD_CLOEXEC, 500)
	require.NoError(t, errors.Join(err, later.Close()))

	survey, err := Take("", listed)

	require.NoError(t, err)
	defer survey.Close()
	notes := func(fd int) bool {
		return slices.ContainsFunc(survey.notes.Files, func(f heldFile) bool { return !f.Holding.Mapped && f.Holding.Fd == fd })
	}
	assert.True(t, notes(int(own.Fd())))
	assert.False(t, notes(high))
}
