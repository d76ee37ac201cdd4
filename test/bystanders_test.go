package test

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/internal/cli"
	"drover.dev/drover/kubelet-plugin/inspections"
)

// withEvictionThreshold has the node's kubelet report pressure once that much more of its disk is used, until the
// test ends. measure is an expression in stat's letters. The grace period keeps it from evicting the controller.
func withEvictionThreshold(t *testing.T, node *cluster.Machine, signal, measure string, room int64) {
	t.Helper()
	const config = "/etc/kubernetes/kubelet.yaml"
	free, err := strconv.ParseInt(on(t, node, `echo $(($(stat -fc "$1" /var/lib/kubelet)))`, measure), 10, 64)
	require.NoError(t, err)
	if free < 2*room {
		t.Skip("NOT TESTED: the disk has too little for ", signal)
	}
	apply := func(script string, args ...string) {
		on(t, node, script, args...)
		restart(t, node, cluster.Kubelet)
		eventually(t, func() error {
			return lab.Kubectl(context.Background(), "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/pods").Run()
		})
	}
	// The agent publishes its room anew, and that last.
	withAgentFlags(t, node)
	t.Cleanup(func() { apply(`sed -i /^evictionSoft/d "$1"`, config) })
	apply(`printf 'evictionSoft: {%s: "%s"}\nevictionSoftGracePeriod: {%s: 1h}\n' "$2" "$3" "$2" >>"$1"`, config, signal, fmt.Sprint(free-room))
}

func TestStagingLeavesTheEvictionThresholdAloneWithAllArrivalsCounted(t *testing.T) {
	long(t)
	// Preflight counts what is allocated, though nothing has been written there to copy.
	sized := func(size string) (*space, *corev1.Pod) {
		s := newSpace(t)
		pod := s.start(subjectPod("sized"))
		s.shell(pod, "main", "fallocate -l "+size+" /reserved")
		return s, pod
	}
	first, firstPod := sized("1G")
	second, secondPod := sized("1G")
	large, largePod := sized("2G")
	before := large.state(largePod)
	const margin = 256 << 20
	withEvictionThreshold(t, node2, "nodefs.available", "%a * %S", margin+1536<<20)

	refusal := large.failed(large.begin(live(largePod, node2.Name)), v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, refusal.Status.Message, "eviction threshold")
	large.requireRunsOn(largePod, before)

	restore := stallAt(t, node2, afterRestore)
	firstMove := first.begin(live(firstPod, node2.Name))
	restore.awaitReached()
	secondMove := second.awaitQueued(second.begin(live(secondPod, node2.Name)), v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)
	assert.Equal(t, v1alpha1.TargetAwaitingSpace, secondMove.Status.CurrentTarget().State)
	restore.lift()
	first.awaitPhase(firstMove, v1alpha1.PhaseSucceeded)
	second.awaitPhase(secondMove, v1alpha1.PhaseSucceeded)
}

func TestFilesThatWouldTakeTheLastInodesAreStoppedAsTheyArrive(t *testing.T) {
	long(t)
	s := newSpace(t)
	pod := s.start(subjectPod("crowded"))
	before := s.state(pod)
	s.shell(pod, "main", "mkdir /many; cd /many; seq 40000 | xargs touch")
	const margin = 10_000
	withEvictionThreshold(t, node2, "nodefs.inodesFree", "%d", margin+10_000)

	m := s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonInsufficientSpace)

	assert.Contains(t, m.Status.Message, "no more inodes above its kubelet's eviction threshold")
	s.requireRunsOn(pod, before)
}

func TestTooManyProcessesOrMappingsAreRefused(t *testing.T) {
	long(t)
	for message, start := range map[string]string{
		"more than 4,000 processes":           "for i in $(seq 4000); do sleep 9999 & done",
		"more than 1,000,000 memory mappings": "for i in $(seq 17); do /subject --memory=1 --listen=:0 --hold=mappings | { read started; : >/started-$i; sleep 9999; } & until [ -e /started-$i ]; do sleep 0.1; done; done",
	} {
		t.Run(message, func(t *testing.T) {
			s := newSpace(t)
			pod := subjectPod("large")
			pod.Spec.Containers[0].Command = script(start + "; exec /subject").Command
			pod = s.start(pod)
			before := s.state(pod)

			began := time.Now()
			m := s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonTooLarge)

			t.Logf("refused after %s", time.Since(began))
			assert.Contains(t, m.Status.Message, message)
			s.requireRunsOn(pod, before)
		})
	}
}

