package harness

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/report"
)

type (
	Migration = v1alpha1.PodMigration
	Spec      = v1alpha1.PodMigrationSpec
	Terms     = v1alpha1.Terms
)

func Live(pod *corev1.Pod, to string) Spec {
	return Spec{PodName: pod.Name, TargetNode: to, Terms: Terms{Strategy: v1alpha1.StrategyLive}}
}

// Begin verifies the memory. Unless told otherwise it gives a bare pod a new name, so that it moves as a controller's would.
func (s *Space) Begin(how Spec) *Migration {
	s.Helper()
	how.VerifyMemory, how.KeepName = new(true), cmp.Or(how.KeepName, new(false))
	return s.BeginAsGiven(how)
}

// BeginAsGiven leaves all to the defaults, as users do.
func (s *Space) BeginAsGiven(how Spec) *Migration {
	s.Helper()
	m := &Migration{ObjectMeta: metav1.ObjectMeta{GenerateName: "move-"}, Spec: how}
	s.Create(m)
	return m
}

// AwaitPhase also waits for the old pod to retire, if the phase is final.
func (s *Space) AwaitPhase(m *Migration, phase v1alpha1.Phase) *Migration {
	s.Helper()
	m = Await(s, m, string(phase), func(m *Migration) bool { return m.Status.Phase == phase && !phase.Final() || m.Status.Over() })
	require.Equal(s, phase, m.Status.Phase, "%s: %s", m.Status.Reason, m.Status.Message)
	return m
}

// Succeeded waits for the end, and returns the migration and the new pod.
func (s *Space) Succeeded(m *Migration, strategy v1alpha1.Strategy) (*Migration, *corev1.Pod) {
	s.Helper()
	m = s.AwaitPhase(m, v1alpha1.PhaseSucceeded)
	require.Equal(s, strategy, m.Status.Strategy, "%s: %s", m.Status.Reason, m.Status.Message)
	pod := s.Pod(m.Status.TargetPod)
	assert.Equal(s, m.Status.TargetNode, pod.Spec.NodeName)
	assert.NotEqual(s, m.Status.SourceNode, m.Status.TargetNode)
	s.RequireNothingLeft(m)
	return m, pod
}

// Move moves a pod live at the first attempt, and returns the new one.
func (s *Space) Move(pod *corev1.Pod, to string) *corev1.Pod {
	s.Helper()
	m, moved := s.Succeeded(s.Begin(Live(pod, to)), v1alpha1.StrategyLive)
	assert.EqualValues(s, 1, m.Status.Attempt)
	return moved
}

// MoveAsGiven is Move on default settings.
func (s *Space) MoveAsGiven(pod *corev1.Pod, to *cluster.Machine) *corev1.Pod {
	s.Helper()
	m, moved := s.Succeeded(s.BeginAsGiven(Spec{PodName: pod.Name, TargetNode: to.Name}), v1alpha1.StrategyLive)
	assert.NotContains(s, s.Events(m), "Undoing")
	s.Logf("%s to %s, frozen for %d ms: %s", pod.Name, to.Name, m.Status.FrozenMilliseconds, m.Status.Message)
	return moved
}

// FailedWith waits for the end, and requires a reason with its advice.
func (s *Space) FailedWith(m *Migration, reason v1alpha1.Reason) *Migration {
	s.Helper()
	m = s.AwaitPhase(m, v1alpha1.PhaseFailed)
	require.Equal(s, reason, m.Status.Reason, m.Status.Message)
	assert.Contains(s, m.Status.Message, reason.Info().Advice)
	s.RequireNothingLeft(m)
	return m
}

// RequireRunsOn requires the pod and its program to be the same as before.
func (s *Space) RequireRunsOn(pod *corev1.Pod, before report.State) {
	s.Helper()
	now := s.Pod(pod.Name)
	require.Equal(s, pod.UID, now.UID)
	assert.Zero(s, Restarts(now))
	assert.Equal(s, pod.Labels, now.Labels)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
}

