//go:build upgrade

package test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/test/subject/report"
)

// The lab must run the last release, as `make test-upgrade` has it.
func TestWhatTheLastReleaseStartedAndStoredOutlastsAnUpgrade(t *testing.T) {
	protocol := func() v1alpha1.Protocol {
		var published v1alpha1.MigrationNode
		require.NoError(t, api.Get(t.Context(), client.ObjectKey{Name: node1.Name}, &published))
		return published.Status.Protocol
	}
	require.NotEqual(t, v1alpha1.OwnProtocol(), protocol(), "the lab has been upgraded already")
	s := newSpace(t)
	on(t, node1, `echo 'max-outgoing: 3' >`+layout.Settings)
	t.Cleanup(func() { on(t, node1, "rm "+layout.Settings) })

	stock := subjectPod("stock")
	stock.Spec.RuntimeClassName = nil
	record, moved := s.succeeded(s.begin(live(s.start(subjectPod("moved")), node3.Name)), v1alpha1.StrategyLive)
	pods := []*corev1.Pod{s.start(subjectPod("fresh")), s.start(stock), moved}
	var before []report.State
	for _, pod := range pods {
		before = append(before, s.state(pod))
	}
	// The finalizer keeps this move where its pod, its checkpoint and both journals are stored.
	stored := s.startSet(subjectPod("stored"))
	storedState := s.state(stored)
	s.kubectl("patch", "pod", stored.Name, "-p", `{"metadata":{"finalizers":["`+keepFinalizer+`"]}}`)
	underWay := s.awaitPhase(s.begin(live(stored, node2.Name)), v1alpha1.PhaseReplacing)
	await(s, stored, "deleted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })

	output, err := exec.CommandContext(t.Context(), "../bin/lab", "up").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, v1alpha1.OwnProtocol(), protocol())

	s.kubectl("patch", "pod", stored.Name, "-p", `{"metadata":{"finalizers":null}}`)
	_, stored = s.succeeded(underWay, v1alpha1.StrategyLive)
	assert.Equal(t, node2.Name, stored.Spec.NodeName)
	s.requireSame(addressOf(stored, subjectPort), storedState)

	assert.Equal(t, record.Status, s.awaitPhase(record.DeepCopy(), v1alpha1.PhaseSucceeded).Status)
	assert.Equal(t, "3", s.kubectl("get", "migrationnode", node1.Name, "-o", "jsonpath={.status.limits.outgoing}"))
	for i, pod := range pods {
		assert.Zero(t, restarts(s.pod(pod.Name)), pod.Name)
		s.requireSame(addressOf(s.move(pod, node2.Name), subjectPort), before[i])
	}
}
