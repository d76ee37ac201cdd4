package faults

import (
	"context"
	"errors"
	"regexp"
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
	. "drover.dev/drover/test/harness"
)

// These faults are never lifted, or not in time to help.

// declareOff runs the command that the status gives for a silent node.
func declareOff(c *Cell, node *cluster.Machine) (untaint func()) {
	command := regexp.MustCompile(`run: kubectl (taint node ` + node.Name + ` .*)$`)
	c.Await("explained", func(m *Migration) bool { return command.MatchString(m.Status.Message) })
	untaint = sync.OnceFunc(func() {
		assert.NoError(c, Lab.Kubectl(context.Background(), "taint", "node", node.Name, corev1.TaintNodeOutOfService+"-").Run())
	})
	c.Cleanup(untaint)
	c.Kubectl(strings.Fields(command.FindStringSubmatch(c.M.Status.Message)[1])...)
	return untaint
}

func TestATargetLostAfterGoIsSettledByTheCommandInTheStatus(t *testing.T) {
	AllowHolds(t)
	c := ReachPoints(t, []Point{AtCommitted})[0]
	plug := c.Unplug(Node2)

	untaint := declareOff(c, Node2)

	c.AwaitBeat()
	assert.Equal(t, c.Instance, c.AskOver(c.Conn))
	c.Release()
	plug()
	m := c.AwaitPhase(c.M, v1alpha1.PhaseFailed)
	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	untaint()
	c.CheckGuarantees(m)
}

func TestASourceThawsThoughItsAgentHangsAndNothingElseAnswers(t *testing.T) {
	AllowHolds(t)
	c := ReachPoints(t, []Point{AtBothHeld})[0]
	startAPI := apiServerDies(t)
	agent, err := Node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// The supervisor must not bring it back once the guard has killed it.
	On(t, Node1, `mv /opt/drover/bin/drover-agent /opt/drover/bin/drover-agent.away; kill -STOP "$1"`, strconv.Itoa(agent.PID))
	reinstall := sync.OnceFunc(func() { On(t, Node1, `mv /opt/drover/bin/drover-agent.away /opt/drover/bin/drover-agent`) })
	t.Cleanup(reinstall)
	c.Release()

	c.AwaitBeat()
	assert.Equal(t, c.Instance, c.AskOver(c.Conn))

	reinstall()
	startAPI()
	assert.True(t, MovedLive(c.CheckGuarantees(c.M)))
}

func TestADumpThatHangsIsKilledAtTheDeadline(t *testing.T) {
	AllowHolds(t)
	s := NewSpace(t)
	pod := SubjectPod("stuck")
	w := s.Witness(pod)
	how := Live(s.Start(pod), Node2.Name)
	how.TimeoutSeconds = 20
	m := s.BeginHeld(how, v1alpha1.PhasePending)
	hold := s.HoldCRIU(m, Node1, AfterDump)
	s.HoldIn(m, "")
	hold.AwaitPID()

	assert.Equal(t, v1alpha1.ReasonDeadlineExceeded, w.CheckGuarantees(m).Status.Reason)
}

// strikeWhileLoading moves the pod, and runs a script on the target in the instant in which the shim $shim has thawed the
// program, long before it has loaded it.
func strikeWhileLoading(s *Space, how Spec, script string) *Migration {
	m := s.BeginHeld(how, v1alpha1.PhasePending)
	hold := s.HoldCRIU(m, Node2, "post-resume")
	s.HoldIn(m, "")
	hold.AwaitPID()
	m = Await(s, m, "placed", func(m *Migration) bool { return m.Status.TargetPodUID != "" })

	strike := Node2.Command(s.Context(), "sh", "-ec", EachTask+`
		shim=$(sed -n 's/^PPid://p' /proc/"$pid"/status)
		loader=$(grep -lsa "^drover-loader.*/pod$1/" /proc/[0-9]*/cmdline | cut -d/ -f3)
		state=$(find /sys/fs/cgroup -path "*/pod$1/*" \( -name freezer.state -o -name cgroup.freeze \) -exec grep -lxE 'FROZEN|1' {} +)
		echo ready
		while read -r now <"$state" && [ "$now" != THAWED ] && [ "$now" != 0 ]; do :; done
		`+script+`; done`, "sh", string(m.Status.TargetPodUID), "sandbox")
	output, err := strike.StdoutPipe()
	require.NoError(s, err)
	require.NoError(s, strike.Start())
	_, err = output.Read(make([]byte, 1))
	require.NoError(s, err)
	hold.Release()
	require.NoError(s, strike.Wait())
	return m
}

func TestAProgramDiesWithItsPageServerRatherThanReadZeros(t *testing.T) {
	AllowHolds(t)
	s := NewSpace(t)
	pod := SubjectPod("loading", "--memory=256")
	w := s.Witness(pod)
	w.AllowLoss()
	m := strikeWhileLoading(s, Live(s.Start(pod), Node2.Name), `kill -KILL $shim`)

	assert.Equal(t, v1alpha1.ReasonTargetLost, w.CheckGuarantees(m).Status.Reason)
}

func TestAMoveWhoseMemoryNeverLoadsHasNotSucceeded(t *testing.T) {
	AllowHolds(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("loading", "--memory=256"))
	before, how := s.State(pod), Live(pod, Node2.Name)
	how.TimeoutSeconds = 30
	m := strikeWhileLoading(s, how, `kill -STOP $loader; echo $loader >/run/stopped-loader`)
	m = s.AwaitPhase(m, v1alpha1.PhaseFailed)
	require.Equal(t, v1alpha1.ReasonUnconfirmed, m.Status.Reason, m.Status.Message)

	On(t, Node2, `kill -CONT $(cat /run/stopped-loader); rm /run/stopped-loader`)
	s.RequireSame(AddressOf(s.Pod(m.Status.TargetPod), SubjectPort), before)
	s.RequireNothingLeft(m)
}

