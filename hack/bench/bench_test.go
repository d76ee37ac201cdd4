package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

const ms = time.Millisecond

func predicted(milliseconds int64) v1alpha1.PauseReport {
	return v1alpha1.PauseReport{PredictedMilliseconds: milliseconds}
}

func TestJudge(t *testing.T) {
	for name, c := range map[string]struct {
		ours sample
		met  []bool
	}{
		"on each limit":       {sample{pause: 80 * ms, whole: 2000 * ms, gap: 200 * ms, frozen: 160 * ms, report: predicted(240), heap: 200 << 20}, []bool{true, true, true, true, true}},
		"just past each":      {sample{pause: 81 * ms, whole: 2001 * ms, gap: 200 * ms, frozen: 159 * ms, report: predicted(239), heap: 201 << 20}, []bool{false, false, false, false, false}},
		"short gap, 20ms off": {sample{pause: 50 * ms, gap: 50 * ms, frozen: 70 * ms, report: predicted(70)}, []bool{true, true, true, true, true}},
		"short gap, 21ms off": {sample{pause: 50 * ms, gap: 50 * ms, frozen: 71 * ms, report: predicted(71)}, []bool{true, true, false, true, true}},
		"predicted too low":   {sample{pause: 50 * ms, gap: 70 * ms, frozen: 70 * ms, report: predicted(46)}, []bool{true, true, true, false, true}},
	} {
		var met []bool
		for _, v := range judge(results{{0, drover, plain}: {c.ours}, {0, podman, plain}: {{pause: 800 * ms, whole: 1000 * ms}}}) {
			met = append(met, v.met)
		}
		assert.Equal(t, c.met, met, name)
	}
	assert.Empty(t, judge(results{{0, podman, plain}: {{}}}), "no target applies to Podman alone")
}

func TestSpread(t *testing.T) {
	samples := []sample{{pause: 9 * ms}, {pause: 1 * ms}, {pause: 2 * ms}, {pause: 4 * ms}}
	assert.Equal(t, "2 (1 to 9)", spreadOf(samples[:3], pauseMillis).String())
	assert.Equal(t, "3 (1 to 9)", spreadOf(samples, pauseMillis).String())
}

func TestLongestGapIgnoresEarlierGapsAndOtherOutput(t *testing.T) {
	output := "clockgap 90 80\nReady to accept connections\nclockgap 150 30\nclockgap 170 10\n"
	assert.Equal(t, time.Duration(30), longestGap(output, time.Unix(0, 100)))
}

func TestUpdateDocumentReplacesOnlyTheResults(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	require.NoError(t, os.WriteFile(path, []byte("a\n"+beginMarker+"old\n"+endMarker+"b\n"), 0o644))
	require.NoError(t, updateDocument(path, "new\n"))
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "a\n"+beginMarker+"new\n"+endMarker+"b\n", string(content))

	require.NoError(t, os.WriteFile(path, []byte("a\n"), 0o644))
	assert.ErrorContains(t, updateDocument(path, "new\n"), "no place for results")
}

func TestThePlotPutsTenTimesThePauseOneDecadeHigher(t *testing.T) {
	svg := plot(results{{0, drover, plain}: {{pause: 100 * ms}}, {1024, drover, plain}: {{pause: 1000 * ms}}, {0, drover, fourContainers}: {{pause: time.Hour}}})
	assert.Contains(t, svg, `<polyline points="70.0,280.0 560.0,150.0"`)
}
