package e2e

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestEngineMovesRedis(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := onRuntime(SubjectPod("redis"))
		pod.Spec.Containers[0].Image = cluster.RedisImage
		pod = s.Start(pod)
		const describe = `until redis-cli ping >/dev/null 2>&1; do :; done; redis-cli info server | grep run_id; redis-cli dbsize; redis-cli get key:7`
		s.Shell(pod, "main", describe+`; for i in $(seq 1000); do echo set key:$i $i; done | redis-cli`)
		before := s.Shell(pod, "main", describe)
		require.Contains(t, before, "1000")

		m, moved := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)

		assert.Equal(t, engine, m.Status.Engine)
		assert.Equal(t, before, s.Shell(moved, "main", describe))
		assert.Equal(t, v1alpha1.RuntimeClass, *moved.Spec.RuntimeClassName)
	})
}

func TestEngineMovesContainersAndFilesTogether(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := onRuntime(SubjectPod("pair", "--hold=deleted:/ghost"))
		pod.Spec.InitContainers = []corev1.Container{{Name: "init", Image: SubjectImage, Command: Script("echo once >>/disk/file").Command}}
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "sleeper", Image: SubjectImage, Command: []string{"sleep", "9999"}})
		pod.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{HTTPGet: HTTPHit("ready")})
		Mount(pod, "disk", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
		pod = s.Start(pod)
		s.Shell(pod, "main", "echo root >/file; echo shm >/dev/shm/file")
		before := s.State(pod)

		m, pod := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)
		assert.Equal(t, engine, m.Status.Engine)
		pod = s.Move(pod, Node3.Name)

		s.RequireSame(AddressOf(pod, SubjectPort), before)
		assert.Equal(t, "once\nroot\nshm", s.Shell(pod, "main", "cat /disk/file /file /dev/shm/file"))
		assert.Zero(t, Restarts(pod))
	})
}

func TestEngineUndoesAFailure(t *testing.T) {
	Long(t)
	for _, fault := range []struct {
		node   *cluster.Machine
		stage  string
		reason v1alpha1.Reason
	}{{Node1, AfterDump, v1alpha1.ReasonDumpFailed}, {Node2, AfterRestore, v1alpha1.ReasonRestoreFailed}} {
		t.Run(string(fault.reason), func(t *testing.T) {
			AtCRIUStage(t, fault.node, fault.stage, "exit 1")
			EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
				t.Parallel()
				s := NewSpace(t)
				pod := onRuntime(SubjectPod("undone"))
				pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "sleeper", Image: SubjectImage, Command: []string{"sleep", "9999"}})
				pod = s.Start(pod)
				before := s.State(pod)
				conn := s.DialSubject(pod)

				m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), fault.reason)

				assert.Regexp(t, `CRIU: Error \(criu/\S+\): .*action scripts failed`, m.Status.Message)
				assert.EqualValues(t, 3, m.Status.Attempt)
				assert.Equal(t, v1alpha1.StrategyLive, m.Status.Strategy, "Live never falls back")
				s.RequireRunsOn(pod, before)
				assert.Equal(t, before.Instance, s.AskOver(conn), "an open connection survives the undo")
				assert.Equal(t, "ok", s.Shell(pod, "main", "echo ok"))
				s.AwaitPods(1)
			})
		})
	}
}

func TestTheDumpHoldsNoBulkMemory(t *testing.T) {
	Long(t)
	AtCRIUStage(t, Node1, AfterDump, `du -sb "$CRTOOLS_IMAGE_DIR/" | cut -f1 >/run/stage/size`)
	for _, engine := range []v1alpha1.Engine{v1alpha1.EngineCRIU, v1alpha1.EngineRunc} {
		t.Run(string(engine), func(t *testing.T) { requireNoBulkInTheDump(t, engine) })
	}
}

func requireNoBulkInTheDump(t *testing.T, engine v1alpha1.Engine) {
	s := NewSpace(t)
	pod := s.Start(ForEngine(engine, SubjectPod("large", "--memory=128")))
	before := s.State(pod)

	m, moved := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)

	s.RequireSame(AddressOf(moved, SubjectPort), before)
	images, err := strconv.Atoi(On(t, Node1, "cat /run/stage/size"))
	require.NoError(t, err)
	assert.Less(t, images, 4<<20)
	assert.Greater(t, m.Status.Source.SentBytes, int64(100<<20))
	assert.GreaterOrEqual(t, m.Status.Source.Rounds, int32(2))
}
