package test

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
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/subject/report"
)

// pinned makes a pod fit no other node than its own.
func pinned(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	return pod
}

func (s *space) migrationOf(pod *corev1.Pod) (m *migration) {
	s.Helper()
	eventually(s.T, func() error {
		all := s.migrations()
		i := slices.IndexFunc(all, func(m migration) bool { return m.Spec.PodName == pod.Name })
		if i >= 0 {
			m = &all[i]
		}
		return expect(i >= 0, "pod %s has no migration", pod.Name)
	})
	return m
}

func (s *space) awaitQueued(m *migration, phase v1alpha1.Phase, reason v1alpha1.Reason) *migration {
	s.Helper()
	m = await(s, m, "waiting", func(m *migration) bool { return m.Status.Reason != "" || m.Status.Phase.Final() })
	require.Equal(s, reason, m.Status.Reason, m.Status.Message)
	require.Equal(s, phase, m.Status.Phase)
	return m
}

// announced returns when the migration entered a phase.
func (s *space) announced(m *migration, phase v1alpha1.Phase) metav1.MicroTime {
	s.Helper()
	var events corev1.EventList
	require.NoError(s, api.List(s.Context(), &events, client.InNamespace(s.namespace), client.MatchingFields{"involvedObject.uid": string(m.UID), "reason": string(phase)}))
	require.Len(s, events.Items, 1)
	return events.Items[0].EventTime
}

func TestAnEvictionWaitsForProgressAndNotForAStall(t *testing.T) {
	long(t)
	const stall = 10 * time.Second
	withControllerFlag(t, fmt.Sprint("--eviction-stall=", stall))
	withAgentFlags(t, node1, "--bandwidth=1Mi", "--max-outgoing=1")
	s := newSpace(t)
	before := map[string]report.State{}
	for _, app := range []string{"first", "second"} {
		s.create(deploymentOf(preferring(node1, subjectPod(app, "--memory=16")), 1))
		before[app] = s.state(s.podOf(app))
	}
	s.create(deploymentOf(pinned(subjectPod("nowhere")), 1))
	nowhere := s.podOf("nowhere")

	output := s.stockDrain(node1, "--pod-selector=app in (first,second,nowhere)")

	for app, state := range before {
		s.requireSame(addressOf(s.podOf(app), subjectPort), state)
	}
	assert.True(t, slices.ContainsFunc(s.migrations(), func(m migration) bool {
		return m.Status.Phase == v1alpha1.PhaseSucceeded && m.Status.CompletionTime.Sub(m.CreationTimestamp.Time) > 3*stall
	}), "one has waited in the queue, and then copied, each for longer than a stall")
	assert.Contains(t, s.failed(s.migrationOf(nowhere), v1alpha1.ReasonTargetFull).Status.Message, "--eviction-stall")
	assert.Regexp(t, "evicted without its state.*--eviction-stall", output)
}

func TestUnderADeadlineWhatFitsMovesFirst(t *testing.T) {
	long(t)
	withAgentFlags(t, node1, "--bandwidth=2Mi", "--max-outgoing=1")
	s := newDrainSpace(t)
	pods := map[string]*corev1.Pod{}
	for app, memory := range map[string]string{"a-large": "--memory=256", "b-small": "--memory=1"} {
		pod := preferring(node1, subjectPod(app, memory))
		pod.Labels["drained"], pod.Spec.TerminationGracePeriodSeconds = "true", new(int64(1))
		s.create(deploymentOf(pod, 1))
		pods[app] = s.podOf(app)
		s.state(pods[app])
	}

	drain := s.awaitDrain(s.beginDrain(v1alpha1.NodeDrainSpec{
		Concurrency: 1, Deadline: new(metav1.NewTime(time.Now().Add(45 * time.Second))),
		PodSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"drained": "true"}},
	}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{pods["a-large"].Name: "Evicted", pods["b-small"].Name: "Moved"}, s.outcomes(drain))
	assert.Contains(t, s.migrationOf(pods["a-large"]).Status.Message, "spec.deadline of NodeDrain "+drain.Name)
}

func TestPodsThatFitNowhereHoldUpNoEviction(t *testing.T) {
	long(t)
	for _, name := range []string{"one", "two"} {
		stuck := newSpace(t)
		m := stuck.begin(live(stuck.start(pinned(subjectPod(name))), ""))
		await(stuck, m, "unplaced", func(m *migration) bool { return m.Status.Ledger.Unplaced })
	}
	s := newSpace(t)
	s.create(deploymentOf(preferring(node1, subjectPod("web")), 1))
	pod := s.podOf("web")
	before := s.state(pod)

	assert.True(t, apierrors.IsNotFound(s.keepEvicting(pod.Name)))

	s.requireSame(addressOf(s.podOf("web"), subjectPort), before)
}