func loseSource(c *Cell) (boot func()) {
	startKubelet := Stop(c.T, c.Source, cluster.Kubelet)
	startAgent := KillWithGuard(c.T, c.Source)
	KillFrozen(c.T, c.Source, c.Pod.UID)
	return func() {
		startAgent()
		startKubelet()
		awaitReady(c.T, c.Source)
	}
}

func awaitReady(t *testing.T, node *cluster.Machine) {
	Eventually(t, func() error {
		var now corev1.Node
		return errors.Join(API.Get(t.Context(), client.ObjectKey{Name: node.Name}, &now), Expect(len(now.Spec.Taints) == 0, "%s has the taints %v", node.Name, now.Spec.Taints))
	})
}

func TestAWholeCopyOutlastsTheDeadlineAndItsAgentAndResumesOnceItsSourceIsDeclaredOff(t *testing.T) {
	KeepControllerOff(t, Node1)
	AllowHolds(t)
	c := ReachBothHeld(t, SubjectPod("moving"), func(how *Spec) { how.TimeoutSeconds = 30 })
	boot := loseSource(c)
	c.Release()
	c.Await("held past its deadline", func(m *Migration) bool {
		return m.Status.Phase == v1alpha1.PhaseUndoing && m.Status.CurrentTarget().State == v1alpha1.TargetHeld
	})
	Restart(t, Node2, cluster.Agent)
	untaint := declareOff(c, Node1)

	c.Await("told to resume", func(m *Migration) bool { return m.Status.HeldCopy == v1alpha1.HeldCopyResume })
	c.AwaitBeat()
	m := c.AwaitPhase(c.M, v1alpha1.PhaseSucceeded)
	assert.Contains(t, m.Status.Message, "node1 was lost before the commit")
	untaint()
	boot()
	assert.Equal(t, c.Instance, c.State(c.Space.Pod(m.Status.TargetPod)).Instance)
	c.CheckGuarantees(m)
}

func TestAWholeCopyResumesByItselfIfItsSourceDiesAfterGo(t *testing.T) {
	AllowHolds(t)
	c := ReachPoints(t, []Point{AtCommitted})[0]
	start := KillWithGuard(t, c.Source)

	c.AwaitBeat()

	c.Release()
	start()
	assert.True(t, MovedLive(c.CheckGuarantees(c.M)))
}

func TestAStockRuntimePodOutlivesATargetThatIsLostAfterItsDeletion(t *testing.T) {
	KeepControllerOff(t, Node2)
	AllowHolds(t)
	var plug func()
	c := DeleteForCommit(t, v1alpha1.EngineRunc, func(c *Cell) { plug = c.Unplug(Node2) })
	// The checkpoint is stored while the old pod lasts, however long the operator takes.
	Eventually(t, func() error {
		_, err := Node1.Run(t.Context(), "test", "-e", "/var/lib/drover/staging/"+string(c.M.UID)+"-1/.stored/index.json")
		return err
	})
	untaint := declareOff(c, Node2)

	m := c.AwaitPhase(c.M, v1alpha1.PhaseFailed)

	assert.Equal(t, v1alpha1.ReasonTargetLost, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "restored from its checkpoint")
	plug()
	untaint()
	awaitReady(t, Node2)
	c.CheckGuarantees(m)
}

func TestAVolumeThatNeverFlushesKeepsNoPodFrozen(t *testing.T) {
	AllowHolds(t)
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteMany)
	pod := WithLog(SubjectPod("writer"), volume)
	w := s.Witness(pod)
	m := s.BeginHeld(Live(s.Start(pod), Node2.Name), v1alpha1.PhasePending)
	hold := s.HoldCRIU(m, Node1, AfterDump)
	s.HoldIn(m, "")
	hold.AwaitPID()
	On(t, Node1, `kill -STOP $(grep -lazx "$1" /proc/[0-9]*/cmdline | grep -v "^/proc/$$/" | xargs grep -lazx drover-flusher | cut -d/ -f3)`, s.Namespace+"/"+pod.Name)
	hold.Release()

	m = w.CheckGuarantees(m)

	assert.True(t, MovedLive(m), m.Status.Message)
	assert.Contains(t, s.Events(m), `the step "volumes" of the pause made no progress for 30s`)
	s.RequireWholeLog(s.Pod(m.Status.TargetPod))
}

func TestTheGuardEndsAnAgentWhoseAttemptIsStuckInThePause(t *testing.T) {
	AllowHolds(t)
	c := ReachPoints(t, []Point{AtDump})[0]
	before, err := Node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	// To open this file hangs, as it would on a disk that has stopped answering. The agent's other threads run on.
	On(t, Node1, `mkfifo /var/lib/drover/staging/"$1"-1/main/images/drover-carried.gob.new`, string(c.M.UID))
	c.Release()
	// The limit, the grace and the guard's silence add up to more than one wait.
	Eventually(t, func() error {
		_, err := Node1.Run(t.Context(), "grep", "-qE", "Gave up a step.*"+c.Namespace, "/var/log/"+cluster.Agent+".log")
		return err
	})

	c.AwaitBeat()

	assert.Equal(t, c.Instance, c.AskOver(c.Conn))
	assert.True(t, MovedLive(c.CheckGuarantees(c.M)))
	after, err := Node1.Services.Status(cluster.Agent)
	require.NoError(t, err)
	assert.NotEqual(t, before.PID, after.PID)
}