// RequireNothingLeft looks for the traces of a migration that has ended.
func (s *Space) RequireNothingLeft(m *Migration) {
	s.Helper()
	Await(s, m, "without its finalizer", func(m *Migration) bool { return !slices.Contains(m.Finalizers, v1alpha1.Finalizer) })
	Eventually(s.T, func() error {
		var pods corev1.PodList
		if err := API.List(s.Context(), &pods, client.InNamespace(s.Namespace)); err != nil {
			return err
		}
		return Expect(!slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return metav1.IsControlledBy(&pod, m) }), "the migration still owns a pod")
	})
	s.RequireNodesClean(m)
}

func (s *Space) RequireNodesClean(m *Migration) {
	s.Helper()
	// The systemd cgroup driver has underscores for a UID's dashes.
	const findTraces = `
		anyDriver() { echo "$1" | tr - '?'; }
		find /var/lib/drover/staging /var/lib/drover/fences /var/lib/kubelet/checkpoints -maxdepth 1 \
			\( -name "$1*" -o -name "pod-$2" -o -name "*_$3-*" \) 2>/dev/null || :
		find /sys/fs/cgroup \( -path "*pod$(anyDriver "$2")[/.]*" -o -path "*pod$(anyDriver "$4")[/.]*" \) \( -name freezer.state -o -name cgroup.freeze \) \
			-exec grep -lxE 'FROZEN|FREEZING|1' {} + 2>/dev/null || :`
	for _, node := range Lab.Nodes {
		if node.Name != m.Status.SourceNode && node.Name != m.Status.TargetNode {
			continue
		}
		Eventually(s.T, func() error {
			traces := On(s.T, node, findTraces, string(m.UID), string(m.Status.SourcePodUID), s.Namespace, string(m.Status.TargetPodUID))
			return Expect(traces == "", "%s still has %s", node.Name, traces)
		})
	}
}

// Events returns the reasons and messages of a migration's events.
func (s *Space) Events(m *Migration) string {
	s.Helper()
	var events corev1.EventList
	require.NoError(s, API.List(s.Context(), &events, client.InNamespace(s.Namespace), client.MatchingFields{"involvedObject.uid": string(m.UID)}))
	var text strings.Builder
	for _, event := range events.Items {
		fmt.Fprintln(&text, event.Reason, event.Message)
	}
	return text.String()
}

func (s *Space) AwaitQueued(m *Migration, phase v1alpha1.Phase, reason v1alpha1.Reason) *Migration {
	s.Helper()
	m = Await(s, m, "waiting", func(m *Migration) bool { return m.Status.Reason != "" || m.Status.Phase.Final() })
	require.Equal(s, reason, m.Status.Reason, m.Status.Message)
	require.Equal(s, phase, m.Status.Phase)
	return m
}

// Announced returns when the migration entered a phase.
func (s *Space) Announced(m *Migration, phase v1alpha1.Phase) metav1.MicroTime {
	s.Helper()
	var events corev1.EventList
	require.NoError(s, API.List(s.Context(), &events, client.InNamespace(s.Namespace), client.MatchingFields{"involvedObject.uid": string(m.UID), "reason": string(phase)}))
	require.Len(s, events.Items, 1)
	return events.Items[0].EventTime
}

// Migrations are those of the space that users would count.
func (s *Space) Migrations() []Migration {
	s.Helper()
	var list v1alpha1.PodMigrationList
	require.NoError(s, API.List(s.Context(), &list, client.InNamespace(s.Namespace)))
	return slices.DeleteFunc(list.Items, func(m Migration) bool { return m.Auxiliary() })
}

// StockDrain runs kubectl drain as people do.
func (s *Space) StockDrain(node *cluster.Machine, flags ...string) string {
	s.Helper()
	s.Cleanup(func() { assert.NoError(s, Lab.Kubectl(context.Background(), "uncordon", node.Name).Run()) })
	return s.Kubectl(append([]string{"drain", node.Name, "--force", "--delete-emptydir-data", "--ignore-daemonsets", "--timeout=" + (2 * Patience).String()}, flags...)...)
}
