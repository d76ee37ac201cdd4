package upgrade

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

// The lab must run the last release, as `make test-upgrade` has it.
func TestWhatTheLastReleaseStartedAndStoredOutlastsAnUpgrade(t *testing.T) {
	protocol := func() v1alpha1.Protocol {
		var published v1alpha1.MigrationNode
		require.NoError(t, API.Get(t.Context(), client.ObjectKey{Name: Node1.Name}, &published))
		return published.Status.Protocol
	}
	require.NotEqual(t, v1alpha1.OwnProtocol(), protocol(), "the lab has been upgraded already")
	s := NewSpace(t)
	On(t, Node1, `echo 'max-outgoing: 3' >`+layout.Settings)
	t.Cleanup(func() { On(t, Node1, "rm "+layout.Settings) })

	stock := SubjectPod("stock")
	stock.Spec.RuntimeClassName = nil
	record, moved := s.Succeeded(s.Begin(Live(s.Start(SubjectPod("moved")), Node3.Name)), v1alpha1.StrategyLive)
	pods := []*corev1.Pod{s.Start(SubjectPod("fresh")), s.Start(stock), moved}
	var before []report.State
	for _, pod := range pods {
		before = append(before, s.State(pod))
	}
	// The finalizer keeps this move where its pod, its checkpoint and both journals are stored.
	stored := s.StartSet(WithoutInterim(SubjectPod("stored")))
	storedState := s.State(stored)
	s.Kubectl("patch", "pod", stored.Name, "-p", `{"metadata":{"finalizers":["`+KeepFinalizer+`"]}}`)
	underWay := s.AwaitPhase(s.Begin(Live(stored, Node2.Name)), v1alpha1.PhaseReplacing)
	Await(s, stored, "deleted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })

	output, err := exec.CommandContext(t.Context(), "../../bin/lab", "up").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, v1alpha1.OwnProtocol(), protocol())

	s.Kubectl("patch", "pod", stored.Name, "-p", `{"metadata":{"finalizers":null}}`)
	_, stored = s.Succeeded(underWay, v1alpha1.StrategyLive)
	assert.Equal(t, Node2.Name, stored.Spec.NodeName)
	s.RequireSame(AddressOf(stored, SubjectPort), storedState)

	assert.Equal(t, record.Status, s.AwaitPhase(record.DeepCopy(), v1alpha1.PhaseSucceeded).Status)
	assert.Equal(t, "3", s.Kubectl("get", "migrationnode", Node1.Name, "-o", "jsonpath={.status.limits.outgoing}"))
	for i, pod := range pods {
		assert.Zero(t, Restarts(s.Pod(pod.Name)), pod.Name)
		s.RequireSame(AddressOf(s.Move(pod, Node2.Name), SubjectPort), before[i])
	}
}
