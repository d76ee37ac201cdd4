package e2e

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
	. "drover.dev/drover/test/harness"
)

// withEvictionThreshold has the node's kubelet report pressure once that much more of its disk is used, until the
// test ends. measure is an expression in stat's letters. The grace period keeps it from evicting the controller.
func withEvictionThreshold(t *testing.T, node *cluster.Machine, signal, measure string, room int64) {
	t.Helper()
	const config = "/etc/kubernetes/kubelet.yaml"
	free, err := strconv.ParseInt(On(t, node, `echo $(($(stat -fc "$1" /var/lib/kubelet)))`, measure), 10, 64)
	require.NoError(t, err)
	if free < 2*room {
		t.Skip("NOT TESTED: the disk has too little for ", signal)
	}
	apply := func(script string, args ...string) {
		On(t, node, script, args...)
		Restart(t, node, cluster.Kubelet)
		Eventually(t, func() error {
			return Lab.Kubectl(context.Background(), "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/pods").Run()
		})
	}
	// The agent publishes its room anew, and that last.
	WithAgentFlags(t, node)
	t.Cleanup(func() { apply(`sed -i /^evictionSoft/d "$1"`, config) })
	apply(`printf 'evictionSoft: {%s: "%s"}\nevictionSoftGracePeriod: {%s: 1h}\n' "$2" "$3" "$2" >>"$1"`, config, signal, fmt.Sprint(free-room))
}

func TestStagingLeavesTheEvictionThresholdAloneWithAllArrivalsCounted(t *testing.T) {
	Long(t)
	// Preflight counts what is allocated, though nothing has been written there to copy.
	sized := func(size string) (*Space, *corev1.Pod) {
		s := NewSpace(t)
		pod := s.Start(SubjectPod("sized"))
		s.Shell(pod, "main", "fallocate -l "+size+" /reserved")
		return s, pod
	}
	first, firstPod := sized("1G")
	second, secondPod := sized("1G")
	large, largePod := sized("2G")
	before := large.State(largePod)
	const margin = 256 << 20
	withEvictionThreshold(t, Node2, "nodefs.available", "%a * %S", margin+1536<<20)

	refusal := large.FailedWith(large.Begin(Live(largePod, Node2.Name)), v1alpha1.ReasonInsufficientSpace)
	assert.Contains(t, refusal.Status.Message, "eviction threshold")
	large.RequireRunsOn(largePod, before)

	restore := StallAt(t, Node2, AfterRestore)
	firstMove := first.Begin(Live(firstPod, Node2.Name))
	restore.AwaitReached()
	secondMove := second.AwaitQueued(second.Begin(Live(secondPod, Node2.Name)), v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)
	assert.Equal(t, v1alpha1.TargetAwaitingSpace, secondMove.Status.CurrentTarget().State)
	restore.Lift()
	first.AwaitPhase(firstMove, v1alpha1.PhaseSucceeded)
	second.AwaitPhase(secondMove, v1alpha1.PhaseSucceeded)
}

func TestFilesThatWouldTakeTheLastInodesAreStoppedAsTheyArrive(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("crowded"))
	before := s.State(pod)
	s.Shell(pod, "main", "mkdir /many; cd /many; seq 40000 | xargs touch")
	const margin = 10_000
	withEvictionThreshold(t, Node2, "nodefs.inodesFree", "%d", margin+10_000)

	m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonInsufficientSpace)

	assert.Contains(t, m.Status.Message, "no more inodes above its kubelet's eviction threshold")
	s.RequireRunsOn(pod, before)
}

func TestTooManyProcessesOrMappingsAreRefused(t *testing.T) {
	Long(t)
	for message, start := range map[string]string{
		"more than 4,000 processes":           "for i in $(seq 4000); do sleep 9999 & done",
		"more than 1,000,000 memory mappings": "for i in $(seq 17); do /subject --memory=1 --listen=:0 --hold=mappings | { read started; : >/started-$i; sleep 9999; } & until [ -e /started-$i ]; do sleep 0.1; done; done",
	} {
		t.Run(message, func(t *testing.T) {
			s := NewSpace(t)
			pod := SubjectPod("large")
			pod.Spec.Containers[0].Command = Script(start + "; exec /subject").Command
			pod = s.Start(pod)
			before := s.State(pod)

			began := time.Now()
			m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonTooLarge)

			t.Logf("refused after %s", time.Since(began))
			assert.Contains(t, m.Status.Message, message)
			s.RequireRunsOn(pod, before)
		})
	}
}

