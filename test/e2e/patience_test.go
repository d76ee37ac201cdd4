package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

// pinned makes a pod fit no other node than its own.
func pinned(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	return pod
}

func migrationOf(s *Space, pod *corev1.Pod) (m *Migration) {
	s.Helper()
	Eventually(s.T, func() error {
		all := s.Migrations()
		i := slices.IndexFunc(all, func(m Migration) bool { return m.Spec.PodName == pod.Name && m.Spec.Standby == "" })
		if i >= 0 {
			m = &all[i]
		}
		return Expect(i >= 0, "pod %s has no migration", pod.Name)
	})
	return m
}

func TestAnEvictionWaitsForProgressAndNotForAStall(t *testing.T) {
	Long(t)
	const stall = 10 * time.Second
	withStore(t, "")
	withControllerFlag(t, fmt.Sprint("--eviction-stall=", stall))
	WithAgentFlags(t, Node1, "--bandwidth=1Mi", "--max-outgoing=1")
	s := NewSpace(t)
	before := map[string]report.State{}
	for _, app := range []string{"first", "second"} {
		s.Create(DeploymentOf(Preferring(Node1, SubjectPod(app, "--memory=16")), 1))
		before[app] = s.State(s.PodOf(app))
	}
	s.Create(DeploymentOf(pinned(SubjectPod("nowhere")), 1))
	nowhere := s.PodOf("nowhere")

	output := s.StockDrain(Node1, "--pod-selector=app in (first,second,nowhere)")

	for app, state := range before {
		s.RequireSame(AddressOf(s.PodOf(app), SubjectPort), state)
	}
	assert.True(t, slices.ContainsFunc(s.Migrations(), func(m Migration) bool {
		return m.Status.Phase == v1alpha1.PhaseSucceeded && m.Status.CompletionTime.Sub(m.CreationTimestamp.Time) > 3*stall
	}), "one has waited in the queue, and then copied, each for longer than a stall")
	assert.Contains(t, s.FailedWith(migrationOf(s, nowhere), v1alpha1.ReasonTargetFull).Status.Message, "--eviction-stall")
	assert.Regexp(t, "evicted without its state.*--eviction-stall", output)
}

func TestUnderADeadlineWhatFitsMovesFirst(t *testing.T) {
	Long(t)
	WithAgentFlags(t, Node1, "--bandwidth=2Mi", "--max-outgoing=1")
	s := newDrainSpace(t)
	pods := map[string]*corev1.Pod{}
	for app, memory := range map[string]string{"a-large": "--memory=256", "b-small": "--memory=1"} {
		pod := Preferring(Node1, SubjectPod(app, memory))
		pod.Labels["drained"], pod.Spec.TerminationGracePeriodSeconds = "true", new(int64(1))
		s.Create(DeploymentOf(pod, 1))
		pods[app] = s.PodOf(app)
		s.State(pods[app])
	}

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{
		Concurrency: 1, Deadline: new(metav1.NewTime(time.Now().Add(45 * time.Second))),
		PodSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"drained": "true"}},
	}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{pods["a-large"].Name: "Evicted", pods["b-small"].Name: "Moved"}, outcomes(s, drain))
	assert.Contains(t, migrationOf(s, pods["a-large"]).Status.Message, "spec.deadline of NodeDrain "+drain.Name)
}

func TestPodsThatFitNowhereHoldUpNoEviction(t *testing.T) {
	Long(t)
	for _, name := range []string{"one", "two"} {
		stuck := NewSpace(t)
		m := stuck.Begin(Live(stuck.Start(pinned(SubjectPod(name))), ""))
		Await(stuck, m, "unplaced", func(m *Migration) bool { return m.Status.Ledger.Unplaced })
	}
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("web")), 1))
	pod := s.PodOf("web")
	before := s.State(pod)

	assert.True(t, apierrors.IsNotFound(keepEvicting(s, pod.Name)))

	s.RequireSame(AddressOf(s.PodOf("web"), SubjectPort), before)
}

