package test

import (
	"fmt"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/test/subject/report"
)

type (
	migration = v1alpha1.PodMigration
	spec      = v1alpha1.PodMigrationSpec
)

func live(pod *corev1.Pod, to string) spec {
	return spec{PodName: pod.Name, TargetNode: to, Strategy: v1alpha1.StrategyLive}
}

func (s *space) begin(how spec) *migration {
	s.Helper()
	how.VerifyMemory = true
	m := &migration{ObjectMeta: metav1.ObjectMeta{GenerateName: "move-"}, Spec: how}
	s.create(m)
	return m
}

func (s *space) awaitPhase(m *migration, phase v1alpha1.Phase) *migration {
	s.Helper()
	m = await(s, m, string(phase), func(m *migration) bool { return m.Status.Phase == phase || m.Status.Phase.Final() })
	require.Equal(s, phase, m.Status.Phase, "%s: %s", m.Status.Reason, m.Status.Message)
	return m
}

// succeeded waits for the end, and returns the migration and the new pod.
func (s *space) succeeded(m *migration, strategy v1alpha1.Strategy) (*migration, *corev1.Pod) {
	s.Helper()
	m = s.awaitPhase(m, v1alpha1.PhaseSucceeded)
	require.Equal(s, strategy, m.Status.Strategy, "%s: %s", m.Status.Reason, m.Status.Message)
	pod := s.pod(m.Status.TargetPod)
	assert.Equal(s, m.Status.TargetNode, pod.Spec.NodeName)
	assert.NotEqual(s, m.Status.SourceNode, m.Status.TargetNode)
	s.requireNothingLeft(m)
	return m, pod
}

// move moves a pod live at the first attempt, and returns the new one.
func (s *space) move(pod *corev1.Pod, to string) *corev1.Pod {
	s.Helper()
	m, moved := s.succeeded(s.begin(live(pod, to)), v1alpha1.StrategyLive)
	assert.EqualValues(s, 1, m.Status.Attempt)
	return moved
}

// failed waits for the end, and requires a reason with its advice.
func (s *space) failed(m *migration, reason v1alpha1.Reason) *migration {
	s.Helper()
	m = s.awaitPhase(m, v1alpha1.PhaseFailed)
	require.Equal(s, reason, m.Status.Reason, m.Status.Message)
	assert.Contains(s, m.Status.Message, reason.Info().Advice)
	s.requireNothingLeft(m)
	return m
}

// requireRunsOn requires the pod and its program to be the same as before.
func (s *space) requireRunsOn(pod *corev1.Pod, before report.State) {
	s.Helper()
	now := s.pod(pod.Name)
	require.Equal(s, pod.UID, now.UID)
	assert.Zero(s, restarts(now))
	assert.Equal(s, pod.Labels, now.Labels)
	s.requireSame(addressOf(pod, subjectPort), before)
}

// requireNothingLeft looks for the traces of a migration that has ended.
func (s *space) requireNothingLeft(m *migration) {
	s.Helper()
	await(s, m, "without its finalizer", func(m *migration) bool { return !slices.Contains(m.Finalizers, v1alpha1.Finalizer) })
	eventually(s.T, func() error {
		var pods corev1.PodList
		if err := api.List(s.Context(), &pods, client.InNamespace(s.namespace)); err != nil {
			return err
		}
		return expect(!slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return metav1.IsControlledBy(&pod, m) }), "the migration still owns a pod")
	})
	s.requireNodesClean(m)
}

func (s *space) requireNodesClean(m *migration) {
	s.Helper()
	// The systemd cgroup driver has underscores for a UID's dashes.
	const findTraces = `
		anyDriver() { echo "$1" | tr - '?'; }
		find /var/lib/drover/staging /var/lib/drover/fences /var/lib/kubelet/checkpoints -maxdepth 1 \
			\( -name "$1*" -o -name "pod-$2" -o -name "*_$3-*" \) 2>/dev/null || :
		find /sys/fs/cgroup \( -path "*pod$(anyDriver "$2")[/.]*" -o -path "*pod$(anyDriver "$4")[/.]*" \) \( -name freezer.state -o -name cgroup.freeze \) \
			-exec grep -lxE 'FROZEN|FREEZING|1' {} + 2>/dev/null || :`
	for _, node := range lab.Nodes {
		if node.Name != m.Status.SourceNode && node.Name != m.Status.TargetNode {
			continue
		}
		eventually(s.T, func() error {
			traces := on(s.T, node, findTraces, string(m.UID), string(m.Status.SourcePodUID), s.namespace, string(m.Status.TargetPodUID))
			return expect(traces == "", "%s still has %s", node.Name, traces)
		})
	}
}

// events returns the reasons and messages of a migration's events.
func (s *space) events(m *migration) string {
	s.Helper()
	var events corev1.EventList
	require.NoError(s, api.List(s.Context(), &events, client.InNamespace(s.namespace), client.MatchingFields{"involvedObject.uid": string(m.UID)}))
	var text strings.Builder
	for _, event := range events.Items {
		fmt.Fprintln(&text, event.Reason, event.Message)
	}
	return text.String()
}