func TestANamespaceLeavesAPlaceAndAnEvictionGoesFirst(t *testing.T) {
	long(t)
	greedy, other, late, evicted := newSpace(t), newSpace(t), newSpace(t), newSpace(t)
	first, second := greedy.start(subjectPod("first")), greedy.start(subjectPod("second"))
	modest, asked, leaving := other.start(subjectPod("modest")), late.start(subjectPod("asked")), evicted.start(subjectPod("leaving"))
	onNode2, onNode3 := stallAt(t, node2, afterRestore), stallAt(t, node3, afterRestore)

	greedy.begin(live(first, node2.Name))
	onNode2.awaitReached()
	waiting := greedy.awaitQueued(greedy.begin(live(second, node3.Name)), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	assert.Contains(t, waiting.Status.Message, "kept for other namespaces")
	other.begin(live(modest, node3.Name))
	onNode3.awaitReached()
	askedMove := late.awaitQueued(late.begin(live(asked, node3.Name)), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	require.True(t, apierrors.IsTooManyRequests(evicted.evict(leaving.Name)))
	eviction := evicted.awaitQueued(evicted.migrationOf(leaving), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)

	onNode3.lift()
	await(evicted, eviction, "under way", func(m *migration) bool { return m.Status.TargetPod != "" })
	onNode2.lift()
	evicted.awaitPhase(eviction, v1alpha1.PhaseSucceeded)
	late.awaitPhase(askedMove, v1alpha1.PhaseSucceeded)
	greedy.awaitPhase(waiting, v1alpha1.PhaseSucceeded)
	assert.True(t, evicted.announced(eviction, v1alpha1.PhaseScheduling).Time.Before(late.announced(askedMove, v1alpha1.PhaseScheduling).Time))
}

func TestACopyElsewhereIsNoProgressForAnEvictionBehindAStall(t *testing.T) {
	long(t)
	withControllerFlag(t, "--eviction-stall=10s")
	withAgentFlags(t, node1, "--max-outgoing=1")
	withAgentFlags(t, node3, "--bandwidth=1Mi")
	far, stalled, s := newSpace(t), newSpace(t), newSpace(t)
	large := subjectPod("large", "--memory=256")
	large.Spec.NodeName = node3.Name
	large, stuck, leaving := far.start(large), stalled.start(subjectPod("stuck")), s.start(subjectPod("leaving"))
	far.state(large)
	elsewhere := far.awaitPhase(far.begin(live(large, node2.Name)), v1alpha1.PhaseCopying)
	dump := stallAt(t, node1, afterDump)
	stalled.begin(live(stuck, node3.Name))
	dump.awaitReached()

	require.NoError(t, s.keepEvicting(leaving.Name))

	assert.Regexp(t, "its turn.*--max-outgoing.*--eviction-stall", s.failed(s.migrationOf(leaving), v1alpha1.ReasonDeadlineExceeded).Status.Message)
	far.awaitPhase(elsewhere, v1alpha1.PhaseCopying)
}

// evictAs evicts a new pod in the name of a ServiceAccount, and returns the first answer of the webhook or the API server.
func (s *space) evictAs(account string) (err error) {
	s.Helper()
	s.start(subjectPod(account))
	s.kubectl("create", "role", account, "--verb=create", "--resource=pods/eviction")
	s.kubectl("create", "rolebinding", account, "--role="+account, "--serviceaccount="+s.namespace+":"+account)
	eventually(s.T, func() error {
		command := lab.Kubectl(s.Context(), "--as=system:serviceaccount:"+s.namespace+":"+account, "create", "-f", "-",
			"--raw", "/api/v1/namespaces/"+s.namespace+"/pods/"+account+"/eviction")
		command.Stdin = strings.NewReader(fmt.Sprintf(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": %q}}`, account))
		_, err = cluster.Output(command)
		return expect(err == nil || !strings.Contains(err.Error(), "Forbidden"), "%v", err)
	})
	return err
}

func TestAnEvictionThatMeansARestartGoesAhead(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	for _, account := range []string{"vpa-updater", "argo-rollouts"} {
		assert.NoError(t, s.evictAs(account), account)
	}
	assert.Empty(t, s.migrations())
}

func TestTheRequestersThatMeanARestartAreASetting(t *testing.T) {
	long(t)
	withControllerFlag(t, "--restart-requesters=system:serviceaccount:*:resizer")
	s := newSpace(t)

	require.NoError(t, s.evictAs("resizer"))
	require.Empty(t, s.migrations())
	_ = s.evictAs("vpa-updater") // kubectl retries, and may see the end of the move.
	assert.NotEmpty(t, s.migrations())
}
