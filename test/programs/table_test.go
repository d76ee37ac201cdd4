package programs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

const (
	programsPage = "../../docs/reference/programs.md"
	tableBegin   = "<!-- begin results: written by make test-programs and make test-vm -->\n"
	tableHead    = "| Program | Debian version | Load | What is checked | Lane | Result |\n|---|---|---|---|---|---|\n"
	tableEnd     = "<!-- end results -->\n"
)

// lane is where a program was moved.
type lane string

const (
	laneHost   lane = "Host"
	laneAsRoot lane = "Host, as root"
	laneVM     lane = "VM"
)

// beginLane tells where the nodes are, and has the table printed when the test ends.
func beginLane(t *testing.T) lane {
	programsRoot(t)
	t.Cleanup(func() {
		_, rows, _ := readTable(t)
		fmt.Print("\n", tableHead, strings.Join(rows, ""), "\n")
	})
	const bootID = "/proc/sys/kernel/random/boot_id"
	own, err := os.ReadFile(bootID)
	require.NoError(t, err)
	if On(t, Node1, "cat "+bootID) != strings.TrimSpace(string(own)) {
		return laneVM
	}
	return laneHost
}

func readTable(t *testing.T) (before string, rows []string, after string) {
	page, err := os.ReadFile(programsPage)
	require.NoError(t, err)
	before, rest, hasBegin := strings.Cut(string(page), tableBegin+tableHead)
	table, after, hasEnd := strings.Cut(rest, tableEnd)
	require.True(t, hasBegin && hasEnd, "%s has no table of results", programsPage)
	return before, slices.Collect(strings.Lines(table)), after
}

var writingTable sync.Mutex

// recordOutcome replaces the row of a program in one lane, and keeps all others.
func recordOutcome(t *testing.T, p program, lane lane) {
	version, err := cluster.Output(exec.Command("dpkg-query", "--admindir", filepath.Join(programsRoot(t), "var/lib/dpkg"),
		"--show", "--showformat=${source:Upstream-Version}", p.debianPackage))
	require.NoError(t, err)
	result := "Moved live twice"
	if t.Failed() {
		result = "**Failed**"
	}
	writingTable.Lock()
	defer writingTable.Unlock()
	before, rows, after := readTable(t)
	rows = slices.DeleteFunc(rows, func(row string) bool {
		return strings.HasPrefix(row, "| "+p.name+" |") && strings.Contains(row, "| "+string(lane)+" |")
	})
	rows = append(rows, "| "+strings.Join([]string{p.name, version, p.load, p.checked, string(lane), result}, " | ")+" |\n")
	slices.SortFunc(rows, func(a, b string) int { return strings.Compare(strings.ToLower(a), strings.ToLower(b)) })
	require.NoError(t, os.WriteFile(programsPage, []byte(before+tableBegin+tableHead+strings.Join(rows, "")+tableEnd+after), 0o644))
}
