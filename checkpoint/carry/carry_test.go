package carry

import (
	"encoding/gob"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/reach"
)

func TestAnAffinityFitsTheTarget(t *testing.T) {
	four := cpus{4, []int{0, 1, 2, 3}}
	for name, c := range map[string]struct {
		origin, target         cpus
		pinned, usable, fitted []int
	}{
		"alike":      {four, four, []int{1, 3}, four.Allowed, []int{1, 3}},
		"more":       {four, cpus{8, []int{0, 1, 2, 3, 4, 5, 6, 7}}, []int{3}, four.Allowed, []int{3}},
		"fewer":      {four, cpus{2, []int{0, 1}}, []int{1, 3}, []int{0, 1}, []int{1}},
		"exclusive":  {cpus{16, []int{4, 5}}, cpus{16, []int{8, 9}}, []int{5}, []int{8, 9}, []int{9}},
		"overlapped": {cpus{16, []int{4, 5}}, cpus{32, []int{5, 6, 20}}, []int{5}, []int{5, 6}, []int{6}},
	} {
		usable, err := c.origin.usableOn(c.target)
		require.NoError(t, err, name)
		assert.Equal(t, c.usable, usable, name)
		assert.Equal(t, c.fitted, c.origin.fit(c.pinned, usable), name)
	}
	_, err := four.usableOn(cpus{8, []int{6, 7}})
	assert.ErrorContains(t, err, "is given the CPUs 6-7, and its programs know only of the first 4")
}

func TestThreadsStayWithinTheCPUsOfASmallerOrigin(t *testing.T) {
	here, err := cpusOf(os.Getpid())
	require.NoError(t, err)
	if len(here.Allowed) < 2 {
		t.Skip("NOT TESTED: it needs two CPUs")
	}
	sleeper := exec.CommandContext(t.Context(), "sleep", "999")
	require.NoError(t, sleeper.Start())
	first := here.Allowed[:1]

	require.NoError(t, setThreads(reach.Container{1: sleeper.Process.Pid}, cpus{first[0] + 1, first}, nil))

	pinned, err := here.pinning(sleeper.Process.Pid)
	require.NoError(t, err)
	assert.Equal(t, first, pinned)
}

func TestMemoryPoliciesAreReadAsTheKernelShowsThem(t *testing.T) {
	for shown, want := range map[string][2]uint64{
		"bind:0-1,5": {2, 0b100011}, "local": {4, 0}, "prefer (many)=static:2": {5 | 1<<15, 4},
		"weighted interleave:0": {6, 1}, "bind=relative|balancing:1": {2 | 1<<14 | 1<<13, 2},
	} {
		start, p := parsePolicyLine(fmt.Sprintf("7f00 %s anon=1 N0=1\n", shown))
		mode, nodes, err := p.parse()
		require.NoError(t, err, shown)
		assert.Equal(t, [3]uint64{0x7f00, want[0], want[1]}, [3]uint64{start, mode, nodes[0]}, shown)
	}
	_, usual := parsePolicyLine("400000 default file=/bin/sh\n")
	assert.Empty(t, usual)
	_, _, err := policy("novel:1").parse()
	assert.ErrorContains(t, err, `"novel:1" is no known memory policy`)
}

func TestACheckpointWithoutNotesIsRestoredAsItIs(t *testing.T) {
	target, err := Prepare(image.Dir(t.TempDir()))
	require.NoError(t, err)
	assert.NoError(t, target.Complete(t.Context(), "no cgroup"))
}

func TestNotesThatCannotBeReadAreRefused(t *testing.T) {
	images := image.Dir(t.TempDir())
	file, err := os.Create(notesFile(images))
	require.NoError(t, err)
	_, err = Prepare(images)
	require.ErrorContains(t, err, "read the notes on carried state")

	require.NoError(t, gob.NewEncoder(file).Encode(notes{Version: notesVersion + 1}))
	require.NoError(t, file.Close())
	_, err = Prepare(images)
	assert.ErrorContains(t, err, "have version 3, and this node reads version 2")
}

func TestWhatRunsBesideARestoreTakesTheWidestGap(t *testing.T) {
	assert.Equal(t, 14, beforeWidestGap([]int{1, 7, 14, 13, 7}))
	assert.Equal(t, 310, beforeWidestGap([]int{1, 32000, 7, 310, 32760, 4000000}), "after the counter has started over")
}

func TestAProgramKnowsOnlyTheCPUsOfItsFirstMachine(t *testing.T) {
	s := NewSource(criu.Dir(t.TempDir()), 1)
	require.NoError(t, s.listThreads(reach.Container{1: os.Getpid()}, nil))
	assert.Equal(t, 1, s.notes.CPUs.Limit)
}
