package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// busyPod has an init container, a native sidecar and two containers, with every
// kind of probe and hook. Each hook and exec probe leaves a line in /disk.
func busyPod() *corev1.Pod {
	pod := SubjectPod("busy", "--memory=32", "--grpc=:9090", "--hold=deleted:/ghost")
	note := func(name string) *corev1.ExecAction { return Script("echo x >>/disk/" + name) }
	listening := func(port int) *corev1.Probe {
		return &corev1.Probe{PeriodSeconds: 1, FailureThreshold: 100, ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(port)}}}
	}
	pod.Spec.InitContainers = []corev1.Container{
		{Name: "init", Image: SubjectImage, Command: note("init").Command},
		{
			Name: "sidecar", Image: SubjectImage, Args: []string{"--listen=:8081"}, RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
			StartupProbe:  listening(8081),
			LivenessProbe: EverySecond(corev1.ProbeHandler{Exec: note("probed")}),
			Lifecycle:     &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: note("postStart")}, PreStop: &corev1.LifecycleHandler{Exec: note("preStop")}},
		},
	}
	toSidecar := func(name string) *corev1.LifecycleHandler {
		return &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/hit/" + name, Port: intstr.FromInt(8081)}}
	}
	main := &pod.Spec.Containers[0]
	main.StartupProbe = listening(9090)
	main.LivenessProbe = EverySecond(corev1.ProbeHandler{GRPC: &corev1.GRPCAction{Port: 9090}})
	main.ReadinessProbe = EverySecond(corev1.ProbeHandler{HTTPGet: HTTPHit("ready")})
	main.Lifecycle = &corev1.Lifecycle{PostStart: toSidecar("postStart"), PreStop: toSidecar("preStop")}
	main.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("200Mi")}
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
		Name: "tree", Image: SubjectImage, Command: Script(`trap exit TERM; (sleep 9999 | cat) & sleep 9999 & wait`).Command,
	})
	Mount(pod, "disk", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	Mount(pod, "ram", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}})
	return pod
}

func TestAPodMovesThreeTimesWithAllItHas(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(busyPod())
	main, sidecar := s.State(pod), s.StateAt(AddressOf(pod, 8081))
	const (
		changeFiles = `for d in /made /disk/made /ram/made /dev/shm/made; do
			mkdir -p $d; head -c 100000 /dev/urandom >>$d/data; ln -f $d/data $d/link; chown 7:8 $d/data; chmod 640 $d/data; done; rm -f /bin/vi`
		describeFiles = `for d in /made /disk/made /ram/made /dev/shm/made; do
			stat -c '%n %a %u:%g %h %y' $d/*; sha256sum $d/data; done; ls /bin | sha256sum; hostname; cat /etc/hostname`
		describeTree = `ps -o pid,ppid,args | grep -E 'slee[p]|ca[t]'`
	)
	tree := s.Shell(pod, "tree", describeTree)

	for _, to := range []string{Node2.Name, Node3.Name, Node1.Name} {
		s.Shell(pod, "main", changeFiles)
		files := s.Shell(pod, "main", describeFiles)
		old := pod
		pod = s.Move(pod, to)

		assert.Len(t, s.Pods(), 1, "the old pod is gone")
		assert.Equal(t, old.Labels, pod.Labels)
		assert.Empty(t, pod.OwnerReferences)
		main = s.RequireSame(AddressOf(pod, SubjectPort), main)
		sidecar = s.RequireSame(AddressOf(pod, 8081), sidecar)
		assert.Equal(t, files, s.Shell(pod, "main", describeFiles))
		assert.Equal(t, tree, s.Shell(pod, "tree", describeTree))
		assert.Equal(t, "x\nx", s.Shell(pod, "main", "cat /disk/init /disk/postStart; test ! -e /disk/preStop"), "init and postStart ran once")
		assert.Equal(t, map[string]int{"postStart": 1}, sidecar.Hits)

		probed := s.Shell(pod, "main", "wc -l </disk/probed")
		Eventually(t, func() error {
			return Expect(s.State(pod).Hits["ready"] > main.Hits["ready"] && s.Shell(pod, "main", "wc -l </disk/probed") != probed, "probes do not reach the new pod")
		})
		s.Get(AddressOf(pod, SubjectPort), "/log/on-"+to)
		Eventually(t, func() error {
			logs := s.Kubectl("logs", pod.Name, "-c", "main")
			return Expect(logs == "on-"+to, "the log is %q", logs)
		})
		assert.Zero(t, Restarts(s.Pod(pod.Name)))
	}
}

func TestAMovedPodIsAnOrdinaryOne(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("limited", "--memory=48")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("160Mi")}
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "second", Image: SubjectImage, Args: []string{"--listen=:8081"}})
	pod = s.Start(pod)
	before := s.State(pod)
	pod = s.Move(pod, Node2.Name)

	assert.Equal(t, fmt.Sprint(160<<20), s.Shell(pod, "main", "cat /sys/fs/cgroup/memory/memory.limit_in_bytes /sys/fs/cgroup/memory.max 2>/dev/null || :"))
	Eventually(t, func() error {
		used := workingSet(s, pod, "main")
		return Expect(used > 32<<20, "the kubelet reports %d bytes in use", used)
	})

	lastEnd := func(container int) func(*corev1.Pod) bool {
		return func(pod *corev1.Pod) bool {
			return Ready(pod) && pod.Status.ContainerStatuses[container].RestartCount == 1
		}
	}
	_, _ = Request(t.Context(), http.MethodGet, AddressOf(pod, SubjectPort), "/exhaust")
	pod = Await(s, pod, "restarted", lastEnd(0))
	assert.Equal(t, "OOMKilled", pod.Status.ContainerStatuses[0].LastTerminationState.Terminated.Reason)
	_, _ = Request(t.Context(), http.MethodGet, AddressOf(pod, 8081), "/crash")
	pod = Await(s, pod, "restarted", lastEnd(1))
	assert.EqualValues(t, 3, pod.Status.ContainerStatuses[1].LastTerminationState.Terminated.ExitCode)

	restarted := s.State(pod)
	assert.NotEqual(t, before.Instance, restarted.Instance)
	s.RequireSame(AddressOf(s.Move(pod, Node3.Name), SubjectPort), restarted)
}