func TestChecksQueueAndHoldUpNoMove(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	// Preflight gives a state that may pass as long as the pod's slowest probe may take.
	slow := SubjectPod("slow", "--memory=1", "--hold=unread-events")
	slow.Spec.Containers[0].LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: Script("true")}, TimeoutSeconds: 3600}
	slow = s.Start(slow)
	s.State(slow)
	plain, moving := s.Start(SubjectPod("plain")), s.Start(SubjectPod("moving"))
	var ahead []*Migration
	for range 2 * inspections.AtOnce {
		ahead = append(ahead, s.AwaitPhase(s.Begin(Spec{PodName: slow.Name, DryRun: true}), v1alpha1.PhasePreflight))
	}
	last := s.AwaitPhase(s.Begin(Spec{PodName: plain.Name, DryRun: true}), v1alpha1.PhasePreflight)

	s.Move(moving, Node2.Name)

	s.AwaitPhase(last, v1alpha1.PhasePreflight)
	require.NoError(t, API.Delete(t.Context(), ahead[0]))
	Await(s, last, "told that it waits", func(m *Migration) bool { return strings.Contains(m.Status.Message, "after those that are ahead of it") })
	for _, m := range ahead[1:] {
		require.NoError(t, API.Delete(t.Context(), m))
	}
	s.AwaitPhase(last, v1alpha1.PhaseSucceeded)
}

func TestThePathTestOpensNothingThatPolicyHasNotAdmitted(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const guarded, pathTestPort = 7200, 1023
	listening := func(pod *corev1.Pod) *corev1.Pod {
		pod.Spec.Containers[0].Args = []string{fmt.Sprint("-echo=", guarded)}
		return pod
	}
	talkers := startTalkers(s, talkerPod("mover", Node1), listening(talkerPod("friend", Node3)), listening(talkerPod("stranger", Node2)))
	mover, friend, stranger := talkers[0], talkers[1], talkers[2]
	firewall(s, fmt.Sprintf(`chain guard {
		type filter hook forward priority -1
		ct state established,related accept
		ip daddr %[2]s udp dport %[1]d accept
		meta l4proto { tcp, udp } th dport { %[1]d, 7203 } drop
	}`, guarded, friend.Status.PodIP), Lab.Nodes...)
	allowed := mover.dial("udp", friend.at(guarded)[0])
	requireFlowing(s, allowed)
	// Two sockets that have chosen each other, and that policy keeps apart.
	stranger.open(talk.Spec{Network: "udp", Local: stranger.at(7203)[0], Address: mover.at(guarded)[0], Echo: true})
	denied := busy("udp", stranger.at(7203)[0])
	denied.Local = mover.at(guarded)[0]
	mover.open(denied)

	require.NotContains(t, s.Kubectl("drover", "check", mover.Name), "reset because")

	for _, node := range Lab.Nodes {
		assert.Empty(t, On(t, node, `conntrack -L -p tcp -d "$1" --sport "$2" 2>/dev/null`, stranger.Status.PodIP, fmt.Sprint(pathTestPort)), node.Name)
	}
	through := busy("tcp", friend.at(guarded)[0])
	through.Local = net.JoinHostPort(mover.Status.PodIP, fmt.Sprint(pathTestPort))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := mover.remote().Open(ctx, "through", through)
	require.ErrorIs(t, err, context.DeadlineExceeded, "policy admits only UDP")
	assert.Empty(t, mover.moveTo(Node3).Resets)
	requireFlowing(s, allowed)
}

