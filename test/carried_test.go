package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
)

// carriedFixtures hold, by container, what CRIU alone drops or refuses. stops needs a process without other children.
var carriedFixtures = []string{
	"listener socket-options multicast socket-names senders empty-datagrams unread-udp idle-fifos terminals thread-files removed-folder lease thread-settings pid-counter semaphore-undo",
	"stops sleepers mdwe",
	"locked-future locked-memory",
}

func (s *space) carryingPod(name string) *corev1.Pod {
	pod := s.residentPod(name, carriedFixtures...)
	pod.Spec.Containers[2].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"IPC_LOCK"}}}
	return pod
}

func TestWhatCRIUDropsIsCarried(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		s.moveResidentsTwice(onRuntime(s.carryingPod("carried")), func(*corev1.Pod) {})
	})
}

func TestAnUndoneMoveChangesNothingThatIsCarried(t *testing.T) {
	long(t)
	atCRIUStage(t, node2, afterRestore, "exit 1")
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		pod := s.start(onRuntime(s.carryingPod("undone")))
		instances := s.residents(pod)

		s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonRestoreFailed)

		s.checkResidents(pod, instances)
	})
}

func TestAStandardInputThatHasEndedStaysSo(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("ended", "ended-input")
	pod.Spec.Containers[0].Stdin, pod.Spec.Containers[0].StdinOnce = true, true
	pod = s.start(pod)
	instances := s.residents(pod)
	// Its input ends at once, and the rest with the pod.
	go func(name string) { _, _ = s.try("attach", "--stdin", "--quiet", name) }(pod.Name)
	s.checkResidents(pod, instances)

	for _, node := range []string{node2.Name, node3.Name} {
		pod = s.move(pod, node)
		s.checkResidents(pod, instances)
	}
}

func TestWhatARestoreWouldFailOnOrChangeIsRefusedFirst(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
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
		"user-pair":     {socket, "has a socket pair from user 1000"},
		"given-away":    {v1alpha1.ReasonSysVIPC, "was made by user 1000 for user 0"},
		"left-job":      {file, `"sleep" in container main holds the node's own "/dev/null" as descriptor 0`},
	}
	for name := range cases {
		pod := s.residentPod(name, "--hold="+name)
		if pod.Spec.NodeName = node3.Name; name == "left-job" {
			pod.Spec.Containers[0].Args = pod.Spec.Containers[0].Args[:1]
		}
		s.create(pod)
	}
	for _, pod := range s.awaitPods(len(cases)) {
		s.residents(&pod)
	}
	s.shell(s.pod("left-job"), "main", `exec 3<&0; setsid sleep 9999 <&3 3<&- >/dev/null 2>&1 & until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done`)

	forecasts := s.checkEach()
	for name, c := range cases {
		assert.NotEqual(t, cli.OutcomeLive, forecasts[name].Outcome, name)
		assert.Equal(t, c.reason, forecasts[name].Reason, name)
		assert.Contains(t, forecasts[name].Message, c.message, name)
	}
	for name, word := range map[string]allow.Word{"user-client": allow.PeerCredentials, "given-away": allow.IPCCreator} {
		s.kubectl("annotate", "pod", name, allow.Annotation+"="+string(word))
		s.move(s.pod(name), node2.Name)
	}
}
