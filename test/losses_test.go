package test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// These faults leave one copy of a pod, which must be kept.

// reachBothHeld is reachPoints for a pod and a migration of the test's own choice.
func reachBothHeld(t *testing.T, pod *corev1.Pod, adjust func(*spec)) *cell {
	t.Helper()
	c := &cell{at: atBothHeld, source: node1, witness: newSpace(t).witness(pod)}
	c.pod = c.start(pod)
	c.instance, c.conn = c.state(c.pod).Instance, c.dialSubject(c.pod)
	how := live(c.pod, node2.Name)
	if adjust != nil {
		adjust(&how)
	}
	c.m = c.beginHeld(how, v1alpha1.PhasePending)
	c.enterCopying()
	c.awaitPoint()
	return c
}

// killWithGuard kills a node's agent and its guard. They stay down until start is called or the test ends.
func killWithGuard(t *testing.T, node *cluster.Machine) (start func()) {
	t.Helper()
	agent, err := node.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// The supervisor must not bring it back before it is told to stop.
	on(t, node, `
		mv /opt/drover/bin/drover-agent /opt/drover/bin/drover-agent.away
		kill -STOP "$1"
		for child in $(cat /proc/"$1"/task/*/children); do ! grep -qazx drover-guard /proc/$child/cmdline || kill -KILL $child; done
		kill -KILL "$1"`, strconv.Itoa(agent.PID))
	defer on(t, node, `mv /opt/drover/bin/drover-agent.away /opt/drover/bin/drover-agent`)
	return stop(t, node, cluster.Agent)
}

// killFrozen ends a pod's containers without letting them run, as a power cut does.
func killFrozen(t *testing.T, node *cluster.Machine, pod types.UID) {
	t.Helper()
	on(t, node, eachTask+`
		control=$(find /sys/fs/cgroup -path "*/pod$1/$(basename "${spec%/*}")/*" \( -name freezer.state -o -name cgroup.freeze \) | sort | head -n1)
		kill -KILL $(cat "${control%/*}/cgroup.procs")
		case $control in *.state) echo THAWED >"$control";; esac
		while [ -e /proc/"$pid" ]; do sleep 0.05; done; done`, string(pod), "container")
}

func TestAWholeCopyResumesWhenItsSourceComesBackWithoutThePod(t *testing.T) {
	long(t)
	allowHolds(t)
	c := reachBothHeld(t, subjectPod("moving"), nil)
	start := killWithGuard(t, node1)
	killFrozen(t, node1, c.pod.UID)
	c.release()
	c.await("held", func(m *migration) bool { return m.Status.CurrentTarget().State == v1alpha1.TargetHeld })

	start()

	m := c.checkGuarantees(c.m)
	assert.True(t, movedLive(m), m.Status.Message)
	assert.EqualValues(t, 1, m.Status.Attempt)
	assert.Equal(t, c.instance, c.askOver(c.conn))
}

// deletionPolicy refuses to delete an annotated pod, with an error that may pass.
const deletionPolicy = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: test-deletion}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
  validations:
    - reason: RequestEntityTooLarge
      expression: "oldObject.metadata.name != 'stock' || !('` + holdAnnotation + `' in oldObject.metadata.?annotations.orValue({}))"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: test-deletion}
spec: {policyName: test-deletion, validationActions: [Deny]}
`

// deleteForCommit returns a move of a pod on the stock runtime that has been deleted for the commit,
// with "go" yet to arrive. The strike falls in between.
//
// No hold fits between a deletion and a call. So the agent's deletion seems to fail, and the test
// makes it take effect, as a request does whose answer is lost.
func deleteForCommit(t *testing.T, strike func(*cell)) *cell {
	t.Helper()
	applyPolicy(t, deletionPolicy)
	pod := subjectPod("stock")
	pod.Spec.RuntimeClassName = nil
	mount(pod, "disk", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: script("echo root >/file; echo disk >/disk/file")}}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, holdAnnotation, "")
	c := reachBothHeld(t, pod, nil)
	eventually(t, func() error {
		_, err := c.try("delete", "pod", pod.Name, "--dry-run=server")
		return expect(err != nil, "the policy is not in force")
	})
	c.release()
	c.await("committed", func(m *migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceCommitted })
	c.release = filterOutput(t, node1, "test-mute", "ip daddr "+node2.IPs[0].String()+" tcp dport 9478 drop")
	c.kubectl("annotate", "pod", pod.Name, holdAnnotation+"-")
	c.kubectl("delete", "pod", pod.Name, "--wait=false", "--grace-period="+strconv.Itoa(v1alpha1.CommitGraceSeconds))
	strike(c)
	c.release()
	return c
}

func TestAStockRuntimePodThatWasDeletedForAFailedCommitIsRestored(t *testing.T) {
	long(t)
	allowHolds(t)
	for _, restarted := range []bool{false, true} {
		t.Run("after a restart of its agent: "+strconv.FormatBool(restarted), func(t *testing.T) {
			c := deleteForCommit(t, func(c *cell) {
				if restarted {
					restart(t, node1, cluster.Agent)
				}
				c.deletePod(c.m.Status.TargetPod)
				c.await("aborted", func(m *migration) bool {
					return m.Status.CurrentTarget().State == v1alpha1.TargetAborted || m.Status.Attempt > 1
				})
			})

			m := c.checkGuarantees(c.m)

			assert.Equal(t, v1alpha1.ReasonReplacementLost, m.Status.Reason, m.Status.Message)
			assert.Contains(t, m.Status.Message, "restored from its checkpoint as "+m.Status.TargetPod+" on node1")
			back := c.space.pod(m.Status.TargetPod)
			assert.Equal(t, c.instance, c.state(back).Instance)
			assert.Equal(t, c.instance, c.askOver(c.conn))
			assert.Equal(t, "root\ndisk", c.shell(back, "main", "cat /file /disk/file"))
			c.awaitPods(1)
		})
	}
}

func TestAContainerThatIsKilledForItsMemoryRightAfterTheResumeIsReportedSo(t *testing.T) {
	long(t)
	allowHolds(t)
	pod := subjectPod("hungry", "--memory=128")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("256Mi")}
	c := reachBothHeld(t, pod, nil)
	c.allowLoss()
	on(t, node2, `
		for limit in $(find /sys/fs/cgroup -path "*/pod$1/*/*" \( -name memory.limit_in_bytes -o -name memory.max \)); do echo 48M >"$limit"; done
		for swap in $(find /sys/fs/cgroup -path "*/pod$1/*/*" -name memory.memsw.limit_in_bytes); do echo 48M >"$swap"; done`, string(c.m.Status.TargetPodUID))
	c.release()

	m := c.checkGuarantees(c.m)

	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "container main ran out of memory (OOMKilled")
}
