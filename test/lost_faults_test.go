//go:build faults

package test

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// These faults are never lifted, or not in time to help.

// declareOff runs the command that the status gives for a silent node.
func (c *cell) declareOff(node *cluster.Machine) (untaint func()) {
	command := regexp.MustCompile(`run: kubectl (taint node ` + node.Name + ` .*)$`)
	c.await("explained", func(m *migration) bool { return command.MatchString(m.Status.Message) })
	untaint = sync.OnceFunc(func() {
		assert.NoError(c, lab.Kubectl(context.Background(), "taint", "node", node.Name, corev1.TaintNodeOutOfService+"-").Run())
	})
	c.Cleanup(untaint)
	c.kubectl(strings.Fields(command.FindStringSubmatch(c.m.Status.Message)[1])...)
	return untaint
}

func TestATargetLostAfterGoIsSettledByTheCommandInTheStatus(t *testing.T) {
	allowHolds(t)
	c := reachPoints(t, []point{atCommitted})[0]
	plug := c.unplug(node2)

	untaint := c.declareOff(node2)

	c.awaitBeat()
	assert.Equal(t, c.instance, c.askOver(c.conn))
	c.release()
	plug()
	m := c.awaitPhase(c.m, v1alpha1.PhaseFailed)
	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	untaint()
	c.checkGuarantees(m)
}

func TestASourceThawsThoughItsAgentHangsAndNothingElseAnswers(t *testing.T) {
	allowHolds(t)
	c := reachPoints(t, []point{atBothHeld})[0]
	startAPI := apiServerDies(t)
	agent, err := node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// The supervisor must not bring it back once the guard has killed it.
	on(t, node1, `mv /opt/drover/bin/drover-agent /opt/drover/bin/drover-agent.away; kill -STOP "$1"`, strconv.Itoa(agent.PID))
	reinstall := sync.OnceFunc(func() { on(t, node1, `mv /opt/drover/bin/drover-agent.away /opt/drover/bin/drover-agent`) })
	t.Cleanup(reinstall)
	c.release()

	c.awaitBeat()
	assert.Equal(t, c.instance, c.askOver(c.conn))

	reinstall()
	startAPI()
	assert.True(t, movedLive(c.checkGuarantees(c.m)))
}

func TestADumpThatHangsIsKilledAtTheDeadline(t *testing.T) {
	allowHolds(t)
	s := newSpace(t)
	pod := subjectPod("stuck")
	w := s.witness(pod)
	how := live(s.start(pod), node2.Name)
	how.TimeoutSeconds = 20
	m := s.beginHeld(how, v1alpha1.PhasePending)
	hold := s.holdCRIU(m, node1, afterDump)
	s.holdIn(m, "")
	hold.awaitPID()

	assert.Equal(t, v1alpha1.ReasonDeadlineExceeded, w.checkGuarantees(m).Status.Reason)
}

func TestAProgramDiesWithItsPageServerRatherThanReadZeros(t *testing.T) {
	allowHolds(t)
	s := newSpace(t)
	pod := subjectPod("loading", "--memory=256")
	w := s.witness(pod)
	m := s.beginHeld(live(s.start(pod), node2.Name), v1alpha1.PhasePending)
	hold := s.holdCRIU(m, node2, "post-resume")
	s.holdIn(m, "")
	hold.awaitPID()
	m = await(s, m, "placed", func(m *migration) bool { return m.Status.TargetPodUID != "" })

	// The shim goes in the instant in which it has thawed the program, long before it has loaded it.
	strike := node2.Command(t.Context(), "sh", "-ec", eachTask+`
		shim=$(sed -n 's/^PPid://p' /proc/"$pid"/status)
		state=$(find /sys/fs/cgroup -path "*/pod$1/*" \( -name freezer.state -o -name cgroup.freeze \) -exec grep -lxE 'FROZEN|1' {} +)
		echo ready
		while read -r now <"$state" && [ "$now" != THAWED ] && [ "$now" != 0 ]; do :; done
		kill -KILL $shim; done`, "sh", string(m.Status.TargetPodUID), "sandbox")
	output, err := strike.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, strike.Start())
	_, err = output.Read(make([]byte, 1))
	require.NoError(t, err)
	w.allowLoss()
	hold.release()
	require.NoError(t, strike.Wait())

	assert.Equal(t, v1alpha1.ReasonTargetLost, w.checkGuarantees(m).Status.Reason)
}

// keepControllerOff moves the controller elsewhere, for a test in which the node is lost.
func keepControllerOff(t *testing.T, node *cluster.Machine) {
	if slices.ContainsFunc(controllerPods(t), func(pod corev1.Pod) bool { return pod.Spec.NodeName == node.Name }) {
		uncordon := cordon(t, node)
		stopController(t)()
		uncordon()
	}
}

