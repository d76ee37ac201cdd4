//go:build faults

package test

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
)

// agentLink is the traffic from node1's agent to the others.
type agentLink struct{ t *testing.T }

func watchAgentLink(t *testing.T) agentLink {
	t.Helper()
	on(t, node1, `nft 'table inet agent-link { chain out { type filter hook output priority 0; tcp dport 9478 counter; }; chain in { type filter hook input priority 0; }; }'`)
	t.Cleanup(func() { on(t, node1, `nft delete table inet agent-link`) })
	return agentLink{t}
}

// bytes is what the kernel has sent, with all headers.
func (l agentLink) bytes() int64 {
	count, err := strconv.ParseInt(regexp.MustCompile(`bytes (\d+)`).FindStringSubmatch(on(l.t, node1, `nft list chain inet agent-link out`))[1], 10, 64)
	require.NoError(l.t, err)
	return count
}

func (l agentLink) reset() {
	require.NotEmpty(l.t, on(l.t, node1, `ss -HK state established dst "$1:9478"`, node2.IPs[0].String()), "there was no connection")
}

// silence drops the targets' packets, and returns once the source has given up its connection.
func (l agentLink) silence() (lift func()) {
	on(l.t, node1, `nft add rule inet agent-link in tcp sport 9478 drop`)
	eventually(l.t, func() error {
		return expect(on(l.t, node1, `ss -Ht state established dst "$1:9478"`, node2.IPs[0].String()) == "", "the connection stands")
	})
	return func() { on(l.t, node1, `nft flush chain inet agent-link in`) }
}

func startWitnessed(t *testing.T, mebibytes int) (*witness, *corev1.Pod) {
	t.Helper()
	pod := subjectPod("app", fmt.Sprint("--memory=", mebibytes))
	w := newSpace(t).witness(pod)
	pod = w.start(pod)
	w.awaitBeat()
	return w, pod
}

// movedAtOnce requires a live move at the first attempt, with its guarantees.
func (w *witness) movedAtOnce(m *migration) *migration {
	w.Helper()
	m, _ = w.succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(w, 1, m.Status.Attempt, w.events(m))
	assert.Empty(w, m.Status.Reason)
	return w.checkOwnGuarantees(m)
}

func TestTransferResumesAfterAResetAndAfterSilence(t *testing.T) {
	withAgentFlags(t, node1, "--bandwidth=24Mi")
	link := watchAgentLink(t)
	w, pod := startWitnessed(t, 128)
	m := w.begin(live(pod, node2.Name))
	awaitSent := func(mebibytes int64) {
		eventually(t, func() error { return expect(link.bytes() > mebibytes<<20, "too little has been sent") })
	}
	awaitSent(48)
	link.reset()
	awaitSent(80)
	link.silence()()

	report := w.movedAtOnce(m).Status.CurrentSource()
	t.Logf("%d resumptions; %d MiB of memory, %d MiB sent, %d MiB on the wire", report.Resumptions, report.MemoryBytes>>20, report.SentBytes>>20, link.bytes()>>20)
	assert.GreaterOrEqual(t, report.Resumptions, int32(2))
	// Starting again at either break would take more. The rest is what the program rewrote.
	assert.Less(t, link.bytes(), report.MemoryBytes+48<<20)
	checkOutOfTheWay(t, node1, node2)
}

func TestTransferInThePauseOutlastsAResetButNotAnOutage(t *testing.T) {
	link := watchAgentLink(t)
	w, pod := startWitnessed(t, 8)
	restore := stallAt(t, node2, afterRestore)
	m := w.begin(live(pod, node2.Name))
	restore.awaitReached()
	link.reset()
	restore.lift()
	assert.Positive(t, w.movedAtOnce(m).Status.CurrentSource().Resumptions)

	w, pod = startWitnessed(t, 8)
	restore = stallAt(t, node2, afterRestore)
	m = w.begin(live(pod, node2.Name))
	restore.awaitReached()
	began := time.Now()
	lift := link.silence()
	w.awaitBeat()
	t.Logf("the pod ran again %s after its link went silent", time.Since(began))
	lift()
	restore.lift()
	m, _ = w.succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(t, 2, m.Status.Attempt)
	assert.Contains(t, w.events(m), "the link to the target's agent was down for 3s")
	w.checkGuarantees(m)
}

