package e2e

import (
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// suspend returns once the pod's node is rid of it.
func suspend(s *Space, pod *corev1.Pod) *Migration {
	s.Helper()
	s.Kubectl("drover", "suspend", pod.Name)
	return awaitSuspension(s, pod)
}

// pluginRefusal returns what a command of the plugin says as it fails.
func pluginRefusal(s *Space, args ...string) string {
	s.Helper()
	output, err := s.Try(append([]string{"drover"}, args...)...)
	require.Error(s, err, output)
	return output
}

func awaitSuspension(s *Space, pod *corev1.Pod) *Migration {
	s.Helper()
	m := s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseSuspended)
	s.RequireNodesClean(m)
	return m
}

// requireResumed returns the pod, of which the store no longer has anything.
func requireResumed(s *Space, m *Migration) *corev1.Pod {
	s.Helper()
	m = s.AwaitPhase(m, v1alpha1.PhaseSucceeded)
	s.RequireNothingLeft(m)
	awaitSnapshots(s, 0)
	assert.Empty(s, objectsOf(s, m))
	return s.Pod(m.Status.TargetPod)
}

func TestASuspendedPodFreesItsNodeAndResumesOnce(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		old := s.Start(onRuntime(SubjectPod("notebook")))
		before := s.State(old)
		s.Shell(old, "main", "echo kept >/note")

		m := suspend(s, old)

		assert.Empty(t, s.Pods()[0].Spec.NodeName)
		assert.Regexp(t, "notebook .*Suspended", s.Kubectl("drover", "status"))
		assert.Contains(t, s.Kubectl("drover", "resume", old.Name), "notebook has resumed on")

		pod := requireResumed(s, m)
		assert.Empty(t, s.RequireSame(AddressOf(pod, SubjectPort), before).Corrupt)
		assert.Equal(t, "kept", s.Shell(pod, "main", "cat /note"))
		assert.Equal(t, old.Labels, pod.Labels)
		assert.Contains(t, pluginRefusal(s, "resume", old.Name), "pod notebook is not suspended")
		s.RequireSame(AddressOf(s.MoveAsGiven(pod, otherThan(pod)), SubjectPort), before)
	})
}

func TestAPodThatKnowsItsAddressHasItAfterASuspensionAndIsRefusedASnapshot(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	template := SubjectPod("app")
	template.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}}}
	old := s.Start(template)
	before, conn := s.State(old), s.DialSubject(old)

	m := suspend(s, old)
	s.Kubectl("drover", "resume", old.Name)

	requireResumed(s, m)
	s.RequireSame(AddressOf(old, SubjectPort), before)
	require.NoError(t, conn.SetDeadline(time.Now().Add(Patience)))
	_, writeErr := io.WriteString(conn, "GET / HTTP/1.1\r\n")
	_, readErr := conn.Read(make([]byte, 1))
	assert.ErrorIs(t, errors.Join(writeErr, readErr), syscall.ECONNRESET)
	assert.Contains(t, pluginRefusal(s, "snapshot", old.Name), v1alpha1.ReasonAddressNotKept)
}

func TestASuspendedPodTakesItsDiskAlong(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	old := s.StartSet(WithLog(SubjectPod("db"), volume))
	before := s.State(old)

	m := suspend(s, old)
	s.Kubectl("drover", "resume", old.Name)

	pod := requireResumed(s, m)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
	s.RequireWholeLog(pod)
	assert.Contains(t, pluginRefusal(s, "snapshot", old.Name), "volume-ahead")
}

func otherThan(pod *corev1.Pod) *cluster.Machine {
	if pod.Spec.NodeName == Node2.Name {
		return Node3
	}
	return Node2
}

func TestNothingStartsColdInASuspendedPodsPlace(t *testing.T) {
	t.Parallel()
	for kind, start := range map[string]func(*Space, *corev1.Pod) *corev1.Pod{
		"StatefulSet": (*Space).StartSet,
		"Deployment": func(s *Space, template *corev1.Pod) *corev1.Pod {
			s.Create(DeploymentOf(template, 1))
			return s.PodOf("app")
		},
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			old := start(s, s.ResidentPod("app", "", ""))
			before, versions := s.Residents(old), record[*corev1.Pod](s, &corev1.PodList{})

			m := suspend(s, old)
			assert.Equal(t, old.OwnerReferences, s.Pods()[0].OwnerReferences)
			s.Kubectl("drover", "resume", old.Name)

			pod := requireResumed(s, m)
			s.CheckResidents(pod, before)
			assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
			assert.Len(t, uidsOf(versions()), 2, "the pod and its replacement")
		})
	}
}

// room labels the nodes that startJobOnNode1's pod may run on.
const room = "test.drover.dev/room"

// startJobOnNode1 starts one that ends with its first failure.
func startJobOnNode1(s *Space) *batchv1.Job {
	s.Kubectl("label", "node", Node1.Name, room+"=true")
	s.Cleanup(func() {
		assert.NoError(s, Lab.Kubectl(context.Background(), "label", "nodes", "--all", room+"-").Run())
	})
	template := SubjectPod("job")
	template.Spec.NodeSelector = map[string]string{room: "true"}
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	template.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: "1m"}
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: TemplateOf(template)}}
	s.Create(job)
	return job
}

