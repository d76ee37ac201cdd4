package e2e

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestAWholeCopyResumesWhenItsSourceComesBackWithoutThePod(t *testing.T) {
	Long(t)
	AllowHolds(t)
	c := ReachBothHeld(t, SubjectPod("moving"), nil)
	start := KillWithGuard(t, Node1)
	KillFrozen(t, Node1, c.Pod.UID)
	c.Release()
	c.Await("held", func(m *Migration) bool { return m.Status.CurrentTarget().State == v1alpha1.TargetHeld })

	start()

	m := c.CheckGuarantees(c.M)
	assert.True(t, MovedLive(m), m.Status.Message)
	assert.EqualValues(t, 1, m.Status.Attempt)
	assert.Equal(t, c.Instance, c.AskOver(c.Conn))
}

func TestAStockRuntimePodThatWasDeletedForAFailedCommitIsRestored(t *testing.T) {
	Long(t)
	AllowHolds(t)
	for _, how := range []struct {
		engine    v1alpha1.Engine
		restarted bool
	}{{v1alpha1.EngineRunc, false}, {v1alpha1.EngineRunc, true}, {v1alpha1.EngineKubelet, false}, {v1alpha1.EngineKubelet, true}} {
		t.Run(string(how.engine)+", after a restart of its agent: "+strconv.FormatBool(how.restarted), func(t *testing.T) {
			c := DeleteForCommit(t, how.engine, func(c *Cell) {
				if how.restarted {
					Restart(t, Node1, cluster.Agent)
				}
				c.DeletePod(c.M.Status.TargetPod)
				c.Await("aborted", func(m *Migration) bool {
					return m.Status.CurrentTarget().State == v1alpha1.TargetAborted || m.Status.Attempt > 1
				})
			})

			m := c.CheckGuarantees(c.M)

			assert.Equal(t, v1alpha1.ReasonReplacementLost, m.Status.Reason, m.Status.Message)
			assert.Contains(t, m.Status.Message, "restored from its checkpoint as "+m.Status.TargetPod+" on node1")
			back := c.Space.Pod(m.Status.TargetPod)
			assert.Equal(t, c.Instance, c.State(back).Instance)
			assert.Equal(t, c.Instance, c.AskOver(c.Conn))
			assert.Equal(t, "root\ndisk", c.Shell(back, "main", "cat /file /disk/file"))
			c.AwaitPods(1)
		})
	}
}

func TestAContainerThatIsKilledForItsMemoryRightAfterTheResumeIsReportedSo(t *testing.T) {
	Long(t)
	AllowHolds(t)
	pod := SubjectPod("hungry", "--memory=128")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("256Mi")}
	c := ReachBothHeld(t, pod, nil)
	c.AllowLoss()
	On(t, Node2, `
		for limit in $(find /sys/fs/cgroup -path "*/pod$1/*/*" \( -name memory.limit_in_bytes -o -name memory.max \)); do echo 48M >"$limit"; done
		for swap in $(find /sys/fs/cgroup -path "*/pod$1/*/*" -name memory.memsw.limit_in_bytes); do echo 48M >"$swap"; done`, string(c.M.Status.TargetPodUID))
	c.Release()

	m := c.CheckGuarantees(c.M)

	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "container main ran out of memory (OOMKilled")
}
