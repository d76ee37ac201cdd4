package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestThePauseRunsOutsideThePodsLimitWhichIsBackBeforeItRuns(t *testing.T) {
	Long(t)
	AllowHolds(t)
	s := NewSpace(t)
	pod := SubjectPod("limited")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("300m")}
	pod = s.Start(pod)
	before := s.State(pod)
	own := cpuOf(t, Node1, string(pod.UID))
	assert.Equal(t, "307 30000 30000", own)
	raised := func(node *cluster.Machine, uid string) {
		t.Helper()
		Eventually(t, func() error {
			now := cpuOf(t, node, uid)
			return Expect(strings.HasSuffix(now, " -1 -1") && !strings.HasPrefix(now, "307 "), "the pod on %s has %s", node.Name, now)
		})
	}

	m := s.BeginHeld(Live(pod, Node2.Name), v1alpha1.PhaseParking)
	restore := s.HoldCRIU(m, Node2, AfterRestore)
	s.HoldIn(m, "")
	restore.AwaitPID()
	m = Await(s, m, "given a replacement", func(m *Migration) bool { return m.Status.TargetPodUID != "" })
	raised(Node1, string(pod.UID))
	raised(Node2, string(m.Status.TargetPodUID))

	// The guard thaws the pod, and the next attempt moves it.
	startAgent := Stop(t, Node1, cluster.Agent)
	s.RequireRunsOn(pod, before)
	assert.Equal(t, own, cpuOf(t, Node1, string(pod.UID)))
	restore.Release()
	startAgent()

	_, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Equal(t, own, cpuOf(t, Node2, string(moved.UID)))
	for _, node := range []*cluster.Machine{Node1, Node2} {
		Eventually(t, func() error {
			weights := On(t, node, `cd /sys/fs/cgroup/cpu/system.slice; cat cpu.shares */cpu.shares | sort -u; find /run/drover -name 'priorities*'`)
			agent := On(t, node, `cd /sys/fs/cgroup/cpu; echo $(($(cat kubepods/cpu.shares) / $(cat drover-agent.service/cpu.shares)))`)
			return Expect(weights == "1024" && agent == "4", "the services of %s have %s, and the pods %s times the agent's", node.Name, weights, agent)
		})
	}
}

// cpuOf returns the weight and the limit of a pod with one container, and the limit of that.
func cpuOf(t *testing.T, node *cluster.Machine, uid string) string {
	return On(t, node, `cd /sys/fs/cgroup/cpu/kubepods/burstable/pod"$1"; echo $(cat cpu.shares cpu.cfs_quota_us) $(cat */cpu.cfs_quota_us | sort -n | tail -n 1)`, uid)
}
