package programs

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestProgramsWithLargeTreesSendOnlyChangesInThePause(t *testing.T) {
	const files, batch, largeBytes = 100_000, 10_000, 2 << 30
	s := NewSpace(t)
	pod := s.Start(s.FilerPod("large", "main"))
	f := s.Filers(&pod)[0]
	for first := 0; first < files; first += batch {
		f.Do("crowd", "/disk/many", fmt.Sprint(first), fmt.Sprint(batch))
	}
	const blankStart = "dd if=/dev/zero of=/disk/large bs=64k count=1 conv=notrunc"
	f.Sh("head -c 16777216 /dev/urandom >/ram/part; for i in $(seq 128); do cat /ram/part; done >/disk/large; rm /ram/part; " + blankStart)
	f.Do("open", "/disk/large", "rw")
	content := func() string {
		_, content, _ := strings.Cut(f.Do("stat", "/disk/large"), " size ")
		return content
	}
	many, large := f.Do("describe", "/disk/many"), content()
	require.Greater(t, strings.Count(many, "\n"), files)
	require.Contains(t, large, fmt.Sprintf("0-%d:", largeBytes))

	move := func(to, how string) {
		var m *Migration
		m, pod = s.Succeeded(s.Begin(Live(pod, to)), v1alpha1.StrategyLive)
		source := m.Status.Source
		t.Logf("%s: %d bytes sent, %d of them in a pause of %d ms", how, source.SentBytes, source.FrozenSentBytes, m.Status.FrozenMilliseconds)
		assert.Greater(t, source.SentBytes, int64(largeBytes))
		assert.Positive(t, source.FrozenSentBytes)
		assert.Less(t, source.FrozenSentBytes, int64(8<<20))
	}
	move(Node2.Name, "at rest")

	stop := s.KeepAsking(http.MethodGet, s.Expose("large"), "/write?arg=/disk/large&arg=x")
	move(Node3.Name, "with small writes to the large file")
	answers, errs := stop()
	require.NotEmpty(t, answers)
	written := len(f.Sh(`head -c 65536 /disk/large | tr -d '\0'`))
	assert.GreaterOrEqual(t, written, len(answers), "a write was lost")
	assert.LessOrEqual(t, written, len(answers)+len(errs))

	f.Sh(blankStart)
	assert.Equal(t, large, content())
	assert.True(t, many == f.Do("describe", "/disk/many"), "the small files differ")
}
