package programs

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/containerd/console"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

var (
	stayingRoot = []program{
		redisProgram, savingRedisProgram, valkeyProgram, etcdProgram, prometheusProgram, sqliteProgram, sqliteJournalsProgram,
		jvmProgram, jcmdProgram, nodeProgram, gunicornProgram, pumaProgram, phpProgram, erlangProgram, caddyProgram, lighttpdProgram,
		natsProgram, beanstalkdProgram, rsyncProgram, jupyterProgram, supervisorProgram, psutilProgram, tmuxProgram,
		sshProgram, opensslProgram, gitProgram, xzProgram,
	}
	droppingRoot = []program{memcachedProgram, nginxProgram, haproxyProgram, mosquittoProgram, postgresProgram, mariadbProgram, rabbitmqProgram}
)

// runProgram runs a subtest, and enters its outcome in the manual's table.
func runProgram(t *testing.T, p program, lane lane, test func(*Space, program)) {
	t.Run(p.label(), func(t *testing.T) {
		t.Parallel()
		t.Cleanup(func() { recordOutcome(t, p, lane) })
		test(NewSpace(t), p)
	})
}

func TestProgramsThatStayRoot(t *testing.T) {
	lane := beginLane(t)
	for _, p := range stayingRoot {
		runProgram(t, p, lane, moveUnderLoad)
	}
	runProgram(t, shellProgram, lane, moveShell)
}

func TestProgramsThatDropRoot(t *testing.T) {
	if !dumpsAnyUser(t) {
		t.Skip("NOT RUN HERE: these nodes lack CAP_SYS_RESOURCE, so CRIU can dump only root. `make test-programs-vm` runs memcached, nginx, " +
			"HAProxy, Mosquitto, PostgreSQL, MariaDB and RabbitMQ with their own users.")
	}
	lane := beginLane(t)
	for _, p := range droppingRoot {
		runProgram(t, p, lane, moveUnderLoad)
	}
}

// Where they cannot run as they would, this finds most of their faults at a fraction of a virtual machine's cost.
func TestProgramsMadeToKeepRoot(t *testing.T) {
	if dumpsAnyUser(t) {
		t.Skip("TestProgramsThatDropRoot runs them with their own users on these nodes.")
	}
	beginLane(t)
	for _, p := range droppingRoot {
		if p.keepRoot != "" {
			p.serve = p.keepRoot + "\n" + p.serve
			runProgram(t, p, laneAsRoot, moveUnderLoad)
		}
	}
}

var shellProgram = program{
	name: "Shell", debianPackage: "bash", load: "Interactive on a terminal; a job prints to it",
	checked: "Variables, history, a running and a stopped job, terminal modes; no line lost",
	files:   inBin("bash", "stty", "tty"), serve: "exec bash -i",
}

func moveShell(s *Space, p program) {
	pod := serverPod(s, p, Node1, Node2)
	pod.Spec.Containers[0].Stdin, pod.Spec.Containers[0].TTY = true, true
	w := s.Witness(pod)
	pod = s.Start(pod)
	terminal := attach(s, pod, console.WinSize{Height: 30, Width: 200})
	typeIn := func(line, answer string) { terminal.enter(line+"\r", answer) }
	typeIn(`secret=4711; stty intr ^X; sleep 9999 & kill -STOP $!; (while :; do echo "tick $((++n))."; sleep 0.05; done) & echo "set $secret"`, "set 4711")
	before := identity(s, pod)[:4] // The mark, the shell and its two jobs come before any passing sleep.
	for i, to := range []*cluster.Machine{Node2, Node1} {
		terminal.detach()
		pod = moveWhole(w, pod, to)
		terminal = attach(s, pod, console.WinSize{Height: uint16(31 + i), Width: 200})
		typeIn(`echo "now $((++secret))"`, fmt.Sprint("now ", 4712+i))
		typeIn(`echo "jobs $(jobs -sp | grep -c .)+$(jobs -rp | grep -c .)"`, "jobs 1+1")
		typeIn(`stty -a; tty`, "intr = ^X")
		typeIn(`history | grep -c 'secret=47[1]1' | sed 's/^/remembered /'`, "remembered 1")
		// Job control: the interrupt key reaches the foreground job, and no other.
		typeIn(`sh -c 'echo "waiting $((6*7))"; exec sleep 9999'`, "waiting 42")
		typeIn("\x18", "^X")
		typeIn(`echo "status $?"`, "status 130")
	}
	assert.Subset(s, identity(s, pod), before[:2])
	ticks := regexp.MustCompile(`tick (\d+)\.`).FindAllStringSubmatch(s.Kubectl("logs", pod.Name), -1)
	require.Greater(s, len(ticks), 1)
	var first int
	_, err := fmt.Sscan(ticks[0][1], &first)
	require.NoError(s, err)
	for i, tick := range ticks {
		require.Equal(s, fmt.Sprint(first+i), tick[1])
	}
}
