package programs

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	. "drover.dev/drover/test/harness"
)

// program is a server from Debian, and a client that loads and checks it.
type program struct {
	name, debianPackage string
	// load and checked are for the table in the manual.
	load, checked string

	// files and tools are the paths that the images of the server and of the client take from Debian.
	files, tools []string
	// source, if set, is a file of testdata/programs that the server has in its root folder.
	source string
	port   int32
	// serve is a script that ends by executing the server, with the pod's address in $IP.
	serve string
	// keepRoot is a script that makes a server stay root that would not, or empty if there is no way to.
	// It comes before serve, which may use a $user that it sets.
	keepRoot string
	// adjust, if set, gives the server's pod a volume or a limit.
	adjust func(*corev1.Pod)

	// The client runs these in one bash, with the Service's address in $SERVER: prepare, then round after
	// round with $rounds counting the finished ones, then verify. Any command that fails is a failure.
	prepare, round, verify string
	// visit runs beside the server before the first move, and after each.
	visit string
	// inspect runs beside the server at the end, with $rounds.
	inspect string
}

const clientScript = `
same() { [ "$1" = "$2" ] || { echo "got '$1', want '$2'"; return 1; }; }
trap 'echo "FAILED: $BASH_COMMAND"; tail -n 30 /tmp/out' ERR
cd /tmp; : >out; rounds=0
%s
until [ -e stop ]; do
	%s
	echo "round $((++rounds))"
done
%s`

// commonFiles let scripts run, and programs find their users and configuration.
var commonFiles = append(inBin("sh", "cat", "head", "tail", "grep", "sed", "mkdir", "chown", "touch", "mv", "sleep", "setpriv"), "bin", "lib", "lib64", "sbin", "etc", "var/run", "var/tmp", "root")

func inBin(names ...string) (paths []string) {
	for _, name := range names {
		paths = append(paths, "usr/bin/"+name)
	}
	return paths
}

var fetching sync.Mutex

func programsRoot(t *testing.T) string {
	fetching.Lock()
	defer fetching.Unlock()
	root, err := cache.ProgramsRoot(t.Context())
	require.NoError(t, err)
	return root
}

// loadDebian makes an image of as little as a program needs, and only on the nodes that run it.
func loadDebian(s *Space, name string, paths []string, source string, nodes ...*cluster.Machine) string {
	spec := image.Spec{Name: "lab.local/debian-" + name + ":1", Root: programsRoot(s.T), Pick: slices.Concat(commonFiles, paths)}
	if source != "" {
		spec.Programs = map[string]string{"/" + source: filepath.Join("testdata/programs", source)}
	}
	archive := filepath.Join(s.TempDir(), "image.tar")
	require.NoError(s, image.Write(archive, spec))
	var loading sync.WaitGroup
	for _, node := range nodes {
		loading.Go(func() { assert.NoError(s, node.Load(s.Context(), archive)) })
	}
	loading.Wait()
	require.NoError(s, os.Remove(archive))
	return spec.Name
}

func (p program) label() string {
	return strings.ToLower(strings.NewReplacer(".", "", ",", "", " ", "-").Replace(p.name))
}

