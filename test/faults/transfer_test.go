package faults

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// agentLink is the traffic from node1's agent to the others.
type agentLink struct{ t *testing.T }

func watchAgentLink(t *testing.T) agentLink {
	t.Helper()
	On(t, Node1, `nft 'table inet agent-link { chain out { type filter hook output priority 0; tcp dport 9478 counter; }; chain in { type filter hook input priority 0; }; }'`)
	t.Cleanup(func() { On(t, Node1, `nft delete table inet agent-link`) })
	return agentLink{t}
}

// bytes is what the kernel has sent, with all headers.
func (l agentLink) bytes() int64 {
	count, err := strconv.ParseInt(regexp.MustCompile(`bytes (\d+)`).FindStringSubmatch(On(l.t, Node1, `nft list chain inet agent-link out`))[1], 10, 64)
	require.NoError(l.t, err)
	return count
}

func (l agentLink) reset() {
	require.NotEmpty(l.t, On(l.t, Node1, `ss -HK state established dst "$1:9478"`, Node2.IPs[0].String()), "there was no connection")
}

// silence drops the targets' packets, and returns once the source has given up its connection.
func (l agentLink) silence() (lift func()) {
	On(l.t, Node1, `nft add rule inet agent-link in tcp sport 9478 drop`)
	Eventually(l.t, func() error {
		return Expect(On(l.t, Node1, `ss -Ht state established dst "$1:9478"`, Node2.IPs[0].String()) == "", "the connection stands")
	})
	return func() { On(l.t, Node1, `nft flush chain inet agent-link in`) }
}

func startWitnessed(t *testing.T, mebibytes int) (*Witness, *corev1.Pod) {
	t.Helper()
	pod := SubjectPod("app", fmt.Sprint("--memory=", mebibytes))
	w := NewSpace(t).Witness(pod)
	pod = w.Start(pod)
	w.AwaitBeat()
	return w, pod
}

// movedAtOnce requires a live move at the first attempt, with its guarantees.
func movedAtOnce(w *Witness, m *Migration) *Migration {
	w.Helper()
	m, _ = w.Succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(w, 1, m.Status.Attempt, w.Events(m))
	assert.Empty(w, m.Status.Reason)
	return w.CheckOwnGuarantees(m)
}

func TestTransferResumesAfterAResetAndAfterSilence(t *testing.T) {
	WithAgentFlags(t, Node1, "--bandwidth=24Mi")
	link := watchAgentLink(t)
	w, pod := startWitnessed(t, 128)
	m := w.Begin(Live(pod, Node2.Name))
	awaitSent := func(mebibytes int64) {
		Eventually(t, func() error { return Expect(link.bytes() > mebibytes<<20, "too little has been sent") })
	}
	awaitSent(48)
	link.reset()
	awaitSent(80)
	link.silence()()

	report := movedAtOnce(w, m).Status.CurrentSource()
	t.Logf("%d resumptions; %d MiB of memory, %d MiB sent, %d MiB on the wire", report.Resumptions, report.MemoryBytes>>20, report.SentBytes>>20, link.bytes()>>20)
	assert.GreaterOrEqual(t, report.Resumptions, int32(2))
	// Starting again at either break would take more. The rest is what the program rewrote.
	assert.Less(t, link.bytes(), report.MemoryBytes+48<<20)
	CheckOutOfTheWay(t, Node1, Node2)
}

func TestTransferInThePauseOutlastsAResetButNotAnOutage(t *testing.T) {
	link := watchAgentLink(t)
	w, pod := startWitnessed(t, 8)
	restore := StallAt(t, Node2, AfterRestore)
	m := w.Begin(Live(pod, Node2.Name))
	restore.AwaitReached()
	link.reset()
	restore.Lift()
	assert.Positive(t, movedAtOnce(w, m).Status.CurrentSource().Resumptions)

	w, pod = startWitnessed(t, 8)
	restore = StallAt(t, Node2, AfterRestore)
	m = w.Begin(Live(pod, Node2.Name))
	restore.AwaitReached()
	began := time.Now()
	lift := link.silence()
	w.AwaitBeat()
	t.Logf("the pod ran again %s after its link went silent", time.Since(began))
	lift()
	restore.Lift()
	m, _ = w.Succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(t, 2, m.Status.Attempt)
	assert.Contains(t, w.Events(m), "the link to the target's agent was down for 3s")
	w.CheckGuarantees(m)
}

func TestTransferKeepsToTheBandwidthOfItsNode(t *testing.T) {
	WithAgentFlags(t, Node1, "--bandwidth=16Mi")
	link := watchAgentLink(t)
	first, firstPod := startWitnessed(t, 40)
	second, secondPod := startWitnessed(t, 40)
	firstMove, secondMove := first.Begin(Live(firstPod, Node2.Name)), second.Begin(Live(secondPod, Node3.Name))

	link.requireRate(16<<20, 80<<20)
	movedAtOnce(first, firstMove)
	movedAtOnce(second, secondMove)
}

func TestAStandbyIsFedWithinItsOwnBandwidth(t *testing.T) {
	WithAgentFlags(t, Node1, "--standby-bandwidth=8Mi")
	link := watchAgentLink(t)
	w, pod := startWitnessed(t, 40)
	w.Kubectl("annotate", "pod", pod.Name, v1alpha1.AnnotationStandby+"=warm")

	link.requireRate(8<<20, 40<<20)
	w.AwaitStandby(pod)
}