func TestAJobThatIsEvictedWithNoRoomOutlivesEveryNode(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	job := startJobOnNode1(s)
	old := s.PodOf("job")
	before := s.State(old)
	s.Kubectl("label", "node", Node1.Name, room+"-")

	require.True(t, apierrors.IsNotFound(keepEvicting(s, old.Name)))

	m := Await(s, awaitSuspension(s, old), "waiting for room", func(m *Migration) bool { return strings.Contains(m.Status.Message, "when a node can take it") })
	assert.Equal(t, corev1.PodPending, s.Pods()[0].Status.Phase)
	for _, node := range Lab.Nodes {
		s.RemoveNode(node)()
	}
	s.Kubectl("label", "node", Node2.Name, room+"=true")
	pod := requireResumed(s, m)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
	_, _ = s.Try("exec", pod.Name, "--", "kill", "1") // The exec may die with the container.
	job = Await(s, job, "over", func(job *batchv1.Job) bool { return job.Status.CompletionTime != nil || job.Status.Failed > 0 })
	assert.Equal(t, []int32{1, 0}, []int32{job.Status.Succeeded, job.Status.Failed})
}

func TestADrainWithADeadlineSuspendsWhatFitsNowhere(t *testing.T) {
	s := newDrainSpace(t)
	s.Create(DeploymentOf(pinned(SubjectPod("stuck")), 1))
	old := s.PodOf("stuck")
	before := s.State(old)

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{Deadline: new(metav1.NewTime(time.Now().Add(30 * time.Second)))}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{old.Name: v1alpha1.OutcomeSuspended}, outcomes(s, drain))
	m := awaitSuspension(s, old)
	s.Kubectl("uncordon", Node1.Name)
	s.RequireSame(AddressOf(requireResumed(s, m), SubjectPort), before)
}

func TestAPodThatResumesWhereItWasIsNotEvictedAgain(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := pinned(SubjectPod("app"))
	old.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: "1m"}
	old = s.Start(old)
	before := s.State(old)
	require.True(t, apierrors.IsTooManyRequests(s.Evict(old.Name)))

	pod := requireResumed(s, migrationOf(s, old))

	assert.True(t, apierrors.IsNotFound(s.Evict(old.Name)))
	s.RequireRunsOn(pod, before)
}

func TestAnEvictionSuspendsAPodThatOtherNodesCannotTakeForAllTheirRoom(t *testing.T) {
	Long(t)
	for name, bar := range map[string]func(*Space, *corev1.Pod){
		"its volume": func(s *Space, pod *corev1.Pod) {
			s.Bind("data", corev1.ReadWriteMany, corev1.PersistentVolumeSpec{
				PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: On(s.T, Node1, "mktemp -d")}}, NodeAffinity: onlyOnNode1(),
			})
			Mount(pod, "data", Claimed("data"))
		},
		"their CPUs": func(s *Space, _ *corev1.Pod) {
			for _, node := range []*cluster.Machine{Node2, Node3} {
				pretendCPU(s, node, func(features []string) []string { return features[1:] })
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, old := newDrainSpace(t), SubjectPod("app")
			old.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: "1m"}
			bar(s, old)
			old = s.Start(old)
			before := s.State(old)
			foreseen := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{DryRun: true, Deadline: new(metav1.NewTime(time.Now().Add(time.Hour)))}), "")
			assert.Equal(t, map[string]v1alpha1.Outcome{old.Name: v1alpha1.OutcomeSuspended}, outcomes(s, foreseen))
			s.Kubectl("delete", "podmigrations", "--all")

			require.True(t, apierrors.IsTooManyRequests(s.Evict(old.Name)))

			s.RequireSame(AddressOf(requireResumed(s, migrationOf(s, old)), SubjectPort), before)
		})
	}
}

func TestASuspensionOutlastsRestartsOfDrover(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	old := s.Start(pinned(Preferring(Node1, SubjectPod("app"))))
	before := s.State(old)
	dump := StallAt(t, Node1, AfterDump)
	m := s.BeginAsGiven(Spec{PodName: old.Name, Store: v1alpha1.StoreSuspend})
	dump.AwaitReached()
	Restart(t, Node1, cluster.Agent)
	dump.Lift()
	awaitSuspension(s, old)
	StopController(t)()

	restore := StallAt(t, Node1, AfterRestore)
	s.Kubectl("patch", "pod", old.Name, "-p", `{"spec":{"schedulingGates":null}}`)
	restore.AwaitReached()
	Restart(t, Node1, cluster.Agent)
	restore.Lift()

	s.RequireSame(AddressOf(requireResumed(s, m), SubjectPort), before)
}

func TestADeletedSuspendedPodLeavesItsSnapshot(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.Start(SubjectPod("app"))
	before := s.State(old)
	m := suspend(s, old)

	s.DeletePod(old.Name)

	m = s.FailedWith(m, v1alpha1.ReasonPodStopped)
	s.Kubectl("drover", "resume", old.Name, "--from", m.Status.Snapshot)
	s.RequireSame(AddressOf(s.Pod(old.Name), SubjectPort), before)
	awaitSnapshots(s, 0)
}

func TestAnEvictionTakesAPodThroughTheStoreIfItsQuotaIsFull(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web"), 1))
	old := s.PodOf("web")
	before := s.State(old)
	limitPods(s, 1)

	require.True(t, apierrors.IsTooManyRequests(s.Evict(old.Name)))

	s.RequireSame(AddressOf(requireResumed(s, migrationOf(s, old)), SubjectPort), before)
}

func TestASuspensionIsPreCopied(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("app", "--memory=1"))
	s.Shell(pod, "main", "head -c 64000000 /dev/urandom >/still")

	report := suspend(s, pod).Status.Source

	assert.Greater(t, report.UploadedBytes, int64(64e6))
	assert.Less(t, report.FrozenSentBytes, report.UploadedBytes/2)
}
