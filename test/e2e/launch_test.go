package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// restoresOf lists the running `runc restore` commands of an attempt on node2.
func restoresOf(s *Space, m *Migration) []string {
	s.Helper()
	return strings.Fields(On(s.T, Node2, `pgrep -f "^runc .* restore .*/staging/$1-1/" || :`, string(m.UID)))
}

func TestTheRestoreIsLaunchedBeforeThePause(t *testing.T) {
	Long(t)
	for name, c := range map[string]struct {
		meanwhile func(*Space, *Migration)
		attempts  int32
	}{
		"and used":          {func(*Space, *Migration) {}, 1},
		"and its shim dies": {func(s *Space, m *Migration) { KillShim(s.T, Node2, m.Status.TargetPodUID) }, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := NewSpace(t)
			pod := SubjectPod("launched")
			pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "second", Image: SubjectImage, Command: []string{"sleep", "9999"}})
			pod = s.Start(pod)
			before := s.State(pod)
			stall := StallAt(t, Node1, AfterDump)

			m := s.Begin(Live(pod, Node2.Name))
			stall.AwaitReached()
			m = s.AwaitPhase(m, v1alpha1.PhaseCopying)
			require.Len(t, restoresOf(s, m), len(pod.Spec.Containers))
			c.meanwhile(s, m)
			stall.Lift()

			m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
			assert.Equal(t, c.attempts, m.Status.Attempt)
			s.RequireSame(AddressOf(moved, SubjectPort), before)
			Eventually(t, func() error {
				left := On(t, Node2, `grep criu-root /proc/self/mountinfo || :; pgrep -ax criu || :`)
				return Expect(left == "", "node2 still has %s", left)
			})
		})
	}
}