// workingSet reads a container's memory use from the kubelet's summary.
func workingSet(s *Space, pod *corev1.Pod, container string) int64 {
	var summary struct {
		Pods []struct {
			PodRef     struct{ UID string }
			Containers []struct {
				Name   string
				Memory struct{ WorkingSetBytes int64 }
			}
		}
	}
	require.NoError(s, json.Unmarshal([]byte(s.Kubectl("get", "--raw", "/api/v1/nodes/"+pod.Spec.NodeName+"/proxy/stats/summary")), &summary))
	for _, stats := range summary.Pods {
		for _, c := range stats.Containers {
			if stats.PodRef.UID == string(pod.UID) && c.Name == container {
				return c.Memory.WorkingSetBytes
			}
		}
	}
	return 0
}

func TestADeploymentKeepsItsMovedPod(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	template := SubjectPod("web")
	template.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{HTTPGet: HTTPHit("ready")})
	deployment := DeploymentOf(template, 2)
	s.Create(deployment)
	pods := s.AwaitPods(2)
	old, bystander := &pods[0], &pods[1]
	before := s.State(old)
	service := s.Expose("web")

	moved := s.Move(old, "")

	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Equal(t, old.OwnerReferences, moved.OwnerReferences)
	pods = s.AwaitPods(2)
	assert.ElementsMatch(t, []string{moved.Name, bystander.Name}, []string{pods[0].Name, pods[1].Name})
	Await(s, deployment, "available", func(d *appsv1.Deployment) bool { return d.Status.Replicas == 2 && d.Status.AvailableReplicas == 2 })
	Eventually(t, func() error {
		return Expect(s.Get(service, "/hit/client") == before.Instance, "the Service does not reach the moved pod")
	})
}

func TestAJobCountsOneSuccessForAMovedPod(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	job := startJob(s, SubjectPod("job"))
	pod := &s.AwaitPods(1)[0]
	before := s.State(pod)
	pod = s.Move(pod, "")
	s.RequireSame(AddressOf(pod, SubjectPort), before)
	finishJob(s, job, pod)
}

func startJob(s *Space, pod *corev1.Pod) *batchv1.Job {
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: TemplateOf(pod)}}
	s.Create(job)
	return job
}

// finishJob lets the pod exit 0, and requires clean books.
func finishJob(s *Space, job *batchv1.Job, pod *corev1.Pod) {
	s.State(pod)
	_, _ = s.Try("exec", pod.Name, "--", "kill", "1") // The exec may die with the container.
	job = Await(s, job, "complete", func(job *batchv1.Job) bool { return job.Status.CompletionTime != nil || job.Status.Failed > 0 })
	assert.EqualValues(s, 1, job.Status.Succeeded)
	assert.Zero(s, job.Status.Failed)
}

func TestAProgramBoundToItsPodIPIsReachableAtTheNewOne(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("bound", "--listen=$(IP):8080")
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}}}
	pod = s.Start(pod)
	before := s.State(pod)
	for _, to := range []string{Node2.Name, Node1.Name} {
		pod = s.Move(pod, to)
		s.RequireSame(AddressOf(pod, SubjectPort), before)
	}
}

func TestMigrateCommandTellsTheStory(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("told", "--memory=64"))
	before := s.State(pod)
	s.DialSubject(pod) // An open connection never fails a move.

	lines := strings.Split(s.Kubectl("drover", "migrate", pod.Name, "--to", Node2.Name), "\n")

	require.Len(t, s.Migrations(), 1)
	m, moved := s.Succeeded(&s.Migrations()[0], v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Equal(t, pod.Name, moved.Name)
	assert.Equal(t, v1alpha1.EngineCRIU, m.Status.Engine)
	require.Positive(t, m.Status.FrozenMilliseconds)
	pause := fmt.Sprint(m.Status.FrozenMilliseconds)

	assert.True(t, slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, "MiB sent") }), "no progress in %q", lines)
	assert.Equal(t, fmt.Sprintf("told moved live to pod %s on node2, paused for %s ms", moved.Name, pause), lines[len(lines)-1])
	assert.Subset(t, strings.Fields(s.Kubectl("get", "podmigrations")), []string{"told", "Succeeded", "Live", Node2.Name, moved.Name, pause})
	Eventually(t, func() error {
		events := s.Events(m)
		return Expect(strings.Contains(events, "Copying") && strings.Contains(events, "Succeeded") && strings.Contains(events, pause+" ms"), "the events are:\n%s", events)
	})

	output, err := s.Try("drover", "migrate", "nobody")
	assert.Error(t, err)
	assert.Contains(t, output, `"nobody" not found`)
}