func TestARuntimeWithItsOwnBinaryOrBaseSpecIsReplacedOnlyIfAsked(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	configure := func(script string) {
		On(t, Node1, script)
		Restart(t, Node1, cluster.Containerd)
		Eventually(t, func() error { _, err := Node1.Run(context.Background(), "ctr", "version"); return err })
	}
	t.Cleanup(func() {
		s.DeleteWorkloads()
		s.AwaitNoPods()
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
		require.NoError(t, API.Create(t.Context(), class))
		t.Cleanup(func() { assert.NoError(t, API.Delete(context.Background(), class)) })
		pod := SubjectPod(handler)
		pod.Spec.RuntimeClassName = &class.Name
		pods[handler] = s.Start(pod)
	}

	assert.Equal(t, cli.OutcomeLive, s.Check("alias")["alias"].Outcome)
	for handler, own := range map[string]string{"binary": "other-runc", "base": "test-base.json"} {
		m := requireRefused(s, pods[handler], Live(pods[handler], Node2.Name), v1alpha1.ReasonUnsupportedRuntime)
		assert.Regexp(t, own+".*add other-runtime to its annotation", m.Status.Message)
	}
	before := s.State(pods["binary"])
	s.Kubectl("annotate", "pod", "binary", allow.Annotation+"=other-runtime")
	s.RequireSame(AddressOf(s.Move(pods["binary"], Node2.Name), SubjectPort), before)
}

func TestWhatCRIUWouldDropIsLookedForInTheFrozenPod(t *testing.T) {
	Long(t)
	AllowHolds(t)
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
			s := NewSpace(t)
			pod := SubjectPod("late", "--hold=folder:/data")
			Mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
			pod = s.Start(pod)
			before := s.State(pod)
			s.DialSubject(pod)
			m := s.BeginHeld(Live(pod, Node2.Name), v1alpha1.PhaseCopying)
			dump := s.HoldCRIU(m, Node1, AfterDump)
			s.HoldIn(m, "")
			dump.AwaitPID()
			On(t, Node1, EachTask+c.script+"; done", string(pod.UID), "container")
			dump.Release()

			assert.Contains(t, s.FailedWith(m, c.reason).Status.Message, c.message)
			s.RequireRunsOn(pod, before)
		})
	}
}

// watchOutput returns once `kubectl attach` is open. ended waits for its end.
func watchOutput(s *Space, pod *corev1.Pod) (ended func()) {
	s.Helper()
	session := Lab.Kubectl(s.Context(), "-n", s.Namespace, "attach", "--quiet", pod.Name)
	output, err := session.StdoutPipe()
	require.NoError(s, err)
	require.NoError(s, session.Start())
	heard := make(chan struct{})
	go func() {
		if bufio.NewScanner(output).Scan() {
			close(heard)
		}
	}()
	Eventually(s.T, func() error {
		s.Shell(pod, "main", "echo hello >/proc/1/fd/1")
		select {
		case <-heard:
			return nil
		default:
			return Expect(false, "the attach has shown nothing")
		}
	})
	return func() { _ = session.Wait() }
}

// It is not parallel, since no other session of the node may end at the same moment.
func TestAnAttachIsEndedAndCounted(t *testing.T) {
	Long(t)
	for name, change := range map[string]func(*corev1.Pod, *Spec){
		"CRIU":       func(*corev1.Pod, *Spec) {},
		"Runc":       func(pod *corev1.Pod, _ *Spec) { ForEngine(v1alpha1.EngineRunc, pod) },
		"Kubelet":    func(pod *corev1.Pod, _ *Spec) { ForEngine(v1alpha1.EngineKubelet, pod) },
		"sequential": func(pod *corev1.Pod, how *Spec) { WithoutInterim(pod); how.KeepName = new(true) },
	} {
		t.Run(name, func(t *testing.T) {
			s := NewSpace(t)
			pod := SubjectPod("watched")
			how := Live(pod, Node2.Name)
			change(pod, &how)
			pod = s.Start(pod)
			before, ended := s.State(pod), watchOutput(s, pod)
			watchOutput(s, s.Start(SubjectPod("bystander")))

			m, moved := s.Succeeded(s.Begin(how), v1alpha1.StrategyLive)

			s.RequireSame(AddressOf(moved, SubjectPort), before)
			assert.EqualValues(t, 1, m.Status.Source.EndedSessions)
			assert.Contains(t, m.Status.Message, "that were ended: 1.")
			ended()
		})
	}
}
