//go:build defects

package simulation

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// edit changes one of the product's files, for one build.
type edit struct {
	file   string
	change func(t *testing.T, source string) string
}

func replace(file, old, with string) edit {
	return edit{file, func(t *testing.T, source string) string {
		require.Equal(t, 1, strings.Count(source, old), "the defect no longer fits")
		return strings.Replace(source, old, with, 1)
	}}
}

// swap exchanges the two lines that have those texts.
func swap(file, first, second string) edit {
	return edit{file, func(t *testing.T, source string) string {
		lines := strings.Split(source, "\n")
		find := func(text string) int {
			require.Equal(t, 1, strings.Count(source, text), "the defect no longer fits")
			return slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, text) })
		}
		a, b := find(first), find(second)
		lines[a], lines[b] = lines[b], lines[a]
		return strings.Join(lines, "\n")
	}}
}

// overlay returns the path of a file for the go command's flag of that name.
func (e edit) overlay(t *testing.T) string {
	original, dir := must(filepath.Abs("../../"+e.file)), t.TempDir()
	changed, overlay := filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(changed, []byte(e.change(t, string(must(os.ReadFile(original))))), 0o600))
	require.NoError(t, os.WriteFile(overlay, must(json.Marshal(map[string]map[string]string{"Replace": {original: changed}})), 0o600))
	return overlay
}

func TestEachCheckerCatchesADefectInTheProduct(t *testing.T) {
	caught := map[string]bool{}
	for _, defect := range []struct {
		guarantee, name string
		edit
	}{
		{"WholeBeforeResume", "the pod is dumped before its network is locked",
			swap(`kubelet-plugin/source/pause.go`, `{"lock", `, `{"dump", `)},
		{"WholeBeforeResume", "the restore comes before the volumes are flushed",
			swap(`kubelet-plugin/source/pause.go`, `{"volumes", `, `{"restore", `)},
		{"ExactOrRefused", "the network is locked before the pod is frozen",
			swap(`kubelet-plugin/source/pause.go`, `{"freeze", `, `{"lock", `)},
		{"ExactOrRefused", "the copy resumes before its network is open",
			replace(`kubelet-plugin/target/decision.go`, `d.Network.Open(ctx, d.record.Pod), d.Containers.Resume(ctx, d.record.Pod)`, `d.Containers.Resume(ctx, d.record.Pod), d.Network.Open(ctx, d.record.Pod)`)},
		{"OneCopy", "the source sends go before it records it",
			replace(`kubelet-plugin/source/source.go`, `persist(ctx, b, leaving.Pod)`, `defer persist(ctx, b, leaving.Pod)`)},
		{"OneCopy", "the target resumes without recording it",
			replace(`kubelet-plugin/target/decision.go`, `next.Final() && !d.recordVerdict`, `next.Final() && next != commit.TargetResumed && !d.recordVerdict`)},
		{"OneCopy", "the source takes silence for an abort",
			replace(`kubelet-plugin/source/vote.go`, "})\n\treturn commit.NoAnswer", "})\n\tv.record.Problem = orders.GivenUp()\n\treturn commit.HeardAborted")},
		{"OneCopy", "the old pod is not fenced",
			replace(`kubelet-plugin/source/copier.go`, `pod.Fence()`, `pod.Unfence()`)},
		{"UndoUntilCommit", "the source takes silence for a resume",
			replace(`kubelet-plugin/source/vote.go`, "})\n\treturn commit.NoAnswer", "})\n\treturn commit.HeardResumed")},
		{"NoSilentColdStart", "a replacement starts before its node is named",
			replace(`kubelet-plugin/target/plan.go`, `return nil, errors.New("the PodMigration has not named this node yet")`, `return planStart, nil`)},
		{"NothingLeftBehind", "the source forgets its folder",
			replace(`kubelet-plugin/source/ending.go`, `e.Disk.Remove()`, `e.Disk.RemoveArchives()`)},
		{"OutOfTheWay", "the source forgets to release the pod",
			replace(`kubelet-plugin/source/ending.go`, `errors.Join(unfenced, e.Pod.Release(ctx))`, `unfenced`)},
		{"StateIsKept", "a source that lost its copy tells the target to abort",
			replace(`kubelet-plugin/source/source.go`, `event = commit.CopyLost`, `event = commit.SourceRestarted`)},
		{"StateIsKept", "a source thaws a pod that it has deleted",
			replace(`kubelet-plugin/source/vote.go`, `return commit.Salvaged`, `return commit.HeardAborted`)},
		{"StaysKnown", "a stored pod is deleted with what it owns",
			replace(`controller/migration/sequential.go`, `r.dependents.ToMigration(`, `r.dependents.ToSource(`)},
		{"EndsByItself", "the source never says that it has cleaned up",
			replace(`kubelet-plugin/source/ending.go`, `e.report.CleanedUp = true`, `e.report.CleanedUp = false`)},
	} {
		caught[defect.guarantee] = true
		t.Run(defect.name, func(t *testing.T) {
			said, _ := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", defect.overlay(t), ".",
				"-run", "^TestGuarantees$", "-schedules", "10000", "-until", defect.guarantee).CombinedOutput()
			require.Contains(t, string(said), defect.guarantee+" is broken")
			t.Logf("%s", said)
		})
	}
	require.False(t, slices.ContainsFunc(checkers, func(c checker) bool { return !caught[c.name] }), "a checker has no defect")
}
