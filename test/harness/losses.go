package harness

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// These faults leave one copy of a pod, which must be kept.

// ReachBothHeld is reachPoints for a pod and a migration of the test's own choice.
func ReachBothHeld(t *testing.T, pod *corev1.Pod, adjust func(*Spec)) *Cell {
	t.Helper()
	c := &Cell{At: AtBothHeld, Source: Node1, Witness: NewSpace(t).Witness(pod)}
	c.Pod = c.Start(pod)
	c.Instance, c.Conn = c.State(c.Pod).Instance, c.DialSubject(c.Pod)
	how := Live(c.Pod, Node2.Name)
	if adjust != nil {
		adjust(&how)
	}
	c.M = c.BeginHeld(how, v1alpha1.PhasePending)
	c.enterCopying()
	c.awaitPoint()
	return c
}

// KillWithGuard kills a node's agent and its guard. They stay down until start is called or the test ends.
func KillWithGuard(t *testing.T, node *cluster.Machine) (start func()) {
	t.Helper()
	agent, err := node.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// The supervisor must not bring it back before it is told to stop.
	On(t, node, `
		mv /opt/drover/bin/drover-agent /opt/drover/bin/drover-agent.away
		kill -STOP "$1"
		for child in $(cat /proc/"$1"/task/*/children); do ! grep -qazx drover-guard /proc/$child/cmdline || kill -KILL $child; done
		kill -KILL "$1"`, strconv.Itoa(agent.PID))
	defer On(t, node, `mv /opt/drover/bin/drover-agent.away /opt/drover/bin/drover-agent`)
	return Stop(t, node, cluster.Agent)
}

// KillFrozen ends a pod's containers without letting them run, as a power cut does.
func KillFrozen(t *testing.T, node *cluster.Machine, pod types.UID) {
	t.Helper()
	On(t, node, EachTask+`
		control=$(find /sys/fs/cgroup -path "*/pod$1/$(basename "${spec%/*}")/*" \( -name freezer.state -o -name cgroup.freeze \) | sort | head -n1)
		kill -KILL $(cat "${control%/*}/cgroup.procs")
		case $control in *.state) echo THAWED >"$control";; esac
		while [ -e /proc/"$pid" ]; do sleep 0.05; done; done`, string(pod), "container")
}

// deletionPolicy refuses to delete a pod that is annotated with its own name, with an error that may pass.
const deletionPolicy = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: test-deletion}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
  validations:
    - reason: RequestEntityTooLarge
      expression: "oldObject.metadata.?annotations[?'` + holdAnnotation + `'].orValue('') != oldObject.metadata.name"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: test-deletion}
spec: {policyName: test-deletion, validationActions: [Deny]}
`

// DeleteForCommit returns a move of a pod on the stock runtime that has been deleted for the commit,
// with "go" yet to arrive. The strike falls in between.
func DeleteForCommit(t *testing.T, engine v1alpha1.Engine, strike func(*Cell)) *Cell {
	t.Helper()
	pod := ForEngine(engine, SubjectPod("stock"))
	Mount(pod, "disk", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: Script("echo root >/file; echo disk >/disk/file")}}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, holdAnnotation, pod.Name)
	c := ReachBothHeld(t, pod, nil)
	c.deleteForCommit()
	strike(c)
	c.Release()
	return c
}

// No hold fits between a deletion and a call. So the agent's deletion seems to fail, and the test
// makes it take effect, as a request does whose answer is lost.
func (c *Cell) deleteForCommit() {
	Eventually(c.T, func() error {
		_, err := c.Try("delete", "pod", c.Pod.Name, "--dry-run=server")
		return Expect(err != nil, "the policy is not in force")
	})
	c.Release()
	c.CRIU = nil
	c.Await("committed", func(m *Migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceCommitted })
	c.Release = FilterOutput(c.T, c.Source, "test-mute", "ip daddr "+Node2.IPs[0].String()+" tcp dport 9478 drop")
	c.Kubectl("annotate", "pod", c.Pod.Name, holdAnnotation+"-")
	c.Kubectl("delete", "pod", c.Pod.Name, "--wait=false", "--grace-period="+strconv.Itoa(v1alpha1.CommitGraceSeconds))
}

// KeepControllerOff moves the controller elsewhere, for a test in which the node is lost.
func KeepControllerOff(t *testing.T, node *cluster.Machine) {
	if slices.ContainsFunc(ControllerPods(t), func(pod corev1.Pod) bool { return pod.Spec.NodeName == node.Name }) {
		uncordon := Cordon(t, node)
		StopController(t)()
		uncordon()
	}
}

func DeclareNode1Off(t *testing.T) (untaint func()) {
	require.NoError(t, Lab.Kubectl(t.Context(), "taint", "node", Node1.Name, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute").Run())
	untaint = sync.OnceFunc(func() {
		assert.NoError(t, Lab.Kubectl(context.Background(), "taint", "node", Node1.Name, corev1.TaintNodeOutOfService+"-").Run())
	})
	t.Cleanup(untaint)
	return untaint
}
