package e2e

import (
	"cmp"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
	. "drover.dev/drover/test/harness"
)

func TestAnAlteredSnapshotIsRefusedAndKept(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.Start(SubjectPod("app"))
	before := s.State(old)
	m := suspend(s, old)
	pack := slices.MaxFunc(objectsOf(s, m), func(a, b object) int { return cmp.Compare(a.size, b.size) })
	flip := func() {
		content, err := os.ReadFile(pack.path)
		require.NoError(t, err)
		content[len(content)/2] ^= 1
		require.NoError(t, os.WriteFile(pack.path, content, 0o600))
	}
	flip()

	require.Contains(t, pluginRefusal(s, "resume", old.Name), v1alpha1.ReasonSnapshotInvalid)

	assert.Empty(t, s.Pods()[0].Spec.NodeName)
	awaitSnapshots(s, 1)
	stored := &v1alpha1.PodSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: m.Status.Snapshot}}
	require.ErrorContains(t, API.Delete(t.Context(), stored, client.PropagationPolicy(metav1.DeletePropagationForeground)), "--cascade=background")
	require.Contains(t, pluginRefusal(s, "cancel", old.Name), "kubectl drover resume")
	flip()
	s.Kubectl("drover", "resume", old.Name)
	s.RequireSame(AddressOf(requireResumed(s, m), SubjectPort), before)
}

func TestAnEarlierSnapshotTakesThePlaceOfOneThatIsRefused(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.StartSet(SubjectPod("db"))
	before, earlier := s.State(old), takeSnapshot(s, old)
	m := s.AwaitPhase(s.BeginAsGiven(Spec{PodName: old.Name, Store: v1alpha1.StoreSuspend}), v1alpha1.PhaseSuspended)
	for _, o := range objectsOf(s, m) {
		if strings.Contains(o.path, string(m.UID)) {
			require.NoError(t, os.Truncate(o.path, 1))
		}
	}
	require.Contains(t, pluginRefusal(s, "resume", old.Name), v1alpha1.ReasonSnapshotInvalid)

	s.Kubectl("drover", "resume", old.Name, "--from", earlier.Name)

	s.RequireSame(AddressOf(s.Pod(old.Name), SubjectPort), before)
	assert.Equal(t, v1alpha1.ReasonPodStopped, s.AwaitPhase(m, v1alpha1.PhaseFailed).Status.Reason)
}

func TestAPodResumesByItselfOnceItsNodeHasMountedTheStore(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	old := s.Start(pinned(Preferring(Node1, SubjectPod("app"))))
	before := s.State(old)
	m := suspend(s, old)
	On(t, Node1, `mount -t tmpfs none "$1"`, machine.SharedDir)
	unmount := sync.OnceFunc(func() { On(t, Node1, `umount "$1"`, machine.SharedDir) })
	t.Cleanup(unmount)

	require.Contains(t, pluginRefusal(s, "resume", old.Name), v1alpha1.ReasonStoreFailed)
	unmount()

	s.RequireSame(AddressOf(requireResumed(s, m), SubjectPort), before)
}

func TestAResumeLeavesANodeThatCannotTakeThePod(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	old := Preferring(Node1, SubjectPod("app", "--memory=64"))
	old.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].Weight = 10
	old = s.Start(old)
	before, m := s.State(old), suspend(s, old)
	WithAgentFlags(t, Node1, "--staging-limit=16Mi")

	s.Kubectl("patch", "pod", old.Name, "-p", `{"spec":{"schedulingGates":null}}`)

	pod := requireResumed(s, m)
	assert.NotEqual(t, Node1.Name, pod.Spec.NodeName)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
}

func TestAKubeletThatRejectsAResumingPodCostsItsJobNothing(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	startJobOnNode1(s)
	old := s.PodOf("job")
	before, m := s.State(old), suspend(s, old)

	startController := StopController(t)
	s.Kubectl("patch", "pod", old.Name, "-p", `{"spec":{"schedulingGates":null}}`)
	held := Await(s, old, "given a node or kept from it", func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" || observed.BindingHeld(pod) })
	require.Empty(t, held.Spec.NodeName, "its Job still has it")
	uncordon := Cordon(t, Node1)
	startController()
	startKubelet := Stop(t, Node1, cluster.Kubelet)
	uncordon()
	Await(s, old, "given a node", func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	s.Kubectl("label", "node", Node1.Name, room+"-")
	s.Kubectl("label", "node", Node2.Name, room+"=true")
	startKubelet()

	pod := requireResumed(s, m)
	assert.Equal(t, Node2.Name, pod.Spec.NodeName)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
	assert.Empty(t, s.Kubectl("get", "jobs", "-o", "jsonpath={..status.failed}"))
	assert.NotContains(t, s.Kubectl("events"), v1alpha1.ReservationPolicy)
}
