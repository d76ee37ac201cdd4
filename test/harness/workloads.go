package harness

import (
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/controller-runtime/pkg/client"

	appsv1 "k8s.io/api/apps/v1"

	corev1 "k8s.io/api/core/v1"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// Preferring has the scheduler put a workload's pods on that node while it can.
func Preferring(node *cluster.Machine, pod *corev1.Pod) *corev1.Pod {
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
		Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Name}},
		}},
	}}}}
	return pod
}

func StatefulSetOf(pod *corev1.Pod) *appsv1.StatefulSet {
	return &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec:       appsv1.StatefulSetSpec{ServiceName: pod.Name, Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: TemplateOf(pod)},
	}
}

// WithoutInterim has the pod move sequentially if it keeps its name.
func WithoutInterim(pod *corev1.Pod) *corev1.Pod {
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationInterimPod, "false")
	return pod
}

// WithStandby has the pod ask for one.
func WithStandby(mode v1alpha1.StandbyMode, pod *corev1.Pod) *corev1.Pod {
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationStandby, string(mode))
	return pod
}

// AwaitStandby returns the PodMigration of the pod's standby, once that has all that the pod had when this was called.
func (s *Space) AwaitStandby(pod *corev1.Pod) *Migration {
	s.Helper()
	called, m := time.Now(), &Migration{}
	Eventually(s.T, func() error {
		if err := API.Get(s.Context(), client.ObjectKey{Namespace: s.Namespace, Name: v1alpha1.StandbyName(pod)}, m); err != nil {
			return err
		}
		report := m.Status.CurrentSource().Standby
		fresh := report.FedAt
		if m.Spec.Standby.Period() > 0 {
			fresh = report.CheckpointAt
		}
		return Expect(m.Status.Phase == v1alpha1.PhaseStandby && fresh != nil && fresh.After(called), "the standby is %s: %s", m.Status.Phase, m.Status.Message)
	})
	return m
}

// StartSet returns the one pod of a StatefulSet, on node1.
func (s *Space) StartSet(template *corev1.Pod) *corev1.Pod {
	s.Helper()
	s.Create(StatefulSetOf(Preferring(Node1, template)))
	pod := s.Pod(template.Name + "-0")
	require.Equal(s, Node1.Name, pod.Spec.NodeName)
	return pod
}

// WithLog adds a container that keeps appending the next number to an open file on the volume.
func WithLog(pod *corev1.Pod, volume corev1.VolumeSource) *corev1.Pod {
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "writer", Image: SubjectImage, Command: []string{
		"sh", "-c", `trap exit TERM; exec 3>>/data/log; while :; do let n++; echo $n >&3; sleep 0.05; done`,
	}})
	Mount(pod, "data", volume)
	// The kubelet then changes the open file's mode whenever it mounts the volume.
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(2000))}
	return pod
}

// RequireWholeLog requires the log to grow, with no number lost or repeated.
func (s *Space) RequireWholeLog(pod *corev1.Pod) {
	s.Helper()
	read := func() []string { return strings.Fields(s.Shell(pod, "writer", "cat /data/log")) }
	before := len(read())
	Eventually(s.T, func() error { return Expect(len(read()) > before, "the log does not grow") })
	for i, line := range read() {
		require.Equal(s, strconv.Itoa(i+1), line)
	}
}