func TestChecksQueueAndHoldUpNoMove(t *testing.T) {
	long(t)
	s := newSpace(t)
	// Preflight gives a state that may pass as long as the pod's slowest probe may take.
	slow := subjectPod("slow", "--memory=1", "--hold=unread-events")
	slow.Spec.Containers[0].LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: script("true")}, TimeoutSeconds: 3600}
	slow = s.start(slow)
	s.state(slow)
	plain, moving := s.start(subjectPod("plain")), s.start(subjectPod("moving"))
	var ahead []*migration
	for range 2 * inspections.AtOnce {
		ahead = append(ahead, s.awaitPhase(s.begin(spec{PodName: slow.Name, DryRun: true}), v1alpha1.PhasePreflight))
	}
	last := s.awaitPhase(s.begin(spec{PodName: plain.Name, DryRun: true}), v1alpha1.PhasePreflight)

	s.move(moving, node2.Name)

	s.awaitPhase(last, v1alpha1.PhasePreflight)
	require.NoError(t, api.Delete(t.Context(), ahead[0]))
	await(s, last, "told that it waits", func(m *migration) bool { return strings.Contains(m.Status.Message, "after those that are ahead of it") })
	for _, m := range ahead[1:] {
		require.NoError(t, api.Delete(t.Context(), m))
	}
	s.awaitPhase(last, v1alpha1.PhaseSucceeded)
}

func TestThePathTestOpensNothingThatPolicyHasNotAdmitted(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	const guarded, pathTestPort = 7200, 1023
	listening := func(pod *corev1.Pod) *corev1.Pod {
		pod.Spec.Containers[0].Args = []string{fmt.Sprint("-echo=", guarded)}
		return pod
	}
	talkers := s.startTalkers(talkerPod("mover", node1), listening(talkerPod("friend", node3)), listening(talkerPod("stranger", node2)))
	mover, friend, stranger := talkers[0], talkers[1], talkers[2]
	s.firewall(fmt.Sprintf(`chain guard {
		type filter hook forward priority -1
		ct state established,related accept
		ip daddr %[2]s udp dport %[1]d accept
		meta l4proto { tcp, udp } th dport { %[1]d, 7203 } drop
	}`, guarded, friend.Status.PodIP), lab.Nodes...)
	allowed := mover.dial("udp", friend.at(guarded)[0])
	s.requireFlowing(allowed)
	// Two sockets that have chosen each other, and that policy keeps apart.
	stranger.open(talk.Spec{Network: "udp", Local: stranger.at(7203)[0], Address: mover.at(guarded)[0], Echo: true})
	denied := busy("udp", stranger.at(7203)[0])
	denied.Local = mover.at(guarded)[0]
	mover.open(denied)

	require.NotContains(t, s.kubectl("drover", "check", mover.Name), "reset because")

	for _, node := range lab.Nodes {
		assert.Empty(t, on(t, node, `conntrack -L -p tcp -d "$1" --sport "$2" 2>/dev/null`, stranger.Status.PodIP, fmt.Sprint(pathTestPort)), node.Name)
	}
	through := busy("tcp", friend.at(guarded)[0])
	through.Local = net.JoinHostPort(mover.Status.PodIP, fmt.Sprint(pathTestPort))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := mover.remote().Open(ctx, "through", through)
	require.ErrorIs(t, err, context.DeadlineExceeded, "policy admits only UDP")
	assert.Empty(t, mover.moveTo(node3).Resets)
	s.requireFlowing(allowed)
}

func TestARuntimeWithItsOwnBinaryOrBaseSpecIsReplacedOnlyIfAsked(t *testing.T) {
	long(t)
	s := newSpace(t)
	configure := func(script string) {
		on(t, node1, script)
		restart(t, node1, cluster.Containerd)
		eventually(t, func() error { _, err := node1.Run(context.Background(), "ctr", "version"); return err })
	}
	t.Cleanup(func() {
		s.deleteWorkloads()
		s.awaitNoPods()
		configure(`rm /etc/containerd/conf.d/test-runtimes.toml`)
	})
	configure(`
		ln -sf "$(command -v runc)" /usr/local/bin/other-runc
		ctr oci spec >/etc/containerd/test-base.json
		runtime() { printf "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.%s]\nruntime_type = 'io.containerd.runc.v2'\n%s\n" "$@"; }
		{
			echo 'version = 3'
			runtime alias ''
			runtime binary "options = {BinaryName = '/usr/local/bin/other-runc'}"
			runtime base "base_runtime_spec = '/etc/containerd/test-base.json'"
		} >/etc/containerd/conf.d/test-runtimes.toml`)
	pods := map[string]*corev1.Pod{}
	for _, handler := range []string{"alias", "binary", "base"} {
		class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Handler: handler}
		require.NoError(t, api.Create(t.Context(), class))
		t.Cleanup(func() { assert.NoError(t, api.Delete(context.Background(), class)) })
		pod := subjectPod(handler)
		pod.Spec.RuntimeClassName = &class.Name
		pods[handler] = s.start(pod)
	}

	assert.Equal(t, cli.OutcomeLive, s.check("alias")["alias"].Outcome)
	for handler, own := range map[string]string{"binary": "other-runc", "base": "test-base.json"} {
		m := s.requireRefused(pods[handler], live(pods[handler], node2.Name), v1alpha1.ReasonUnsupportedRuntime)
		assert.Regexp(t, own+".*add other-runtime to its annotation", m.Status.Message)
	}
	before := s.state(pods["binary"])
	s.kubectl("annotate", "pod", "binary", allow.Annotation+"=other-runtime")
	s.requireSame(addressOf(s.move(pods["binary"], node2.Name), subjectPort), before)
}

