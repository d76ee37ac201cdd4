package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// restoresOf lists the running `runc restore` commands of an attempt on node2.
func (s *space) restoresOf(m *migration) []string {
	s.Helper()
	return strings.Fields(on(s.T, node2, `pgrep -f "^runc .* restore .*/staging/$1-1/" || :`, string(m.UID)))
}

func TestTheRestoreIsLaunchedBeforeThePause(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(*space, *migration)
		attempts  int32
	}{
		"and used":          {func(*space, *migration) {}, 1},
		"and its shim dies": {func(s *space, m *migration) { killShim(s.T, node2, m.Status.TargetPodUID) }, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSpace(t)
			pod := subjectPod("launched")
			pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "second", Image: subjectImage, Command: []string{"sleep", "9999"}})
			pod = s.start(pod)
			before := s.state(pod)
			stall := stallAt(t, node1, afterDump)

			m := s.begin(live(pod, node2.Name))
			stall.awaitReached()
			m = s.awaitPhase(m, v1alpha1.PhaseCopying)
			require.Len(t, s.restoresOf(m), len(pod.Spec.Containers))
			c.meanwhile(s, m)
			stall.lift()

			m, moved := s.succeeded(m, v1alpha1.StrategyLive)
			assert.Equal(t, c.attempts, m.Status.Attempt)
			s.requireSame(addressOf(moved, subjectPort), before)
			eventually(t, func() error {
				left := on(t, node2, `grep criu-root /proc/self/mountinfo || :; pgrep -ax criu || :`)
				return expect(left == "", "node2 still has %s", left)
			})
		})
	}
}
