package e2e

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func requireNoVolumeReportInThePause(t *testing.T, m *Migration) {
	t.Helper()
	require.Len(t, m.Status.Ledger.Disks, 1)
	assert.True(t, m.Status.Ledger.Herald.Heard, "the target's kubelet had not reported the disk")
	said, err := os.ReadFile(NodesOf(m)[0].LogPath(cluster.Agent))
	require.NoError(t, err)
	assert.Regexp(t, "Reported a disk unmounted.*"+m.Namespace+"/"+m.Name, string(said))
}

// startWithDisk runs a StatefulSet of one pod, which logs to a ReadWriteOnce claim.
func startWithDisk(s *Space, template *corev1.Pod) (*corev1.Pod, *Witness, Disk) {
	s.Helper()
	volume, disk := s.Claim("data", corev1.ReadWriteOnce)
	template = WithLog(template, volume)
	w := s.Witness(template)
	return s.StartSet(template), w, disk
}

func TestAMoveByAStandbyHasNoVolumeReportInItsPause(t *testing.T) {
	t.Parallel()
	Long(t)
	s := NewSpace(t)
	pod, _, _ := startWithDisk(s, WithStandby(v1alpha1.StandbyWarm, SubjectPod("db")))
	standby := s.AwaitStandby(pod)

	m, pod := s.Succeeded(s.Begin(Live(pod, "")), v1alpha1.StrategyLive)

	require.Equal(t, standby.Name, m.Status.Standby)
	assert.True(t, m.Status.Ledger.Herald.Heard, "the target's kubelet had not reported the disk")
	s.RequireWholeLog(pod)
	s.RequireNothingLeft(standby)
}

func TestAHeraldThatGetsTheDiskRunsNothing(t *testing.T) {
	t.Parallel()
	Long(t)
	s := NewSpace(t)
	pod, w, _ := startWithDisk(s, SubjectPod("db"))
	s.Kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":["`+KeepFinalizer+`"]}}`)

	m := s.AwaitPhase(s.Begin(Live(pod, Node2.Name)), v1alpha1.PhaseReplacing)
	herald := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: m.Status.Ledger.Herald.Pod}}
	herald = Await(s, herald, "failed", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	assert.Equal(t, "StartError", herald.Status.ContainerStatuses[0].State.Terminated.Reason)
	s.Kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":null}}`)

	m, pod = s.Succeeded(m, v1alpha1.StrategyLive)
	s.RequireWholeLog(pod)
	w.CheckOwnGuarantees(m)
}

func TestADiskMovesThoughAQuotaRefusesItsHerald(t *testing.T) {
	t.Parallel()
	Long(t)
	s := NewSpace(t)
	pod, w, _ := startWithDisk(s, SubjectPod("db"))
	limitPods(s, 2)

	m, pod := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)

	assert.False(t, m.Status.Ledger.Herald.Heard)
	s.RequireWholeLog(pod)
	w.CheckOwnGuarantees(m)
}

func TestAnUndoneMoveLeavesTheDiskWhereItWasAndNoHerald(t *testing.T) {
	Long(t)
	AllowHolds(t)
	s := NewSpace(t)
	pod, w, disk := startWithDisk(s, SubjectPod("db"))
	m := Await(s, s.BeginHeld(Live(pod, Node2.Name), v1alpha1.PhaseParking), "heralded", func(m *Migration) bool { return m.Status.Ledger.Herald.SentAt != nil })
	require.Len(t, s.Pods(), 3)

	s.Kubectl("annotate", "podmigration", m.Name, v1alpha1.AnnotationCancel+"=true")
	s.HoldIn(m, "")

	w.CheckOwnGuarantees(s.FailedWith(m, v1alpha1.ReasonCancelled))
	assert.Len(t, s.Pods(), 1)
	assert.Equal(t, []string{"attach node1", "mount node1"}, disk.Events())
}

func TestADrainOutlastsAPodThatIsRestoredOnItsNodeUnderAnotherName(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	s.Create(DeploymentOf(Preferring(Node1, WithLog(SubjectPod("db"), volume)), 1))
	old := s.PodOf("db")
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	Cordon(t, Node1)
	Cordon(t, Node3)
	require.True(t, apierrors.IsTooManyRequests(s.Evict(old.Name)))
	s.FailedWith(migrationOf(s, old), v1alpha1.ReasonRestoreFailed)

	require.True(t, apierrors.IsNotFound(keepEvicting(s, old.Name)))

	assert.Empty(t, s.Kubectl("get", "pods", "--field-selector", "spec.nodeName="+Node1.Name, "-o", "name"))
	assert.Len(t, s.Migrations(), 1)
}