// serverPod sets nothing for Drover's sake but the runtime class.
func serverPod(s *Space, p program, nodes ...*cluster.Machine) *corev1.Pod {
	pod := SubjectPod(p.label(), "sh", "-ec", "cat /proc/sys/kernel/random/uuid >/tmp/birth\n"+p.serve)
	server := &pod.Spec.Containers[0]
	server.Image = loadDebian(s, p.label(), p.files, p.source, nodes...)
	server.Env = []corev1.EnvVar{{Name: "IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}}}
	escapeDollars(server)
	if p.adjust != nil {
		p.adjust(pod)
	}
	s.Cleanup(func() {
		if s.Failed() {
			for _, previous := range []string{"--previous=false", "--previous=true"} {
				output, _ := Lab.Kubectl(context.Background(), "-n", s.Namespace, "logs", "--tail=30", "--prefix", "--ignore-errors", previous, "-l", "app").CombinedOutput()
				s.Logf("%s", output)
			}
		}
	})
	return pod
}

// escapeDollars keeps the kubelet from expanding a script.
func escapeDollars(c *corev1.Container) {
	for i, arg := range c.Args {
		c.Args[i] = strings.ReplaceAll(arg, "$", "$$")
	}
}

func clientPod(s *Space, p program, server string) *corev1.Pod {
	pod := SubjectPod("client", "bash", "-Eeuo", "pipefail", "-c", fmt.Sprintf(clientScript, p.prepare, p.round, p.verify))
	pod.Spec.NodeName, pod.Spec.RuntimeClassName, pod.Spec.RestartPolicy = Node3.Name, nil, corev1.RestartPolicyNever
	client := &pod.Spec.Containers[0]
	client.Image = loadDebian(s, p.label()+"-client", slices.Concat(p.tools, inBin("bash", "seq", "cmp", "base64")), "", Node3)
	client.Env = []corev1.EnvVar{{Name: "SERVER", Value: server}}
	// The lab's nodes share their cores with each other, and a load tool would take them all.
	client.Resources.Limits = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("200m")}
	if Emulated() {
		client.Resources.Limits[corev1.ResourceCPU] = resource.MustParse("600m")
	}
	// A virtual machine may have one CPU, for all clients and the controller.
	client.Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m")}
	escapeDollars(client)
	return pod
}

// moveUnderLoad moves a program there and back while its client works, and has both check the state.
func moveUnderLoad(s *Space, p program) {
	server := serverPod(s, p, Node1, Node2)
	w := s.Witness(server)
	server, ip := s.Serve(server, p.port)
	idle := identity(s, server)
	client := clientPod(s, p, ip)
	s.Create(client)
	awaitRounds(s, client, 1)
	// What is there both idle and under load is no passing helper.
	lasting := slices.DeleteFunc(identity(s, server), func(line string) bool { return !slices.Contains(idle, line) })
	require.Greater(s, len(lasting), 1)

	visit := func() {
		if p.visit != "" {
			s.Shell(server, "main", "set -x; "+p.visit)
		}
	}
	visit()
	for _, to := range []*cluster.Machine{Node2, Node1} {
		server = moveWhole(w, server, to)
		visit()
		// The round that is under way may have begun before the move.
		awaitRounds(s, client, rounds(s, client)+2)
	}
	rounds := finish(s, client)
	assert.Subset(s, identity(s, server), lasting, "the same processes")
	assert.Zero(s, Restarts(s.Pod(server.Name)))
	if p.inspect != "" {
		s.Shell(server, "main", fmt.Sprintf("set -x; rounds=%d; %s", rounds, p.inspect))
	}
	CheckOutOfTheWay(s.T, Node2)
}

// finish has the client verify, and returns how many rounds it made.
func finish(s *Space, client *corev1.Pod) int {
	_, _ = s.Try("exec", client.Name, "--", "touch", "/tmp/stop") // The exec may die with the container.
	Await(s, client, "finished", func(pod *corev1.Pod) bool { return pod.Status.Phase != corev1.PodRunning })
	return rounds(s, client)
}

// moveWhole moves a pod live at the first attempt, with all its connections.
func moveWhole(w *Witness, pod *corev1.Pod, to *cluster.Machine) *corev1.Pod {
	s := w.Space
	m, moved := s.Succeeded(s.Begin(Live(pod, to.Name)), v1alpha1.StrategyLive)
	w.CheckOwnGuarantees(m)
	assert.EqualValues(s, 1, m.Status.Attempt, s.Events(m))
	if connections := m.Status.Connections; connections != nil {
		assert.Zero(s, connections.Reset, m.Status.Message)
	}
	s.Logf("to %s, frozen for %d ms: %s", to.Name, m.Status.FrozenMilliseconds, m.Status.Message)
	return moved
}

// identity returns the random mark that the server's start left, and the ID and name of each process.
func identity(s *Space, server *corev1.Pod) []string {
	return strings.Split(s.Shell(server, "main", `read birth </tmp/birth; echo $birth
		for process in /proc/[0-9]*; do read name 2>/dev/null <$process/comm && echo $process $name || :; done`), "\n")
}

// rounds returns how many the client has finished, and requires that it has not failed.
func rounds(s *Space, client *corev1.Pod) int {
	phase := Await(s, client, "started", func(pod *corev1.Pod) bool { return pod.Status.Phase != corev1.PodPending }).Status.Phase
	logs := s.Kubectl("logs", client.Name)
	require.NotEqual(s, corev1.PodFailed, phase, "the client failed:\n%s", logs[max(0, len(logs)-3000):])
	return strings.Count("\n"+logs, "\nround ")
}

func awaitRounds(s *Space, client *corev1.Pod, want int) {
	Eventually(s.T, func() error {
		rounds := rounds(s, client)
		return Expect(rounds >= want, "the client has finished %d rounds, not %d", rounds, want)
	})
}

// dumpsAnyUser reports whether the nodes have CAP_SYS_RESOURCE, without which CRIU dumps only processes of root.
func dumpsAnyUser(t *testing.T) bool {
	capabilities, err := strconv.ParseUint(On(t, Node1, `sed -n 's/^CapEff:\s*//p' /proc/1/status`), 16, 64)
	require.NoError(t, err)
	return capabilities&(1<<unix.CAP_SYS_RESOURCE) != 0
}