func TestWhatCRIUWouldDropIsLookedForInTheFrozenPod(t *testing.T) {
	long(t)
	allowHolds(t)
	for name, c := range map[string]struct {
		script, message string
		reason          v1alpha1.Reason
	}{
		"F_NOTIFY": {`/proc/$pid/root/subject --give=notify:$pid`, "with F_NOTIFY", v1alpha1.ReasonUnsupportedFile},
		"kTLS":     {`/proc/$pid/root/subject --give=tls:$pid`, "(kTLS)", v1alpha1.ReasonUnsupportedSocket},
		"mapped lock": {
			`file=/proc/$pid/root/data/mapped; flock $file tail --pid=$pid -f /dev/null >/dev/null 2>&1 </dev/null &
			until grep -q "FLOCK.* $! " /proc/locks; do sleep 0.1; done`,
			"a lock that no descriptor of the pod holds", v1alpha1.ReasonUnsupportedFile,
		},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := os.Stat("/proc/net/tls_stat"); err != nil && name == "kTLS" {
				t.Skip("NOT TESTED: this kernel has no TLS")
			}
			s := newSpace(t)
			pod := subjectPod("late", "--hold=folder:/data")
			mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
			pod = s.start(pod)
			before := s.state(pod)
			s.dialSubject(pod)
			m := s.beginHeld(live(pod, node2.Name), v1alpha1.PhaseCopying)
			dump := s.holdCRIU(m, node1, afterDump)
			s.holdIn(m, "")
			dump.awaitPID()
			on(t, node1, eachTask+c.script+"; done", string(pod.UID), "container")
			dump.release()

			assert.Contains(t, s.failed(m, c.reason).Status.Message, c.message)
			s.requireRunsOn(pod, before)
		})
	}
}

// watchOutput returns once `kubectl attach` is open. ended waits for its end.
func (s *space) watchOutput(pod *corev1.Pod) (ended func()) {
	s.Helper()
	session := lab.Kubectl(s.Context(), "-n", s.namespace, "attach", "--quiet", pod.Name)
	output, err := session.StdoutPipe()
	require.NoError(s, err)
	require.NoError(s, session.Start())
	heard := make(chan struct{})
	go func() {
		if bufio.NewScanner(output).Scan() {
			close(heard)
		}
	}()
	eventually(s.T, func() error {
		s.shell(pod, "main", "echo hello >/proc/1/fd/1")
		select {
		case <-heard:
			return nil
		default:
			return expect(false, "the attach has shown nothing")
		}
	})
	return func() { _ = session.Wait() }
}

// It is not parallel, since no other session of the node may end at the same moment.
func TestAnAttachIsEndedAndCounted(t *testing.T) {
	long(t)
	for name, change := range map[string]func(*corev1.Pod, *spec){
		"CRIU":       func(*corev1.Pod, *spec) {},
		"Kubelet":    func(pod *corev1.Pod, _ *spec) { onBothEngines(pod) },
		"sequential": func(_ *corev1.Pod, how *spec) { how.KeepName = true },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSpace(t)
			pod := subjectPod("watched")
			how := live(pod, node2.Name)
			change(pod, &how)
			pod = s.start(pod)
			before, ended := s.state(pod), s.watchOutput(pod)
			s.watchOutput(s.start(subjectPod("bystander")))

			m, moved := s.succeeded(s.begin(how), v1alpha1.StrategyLive)

			s.requireSame(addressOf(moved, subjectPort), before)
			assert.EqualValues(t, 1, m.Status.Source.EndedSessions)
			assert.Contains(t, m.Status.Message, "that were ended: 1.")
			ended()
		})
	}
}