func TestANamespaceLeavesAPlaceAndAnEvictionGoesFirst(t *testing.T) {
	Long(t)
	greedy, other, late, evicted := NewSpace(t), NewSpace(t), NewSpace(t), NewSpace(t)
	first, second := greedy.Start(SubjectPod("first")), greedy.Start(SubjectPod("second"))
	modest, asked, leaving := other.Start(SubjectPod("modest")), late.Start(SubjectPod("asked")), evicted.Start(SubjectPod("leaving"))
	onNode2, onNode3 := StallAt(t, Node2, AfterRestore), StallAt(t, Node3, AfterRestore)

	greedy.Begin(Live(first, Node2.Name))
	onNode2.AwaitReached()
	waiting := greedy.AwaitQueued(greedy.Begin(Live(second, Node3.Name)), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	assert.Contains(t, waiting.Status.Message, "kept for other namespaces")
	other.Begin(Live(modest, Node3.Name))
	onNode3.AwaitReached()
	askedMove := late.AwaitQueued(late.Begin(Live(asked, Node3.Name)), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	require.True(t, apierrors.IsTooManyRequests(evicted.Evict(leaving.Name)))
	eviction := evicted.AwaitQueued(migrationOf(evicted, leaving), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)

	onNode3.Lift()
	Await(evicted, eviction, "under way", func(m *Migration) bool { return m.Status.TargetPod != "" })
	onNode2.Lift()
	evicted.AwaitPhase(eviction, v1alpha1.PhaseSucceeded)
	late.AwaitPhase(askedMove, v1alpha1.PhaseSucceeded)
	greedy.AwaitPhase(waiting, v1alpha1.PhaseSucceeded)
	assert.True(t, evicted.Announced(eviction, v1alpha1.PhaseScheduling).Time.Before(late.Announced(askedMove, v1alpha1.PhaseScheduling).Time))
}

func TestACopyElsewhereIsNoProgressForAnEvictionBehindAStall(t *testing.T) {
	Long(t)
	withControllerFlag(t, "--eviction-stall=10s")
	WithAgentFlags(t, Node1, "--max-outgoing=1")
	WithAgentFlags(t, Node3, "--bandwidth=1Mi")
	far, stalled, s := NewSpace(t), NewSpace(t), NewSpace(t)
	large := SubjectPod("large", "--memory=256")
	large.Spec.NodeName = Node3.Name
	large, stuck, leaving := far.Start(large), stalled.Start(SubjectPod("stuck")), s.Start(SubjectPod("leaving"))
	far.State(large)
	elsewhere := far.AwaitPhase(far.Begin(Live(large, Node2.Name)), v1alpha1.PhaseCopying)
	dump := StallAt(t, Node1, AfterDump)
	stalled.Begin(Live(stuck, Node3.Name))
	dump.AwaitReached()

	require.NoError(t, keepEvicting(s, leaving.Name))

	assert.Regexp(t, "its turn.*--max-outgoing.*--eviction-stall", s.FailedWith(migrationOf(s, leaving), v1alpha1.ReasonDeadlineExceeded).Status.Message)
	far.AwaitPhase(elsewhere, v1alpha1.PhaseCopying)
}

// evictAs evicts a new pod in the name of a ServiceAccount, and returns the first answer of the webhook or the API server.
func evictAs(s *Space, account string) (err error) {
	s.Helper()
	s.Start(SubjectPod(account))
	s.Kubectl("create", "role", account, "--verb=create", "--resource=pods/eviction")
	s.Kubectl("create", "rolebinding", account, "--role="+account, "--serviceaccount="+s.Namespace+":"+account)
	Eventually(s.T, func() error {
		command := Lab.Kubectl(s.Context(), "--as=system:serviceaccount:"+s.Namespace+":"+account, "create", "-f", "-",
			"--raw", "/api/v1/namespaces/"+s.Namespace+"/pods/"+account+"/eviction")
		command.Stdin = strings.NewReader(fmt.Sprintf(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": %q}}`, account))
		_, err = cluster.Output(command)
		return Expect(err == nil || !strings.Contains(err.Error(), "Forbidden"), "%v", err)
	})
	return err
}

func TestAnEvictionThatMeansARestartGoesAhead(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	for _, account := range []string{"vpa-updater", "argo-rollouts"} {
		assert.NoError(t, evictAs(s, account), account)
	}
	assert.Empty(t, s.Migrations())
}

func TestTheRequestersThatMeanARestartAreASetting(t *testing.T) {
	Long(t)
	withControllerFlag(t, "--restart-requesters=system:serviceaccount:*:resizer")
	s := NewSpace(t)

	require.NoError(t, evictAs(s, "resizer"))
	require.Empty(t, s.Migrations())
	_ = evictAs(s, "vpa-updater") // kubectl retries, and may see the end of the move.
	assert.NotEmpty(t, s.Migrations())
}