func (c *cell) loseSource() (boot func()) {
	startKubelet := stop(c.T, c.source, cluster.Kubelet)
	startAgent := killWithGuard(c.T, c.source)
	killFrozen(c.T, c.source, c.pod.UID)
	return func() {
		startAgent()
		startKubelet()
		awaitReady(c.T, c.source)
	}
}

func awaitReady(t *testing.T, node *cluster.Machine) {
	eventually(t, func() error {
		var now corev1.Node
		return errors.Join(api.Get(t.Context(), client.ObjectKey{Name: node.Name}, &now), expect(len(now.Spec.Taints) == 0, "%s has the taints %v", node.Name, now.Spec.Taints))
	})
}

func TestAWholeCopyOutlastsTheDeadlineAndItsAgentAndResumesOnceItsSourceIsDeclaredOff(t *testing.T) {
	keepControllerOff(t, node1)
	allowHolds(t)
	c := reachBothHeld(t, subjectPod("moving"), func(how *spec) { how.TimeoutSeconds = 30 })
	boot := c.loseSource()
	c.release()
	c.await("held past its deadline", func(m *migration) bool {
		return m.Status.Phase == v1alpha1.PhaseUndoing && m.Status.CurrentTarget().State == v1alpha1.TargetHeld
	})
	restart(t, node2, cluster.Agent)
	untaint := c.declareOff(node1)

	c.await("told to resume", func(m *migration) bool { return m.Status.HeldCopy == v1alpha1.HeldCopyResume })
	c.awaitBeat()
	m := c.awaitPhase(c.m, v1alpha1.PhaseSucceeded)
	assert.Contains(t, m.Status.Message, "node1 was lost before the commit")
	untaint()
	boot()
	assert.Equal(t, c.instance, c.state(c.space.pod(m.Status.TargetPod)).Instance)
	c.checkGuarantees(m)
}

func TestAWholeCopyResumesByItselfIfItsSourceDiesAfterGo(t *testing.T) {
	allowHolds(t)
	c := reachPoints(t, []point{atCommitted})[0]
	start := killWithGuard(t, c.source)

	c.awaitBeat()

	c.release()
	start()
	assert.True(t, movedLive(c.checkGuarantees(c.m)))
}

func TestAStockRuntimePodOutlivesATargetThatIsLostAfterItsDeletion(t *testing.T) {
	keepControllerOff(t, node2)
	allowHolds(t)
	var plug func()
	c := deleteForCommit(t, func(c *cell) { plug = c.unplug(node2) })
	// The checkpoint is stored while the old pod lasts, however long the operator takes.
	eventually(t, func() error {
		_, err := node1.Run(t.Context(), "test", "-e", "/var/lib/drover/staging/"+string(c.m.UID)+"-1/.stored/index.json")
		return err
	})
	untaint := c.declareOff(node2)

	m := c.awaitPhase(c.m, v1alpha1.PhaseFailed)

	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "restored from its checkpoint")
	plug()
	untaint()
	awaitReady(t, node2)
	c.checkGuarantees(m)
}

func TestAVolumeThatNeverFlushesKeepsNoPodFrozen(t *testing.T) {
	allowHolds(t)
	s := newSpace(t)
	volume, _ := s.claim("data", corev1.ReadWriteMany)
	pod := withLog(subjectPod("writer"), volume)
	w := s.witness(pod)
	m := s.beginHeld(live(s.start(pod), node2.Name), v1alpha1.PhasePending)
	hold := s.holdCRIU(m, node1, afterDump)
	s.holdIn(m, "")
	hold.awaitPID()
	on(t, node1, `kill -STOP $(grep -lazx "$1" /proc/[0-9]*/cmdline | grep -v "^/proc/$$/" | xargs grep -lazx drover-flusher | cut -d/ -f3)`, s.namespace+"/"+pod.Name)
	hold.release()

	m = w.checkGuarantees(m)

	assert.True(t, movedLive(m), m.Status.Message)
	assert.Contains(t, s.events(m), `the step "volumes" of the pause made no progress for 30s`)
	s.requireWholeLog(s.pod(m.Status.TargetPod))
}

func TestTheGuardEndsAnAgentWhoseAttemptIsStuckInThePause(t *testing.T) {
	allowHolds(t)
	c := reachPoints(t, []point{atDump})[0]
	before, err := node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// To open this file hangs, as it would on a disk that has stopped answering. The agent's other threads run on.
	on(t, node1, `mkfifo /var/lib/drover/staging/"$1"-1/main/images/drover-carried.gob.new`, string(c.m.UID))
	c.release()
	// The limit, the grace and the guard's silence add up to more than one wait.
	eventually(t, func() error {
		_, err := node1.Run(t.Context(), "grep", "-qE", "Gave up a step.*"+c.namespace, "/var/log/"+cluster.Agent+".log")
		return err
	})

	c.awaitBeat()

	assert.Equal(t, c.instance, c.askOver(c.conn))
	assert.True(t, movedLive(c.checkGuarantees(c.m)))
	after, err := node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	assert.NotEqual(t, before.PID, after.PID)
}
