//go:build faults

package test

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// These faults are never lifted, or not in time to help.

func TestATargetLostAfterGoIsSettledByTheCommandInTheStatus(t *testing.T) {
	allowHolds(t)
	c := reachPoints(t, []point{atCommitted})[0]
	plug := c.unplug(node2)

	command := regexp.MustCompile(`run: kubectl (.*)$`)
	c.await("explained", func(m *migration) bool { return command.MatchString(m.Status.Message) })
	untaint := sync.OnceFunc(func() {
		assert.NoError(t, lab.Kubectl(context.Background(), "taint", "node", node2.Name, corev1.TaintNodeOutOfService+"-").Run())
	})
	t.Cleanup(untaint)
	c.kubectl(strings.Fields(command.FindStringSubmatch(c.m.Status.Message)[1])...)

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
	hold.release()
	require.NoError(t, strike.Wait())

	assert.Equal(t, v1alpha1.ReasonTargetLost, w.checkGuarantees(m).Status.Reason)
}
