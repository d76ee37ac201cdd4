package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
	. "drover.dev/drover/test/harness"
)

// carriedFixtures hold, by container, what CRIU alone drops or refuses. stops needs a process without other children.
var carriedFixtures = []string{
	"listener socket-options multicast socket-names senders empty-datagrams unread-udp idle-fifos terminals thread-files removed-folder lease thread-settings pid-counter semaphore-undo inline-waits",
	"stops sleepers mdwe merged-pages",
	"locked-future locked-memory",
	"machine-check",
}

func carryingPod(s *Space, name string) *corev1.Pod {
	pod := s.ResidentPod(name, carriedFixtures...)
	pod.Spec.Containers[2].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"IPC_LOCK"}}}
	return pod
}

func TestWhatCRIUDropsIsCarried(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		moveResidentsTwice(s, onRuntime(carryingPod(s, "carried")), func(*corev1.Pod) {})
	})
}

func TestAnUndoneMoveChangesNothingThatIsCarried(t *testing.T) {
	Long(t)
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := s.Start(onRuntime(carryingPod(s, "undone")))
		instances := s.Residents(pod)

		s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonRestoreFailed)

		s.CheckResidents(pod, instances)
	})
}

func TestALargeEpollSetWatchesTheSameSockets(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	moveResidentsTwice(s, s.ResidentPod("watching", "watched-sockets", "renumbered-socket"), func(*corev1.Pod) {})
}

func TestAStandardInputThatHasEndedStaysSo(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.ResidentPod("ended", "ended-input")
	pod.Spec.Containers[0].Stdin, pod.Spec.Containers[0].StdinOnce = true, true
	pod = s.Start(pod)
	instances := s.Residents(pod)
	// Its input ends at once, and the rest with the pod.
	go func(name string) { _, _ = s.Try("attach", "--stdin", "--quiet", name) }(pod.Name)
	s.CheckResidents(pod, instances)

	for _, node := range []string{Node2.Name, Node3.Name} {
		pod = s.Move(pod, node)
		s.CheckResidents(pod, instances)
	}
}

func TestWhatARestoreWouldFailOnOrChangeIsRefusedFirst(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const process, file, socket = v1alpha1.ReasonUnsupportedProcess, v1alpha1.ReasonUnsupportedFile, v1alpha1.ReasonUnsupportedSocket
	cases := map[string]struct {
		reason  v1alpha1.Reason
		message string
	}{
		"ended-timer":   {process, `"resident" in container main has a POSIX timer for a thread that has ended`},
		"trap":          {process, "has a pending SIGTRAP"},
		"continued":     {process, "has a pending SIGCONT"},
		"forked-epoll":  {file, "which its epoll set still watches for another process"},
		"half-datagram": {socket, "has a corked UDP socket with a datagram that is not complete"},
		"taken-name":    {socket, `"/shared/second", which cannot be bound to its first name "/shared/first" again`},
		"broken-lease":  {file, `has a lease on "/shared/leased" that is being broken`},
		"signed":        {socket, "on port 1179 signs its segments (TCP_MD5SIG)"},
		"user-client":   {socket, `on "@server" from user 1000, whom SO_PEERCRED would show as root (to move it nonetheless, add peer-credentials`},
		"user-waiting":  {socket, "has a Unix connection that is not accepted yet"},
		"user-pair":     {socket, "has a socket pair from user 1000"},
		"given-away":    {v1alpha1.ReasonSysVIPC, "was made by user 1000 for user 0"},
		"left-job":      {file, `"sleep" in container main holds the node's own "/dev/null" as descriptor 0`},
	}
	for name := range cases {
		pod := s.ResidentPod(name, "--hold="+name)
		if pod.Spec.NodeName = Node3.Name; name == "left-job" {
			pod.Spec.Containers[0].Args = pod.Spec.Containers[0].Args[:1]
		}
		s.Create(pod)
	}
	for _, pod := range s.AwaitPods(len(cases)) {
		s.Residents(&pod)
	}
	s.Shell(s.Pod("left-job"), "main", `exec 3<&0; setsid sleep 9999 <&3 3<&- >/dev/null 2>&1 & until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done`)

	forecasts := s.CheckEach()
	for name, c := range cases {
		assert.NotEqual(t, cli.OutcomeLive, forecasts[name].Outcome, name)
		assert.Equal(t, c.reason, forecasts[name].Reason, name)
		assert.Contains(t, forecasts[name].Message, c.message, name)
	}
	for name, word := range map[string]allow.Word{"user-client": allow.PeerCredentials, "given-away": allow.IPCCreator} {
		s.Kubectl("annotate", "pod", name, allow.Annotation+"="+string(word))
		s.Move(s.Pod(name), Node2.Name)
	}
}

// Preflight cannot tell this signal from the facade's.
func TestAMovedPodsOwnPendingContinueIsRefusedByTheSource(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(s.ResidentPod("continued", "own-continue"))
	instances := s.Residents(pod)
	pod = s.Move(pod, Node2.Name)
	s.CheckResidents(pod, instances)

	m := s.FailedWith(s.Begin(Live(pod, Node1.Name)), v1alpha1.ReasonUnsupportedProcess)

	assert.Contains(t, m.Status.Message, "pending SIGCONT")
	s.CheckResidents(pod, instances)
}