// requireRate watches until so many bytes have been sent.
func (l agentLink) requireRate(limit float64, bytes int64) {
	// slack is a chunk, what a socket's buffer may hold back, and two pauses.
	const slack = 6 << 20
	t := l.t
	// A count was true at some moment between its two times.
	type sample struct {
		before time.Time
		bytes  int64
		after  time.Time
	}
	var samples []sample
	Eventually(t, func() error {
		samples = append(samples, sample{time.Now(), l.bytes(), time.Now()})
		return Expect(samples[len(samples)-1].bytes > bytes, "too little has been sent")
	})
	var excess float64
	for i, from := range samples {
		for _, to := range samples[i+1:] {
			excess = max(excess, float64(to.bytes-from.bytes)-limit*to.after.Sub(from.before).Seconds())
		}
	}
	t.Logf("over any span of %d samples, at most %.0f KiB more than the limit allows", len(samples), excess/1024)
	assert.Less(t, excess, float64(slack))
}

func TestTransferQueuesInOrderAcrossAControllerRestart(t *testing.T) {
	WithAgentFlags(t, Node1, "--max-outgoing=1")
	first, firstPod := startWitnessed(t, 8)
	second, secondPod := startWitnessed(t, 8)
	third, thirdPod := startWitnessed(t, 8)
	restore := StallAt(t, Node2, AfterRestore)
	firstMove := first.Begin(Live(firstPod, Node2.Name))
	restore.AwaitReached()

	hurried := Live(secondPod, Node3.Name)
	hurried.TimeoutSeconds = 15
	secondMove := second.AwaitQueued(second.Begin(hurried), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	assert.Contains(t, third.Kubectl("drover", "check", thirdPod.Name), "Live", "a dry run does not queue")
	var progress string
	var following sync.WaitGroup
	following.Go(func() {
		progress, _ = third.Try("drover", "migrate", thirdPod.Name, "--to", Node3.Name, "--keep-name=false")
	})
	var listed v1alpha1.PodMigrationList
	Eventually(t, func() error {
		err := API.List(t.Context(), &listed, client.InNamespace(third.Namespace))
		return errors.Join(err, Expect(len(listed.Items) == 1 && !listed.Items[0].Spec.DryRun, "there is no migration"))
	})
	thirdMove := third.AwaitQueued(&listed.Items[0], v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)

	require.NoError(t, Lab.Kubectl(t.Context(), "-n", "drover-system", "delete", "pods", "--all").Run())
	Eventually(t, func() error {
		return Expect(time.Since(secondMove.Status.Deadline.Time) > time.Second, "its time has not passed")
	})
	second.AwaitQueued(secondMove, v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	require.Len(t, second.Pods(), 1)
	assert.Equal(t, secondPod.ResourceVersion, second.Pods()[0].ResourceVersion, "a queued pod is untouched")

	restore.Lift()
	var copied metav1.MicroTime
	for i, w := range []*Witness{first, second, third} {
		m := movedAtOnce(w, []*Migration{firstMove, secondMove, thirdMove}[i])
		assert.True(t, copied.Time.Before(w.Announced(m, v1alpha1.PhaseCopying).Time), "move %d copied before its turn", i+1)
		copied = w.Announced(m, v1alpha1.PhaseFinishing)
	}
	following.Wait()
	assert.Regexp(t, `Queued +Waiting for its turn \(SourceBusy\).* 2 ahead`, progress)
}

func TestTransferWaitsForABusyTargetThatTheSchedulerChose(t *testing.T) {
	for _, flag := range []string{"--max-incoming=1", "--staging-limit=64Mi"} {
		t.Run(flag, func(t *testing.T) {
			WithAgentFlags(t, Node2, flag)
			Cordon(t, Node3)
			first, firstPod := startWitnessed(t, 32)
			second, secondPod := startWitnessed(t, 32)
			restore := StallAt(t, Node2, AfterRestore)
			firstMove := first.Begin(Live(firstPod, ""))
			restore.AwaitReached()
			secondMove := second.AwaitQueued(second.Begin(Live(secondPod, "")), v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)
			restore.Lift()
			movedAtOnce(first, firstMove)
			movedAtOnce(second, secondMove)
		})
	}
}

func TestTransferPastTheStagingLimitIsRefused(t *testing.T) {
	WithAgentFlags(t, Node2, "--staging-limit=32Mi")
	w, pod := startWitnessed(t, 48)
	m := w.FailedWith(w.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, m.Status.Message, "--staging-limit of 32 MiB")
	w.CheckOwnGuarantees(m)

	// This one grows after it was measured.
	w, pod = startWitnessed(t, 8)
	startTarget := Stop(t, Node2, cluster.Agent)
	m = w.AwaitPhase(w.Begin(Live(pod, Node2.Name)), v1alpha1.PhaseParking)
	w.Shell(pod, "main", "dd if=/dev/urandom of=/grown bs=1M count=64")
	startTarget()
	m = w.FailedWith(m, v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, m.Status.Message, "more would pass the --staging-limit")
	assert.Less(t, m.Status.CurrentSource().SentBytes, int64(48<<20))
	w.CheckGuarantees(m)
}