func TestTransferKeepsToTheBandwidthOfItsNode(t *testing.T) {
	// slack is a chunk, what a socket's buffer may hold back, and the two pauses.
	const limit, slack = 16 << 20, 6 << 20
	withAgentFlags(t, node1, "--bandwidth=16Mi")
	link := watchAgentLink(t)
	first, firstPod := startWitnessed(t, 40)
	second, secondPod := startWitnessed(t, 40)
	firstMove, secondMove := first.begin(live(firstPod, node2.Name)), second.begin(live(secondPod, node3.Name))

	// A count was true at some moment between its two times.
	type sample struct {
		before time.Time
		bytes  int64
		after  time.Time
	}
	var samples []sample
	eventually(t, func() error {
		samples = append(samples, sample{time.Now(), link.bytes(), time.Now()})
		return expect(samples[len(samples)-1].bytes > 80<<20, "too little has been sent")
	})
	var excess float64
	for i, from := range samples {
		for _, to := range samples[i+1:] {
			excess = max(excess, float64(to.bytes-from.bytes)-limit*to.after.Sub(from.before).Seconds())
		}
	}
	t.Logf("over any span of %d samples, at most %.0f KiB more than the limit allows", len(samples), excess/1024)
	assert.Less(t, excess, float64(slack))
	first.movedAtOnce(firstMove)
	second.movedAtOnce(secondMove)
}

func TestTransferQueuesInOrderAcrossAControllerRestart(t *testing.T) {
	withAgentFlags(t, node1, "--max-outgoing=1")
	first, firstPod := startWitnessed(t, 8)
	second, secondPod := startWitnessed(t, 8)
	third, thirdPod := startWitnessed(t, 8)
	restore := stallAt(t, node2, afterRestore)
	firstMove := first.begin(live(firstPod, node2.Name))
	restore.awaitReached()

	hurried := live(secondPod, node3.Name)
	hurried.TimeoutSeconds = 15
	secondMove := second.awaitQueued(second.begin(hurried), v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	assert.Contains(t, third.kubectl("drover", "check", thirdPod.Name), "Live", "a dry run does not queue")
	var progress string
	var following sync.WaitGroup
	following.Go(func() { progress, _ = third.try("drover", "migrate", thirdPod.Name, "--to", node3.Name) })
	var listed v1alpha1.PodMigrationList
	eventually(t, func() error {
		err := api.List(t.Context(), &listed, client.InNamespace(third.namespace))
		return errors.Join(err, expect(len(listed.Items) == 1 && !listed.Items[0].Spec.DryRun, "there is no migration"))
	})
	thirdMove := third.awaitQueued(&listed.Items[0], v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)

	require.NoError(t, lab.Kubectl(t.Context(), "-n", "drover-system", "delete", "pods", "--all").Run())
	eventually(t, func() error {
		return expect(time.Since(secondMove.Status.Deadline.Time) > time.Second, "its time has not passed")
	})
	second.awaitQueued(secondMove, v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	require.Len(t, second.pods(), 1)
	assert.Equal(t, secondPod.ResourceVersion, second.pods()[0].ResourceVersion, "a queued pod is untouched")

	restore.lift()
	var copied metav1.MicroTime
	for i, w := range []*witness{first, second, third} {
		m := w.movedAtOnce([]*migration{firstMove, secondMove, thirdMove}[i])
		assert.True(t, copied.Time.Before(w.announced(m, v1alpha1.PhaseCopying).Time), "move %d copied before its turn", i+1)
		copied = w.announced(m, v1alpha1.PhaseFinishing)
	}
	following.Wait()
	assert.Regexp(t, `Queued +Waiting for its turn \(SourceBusy\).* 2 ahead`, progress)
}

func TestTransferWaitsForABusyTargetThatTheSchedulerChose(t *testing.T) {
	for _, flag := range []string{"--max-incoming=1", "--staging-limit=64Mi"} {
		t.Run(flag, func(t *testing.T) {
			withAgentFlags(t, node2, flag)
			cordon(t, node3)
			first, firstPod := startWitnessed(t, 32)
			second, secondPod := startWitnessed(t, 32)
			restore := stallAt(t, node2, afterRestore)
			firstMove := first.begin(live(firstPod, ""))
			restore.awaitReached()
			secondMove := second.awaitQueued(second.begin(live(secondPod, "")), v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)
			restore.lift()
			first.movedAtOnce(firstMove)
			second.movedAtOnce(secondMove)
		})
	}
}

func TestTransferPastTheStagingLimitIsRefused(t *testing.T) {
	withAgentFlags(t, node2, "--staging-limit=32Mi")
	w, pod := startWitnessed(t, 48)
	m := w.failed(w.begin(live(pod, node2.Name)), v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, m.Status.Message, "--staging-limit of 32 MiB")
	w.checkOwnGuarantees(m)

	// This one grows after it was measured.
	w, pod = startWitnessed(t, 8)
	startTarget := stop(t, node2, cluster.Agent)
	m = w.awaitPhase(w.begin(live(pod, node2.Name)), v1alpha1.PhaseParking)
	w.shell(pod, "main", "dd if=/dev/urandom of=/grown bs=1M count=64")
	startTarget()
	m = w.failed(m, v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, m.Status.Message, "more would pass the --staging-limit")
	assert.Less(t, m.Status.CurrentSource().SentBytes, int64(48<<20))
	w.checkGuarantees(m)
}
