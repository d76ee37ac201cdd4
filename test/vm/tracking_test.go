package vm

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// unitTestsOnVM runs a package's tests on a node's kernel, and returns what they say.
func unitTestsOnVM(t *testing.T, pkg string, flags ...string) string {
	t.Helper()
	requireVMs(t)
	path := filepath.Join(t.TempDir(), "suite")
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", path, "../../"+pkg)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	_, err := cluster.Output(build)
	require.NoError(t, err)
	suite, err := os.Open(path)
	require.NoError(t, err)
	defer suite.Close()

	run := Node3.Command(t.Context(), "sh", append([]string{"-ec", `dir=$(mktemp -d -p /var/tmp); trap 'rm -r "$dir"' EXIT
		cat >"$dir/suite"; chmod +x "$dir/suite"; TMPDIR=$dir "$dir/suite" -test.v -test.run '^Test' "$@" 2>&1`, "sh"}, flags...)...)
	run.Stdin = suite
	said, err := cluster.Output(run)
	require.NoError(t, err, said)
	return said
}

// A host's kernel may be locked down. Debian's lets an eBPF program write to a process.
func TestVMTheFacadeWritesDirectly(t *testing.T) {
	said := unitTestsOnVM(t, "checkpoint/facade/hook", "-test.skip=TestTheObjectIsOfTheseSources")
	assert.Regexp(t, `--- PASS: TestAFilteredListing\S+write:true`, said)
	assert.NotRegexp(t, `--- SKIP: \S+yield:false`, said)
}

// A host's kernel may lack one of the ways to find written pages. Debian's has them all.
func TestVMEveryTrackingKeepsItsContract(t *testing.T) {
	said := unitTestsOnVM(t, "checkpoint/memory")
	assert.NotContains(t, said, "--- SKIP")
	for _, way := range []memory.Tracking{memory.Userfaultfd, memory.SoftDirty, memory.Hashing} {
		assert.Contains(t, said, "--- PASS: TestEveryTrackingNoticesEveryChange/"+string(way))
	}
}

func TestVMChurnWithSoftDirty(t *testing.T) {
	requireVMs(t)
	ChurnWithTracking(t, memory.SoftDirty)
}
