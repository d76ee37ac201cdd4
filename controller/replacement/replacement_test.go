package replacement

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/cpuset"

	"drover.dev/drover/api/v1alpha1"
)

func migration(uid, target string) *v1alpha1.PodMigration {
	return &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: "move", UID: types.UID(uid)}, Spec: v1alpha1.PodMigrationSpec{TargetNode: target}}
}

func sourcePod() *corev1.Pod {
	zone := corev1.NodeSelectorRequirement{Key: "zone", Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "redis", Labels: map[string]string{"app": "redis"}},
		Spec: corev1.PodSpec{
			NodeName:            "node1",
			Priority:            new(int32(5)),
			Containers:          []corev1.Container{{Name: "main"}},
			EphemeralContainers: []corev1.EphemeralContainer{{}},
			Affinity: &corev1.Affinity{
				NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
					NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{zone}}, {}},
				}},
				PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{MatchLabelKeys: []string{"app"}}}},
			},
		},
		Status: corev1.PodStatus{PodIP: "10.0.0.1"},
	}
}

func TestLiveCopy(t *testing.T) {
	source := sourcePod()
	pod := Live(migration("a", ""), source, Origin{}, []string{"node3"})
	require.Equal(t, sourcePod(), source)
	require.Equal(t, source.Labels, pod.Labels)
	require.Equal(t, "redis", pod.Spec.Hostname)
	require.Equal(t, "move", pod.Annotations[v1alpha1.AnnotationAwaitRestore])
	require.Empty(t, pod.Spec.NodeName)
	require.Nil(t, pod.Spec.Priority)
	require.Nil(t, pod.Spec.EphemeralContainers)
	require.Nil(t, pod.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution[0].MatchLabelKeys)
	require.Equal(t, []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: "zone", Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}},
		{Key: v1alpha1.LabelNode, Operator: corev1.NodeSelectorOpNotIn, Values: []string{"node1", "node3"}},
	}}}, requiredTerms(&pod.Spec))
}

func TestElevenMovesGiveTheSpecOfOne(t *testing.T) {
	nodes := []string{"node2", "node1"}
	pod := sourcePod()
	var first *corev1.Pod
	for i := range 11 {
		pod = Live(migration(fmt.Sprint(i), nodes[i%2]), pod, Origin{}, nil)
		pod.Spec.NodeName = nodes[i%2]
		if i == 0 {
			first = pod
		}
	}
	require.Equal(t, first.Spec, pod.Spec)
	require.Len(t, pod.Name, len(first.Name))
	require.NotEqual(t, first.Name, pod.Name)
}

func TestHandoffKeepsNothingOfEarlierMoves(t *testing.T) {
	want := Handoff(migration("z", ""), sourcePod(), v1alpha1.OrderStartFirst)
	want.Spec.RuntimeClassName = new(v1alpha1.RuntimeClass)

	pod := Handoff(migration("a", "node2"), sourcePod(), v1alpha1.OrderHook)
	require.Equal(t, []corev1.EnvVar{{Name: v1alpha1.EnvPredecessor, Value: "10.0.0.1"}}, pod.Spec.Containers[0].Env)
	pod.Spec.NodeName = "node2"
	pod = Handoff(migration("b", "node3"), pod, v1alpha1.OrderStopFirst)
	pod.Spec.NodeName = "node3"
	pod = Live(migration("c", "node1"), pod, Origin{}, nil)
	require.True(t, hasHold(&pod.Spec))
	require.Equal(t, Started, pod.Annotations[v1alpha1.AnnotationStart])
	pod.Spec.NodeName = "node1"
	pod = Handoff(migration("z", ""), pod, v1alpha1.OrderStartFirst)

	wantBytes, err := want.Marshal()
	require.NoError(t, err)
	gotBytes, err := pod.Marshal()
	require.NoError(t, err)
	require.Equal(t, wantBytes, gotBytes, pod.String())
}

func TestAPodsOwnPinsOutliveItsMoves(t *testing.T) {
	own := []corev1.NodeSelectorTerm{
		{MatchFields: []corev1.NodeSelectorRequirement{byName(corev1.NodeSelectorOpIn, "node1")}},
		{MatchFields: []corev1.NodeSelectorRequirement{byName(corev1.NodeSelectorOpIn, "node2")}},
	}
	pod := sourcePod()
	pod.Spec.NodeName = "node1"
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: own}}}
	for _, move := range []struct{ named, landed string }{{"", "node2"}, {"", "node1"}, {"node2", "node2"}, {"", "node1"}} {
		pod = Handoff(migration("a", move.named), pod, v1alpha1.OrderStartFirst, "node3")
		pod.Spec.NodeName = move.landed
		terms := requiredTerms(&AsAsked(pod).Spec)
		require.Len(t, terms, len(own))
		for i := range own {
			require.Equal(t, own[i].MatchFields, terms[i].MatchFields)
		}
	}
}

func TestLongNamesStayValid(t *testing.T) {
	source := sourcePod()
	source.Name = strings.Repeat("a", 62) + "-" + strings.Repeat("b", 190)
	source.Spec.NodeName = strings.Repeat("n.", 100) + "n"
	pod := Live(migration("a", ""), source, Origin{}, nil)
	require.Empty(t, validation.IsDNS1123Label(pod.Name))
	require.Equal(t, strings.Repeat("a", 62), pod.Spec.Hostname)
	require.Empty(t, validation.IsValidLabelValue(NodeLabel(source.Spec.NodeName)))
	require.True(t, Avoids(pod, source.Spec.NodeName))
}

func TestOriginTravels(t *testing.T) {
	origin := Origin{Node: "node1", CPUFeatures: "avx"}
	here := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: "node2"}}
	for want, change := range map[string]func(*corev1.Pod){
		"node1 moved":     func(*corev1.Pod) {},
		"node2 restarted": func(pod *corev1.Pod) { pod.Status.ContainerStatuses = []corev1.ContainerStatus{{RestartCount: 1}} },
		"node2 copied":    func(pod *corev1.Pod) { pod.Name = "other" },
	} {
		pod := Live(migration("a", ""), sourcePod(), origin, nil)
		change(pod)
		got, problem := OriginOf(pod, here)
		require.Nil(t, problem)
		require.Equal(t, want[:5], got.Node, want)
	}
	_, problem := OriginOf(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{v1alpha1.AnnotationOrigin: "{"}}}, here)
	require.Equal(t, v1alpha1.ReasonInvalidAnnotation, problem.Reason)
}

func TestAdmission(t *testing.T) {
	sent := Live(migration("a", ""), sourcePod(), Origin{}, nil)
	admitted := sent.DeepCopy()
	admitted.Spec.Priority = new(int32(5))
	admitted.Spec.Tolerations = []corev1.Toleration{{Key: "spot"}}
	admitted.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "OWNER", Value: "another"}}
	admitted.Spec.InitContainers = append(admitted.Spec.InitContainers, corev1.Container{Name: "set-up"})
	require.Nil(t, Alteration(sent, admitted))
	for _, change := range []func(*corev1.Container){
		func(c *corev1.Container) { c.Image += "-newer" },
		func(c *corev1.Container) { c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "more"}) },
		func(c *corev1.Container) { c.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(7))} },
		func(c *corev1.Container) {
			c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("1")}
		},
	} {
		changed := admitted.DeepCopy()
		change(&changed.Spec.Containers[0])
		require.NotNil(t, Alteration(sent, changed))
	}
	admitted.Spec.Containers = append(admitted.Spec.Containers, corev1.Container{Name: "proxy"})
	delete(admitted.Annotations, v1alpha1.AnnotationAwaitRestore)
	require.Equal(t, "Admission changes the copy's containers, annotation drover.dev/await-restore", Alteration(sent, admitted).Message)

	pods := corev1.Resource("pods")
	require.Equal(t, v1alpha1.ReasonQuotaExceeded, Rejection(apierrors.NewForbidden(pods, "p", errors.New("exceeded quota: q"))).Reason)
	require.Equal(t, v1alpha1.ReasonReplacementRejected, Rejection(apierrors.NewForbidden(pods, "p", errors.New("violates PodSecurity"))).Reason)
	require.Nil(t, Rejection(apierrors.NewInternalError(errors.New("failed calling webhook"))))
}

func TestAnOriginWithoutRegisterSizesTakesThoseOfThePresentNode(t *testing.T) {
	here := &v1alpha1.MigrationNode{Status: v1alpha1.MigrationNodeStatus{XSaveBytes: 832, SVEVectorBytes: 32}}
	originWith := func(fields string) Origin {
		origin, problem := OriginOf(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "app", Annotations: map[string]string{
			v1alpha1.AnnotationOrigin: `{"version":1,"pod":"app","node":"node1","kernel":"6.1","criu":"4.2.0",` + fields + `}`,
		}}}, here)
		require.Nil(t, problem)
		return origin
	}
	require.True(t, originWith(`"cpu":"xsave"`).OutgrownBy(2696))
	require.False(t, originWith(`"cpu":"xsave"`).OutgrownBy(832))
	require.True(t, originWith(`"cpu":"xsave","xsave":576`).OutgrownBy(832))
	require.False(t, originWith(`"cpu":"xsave xsavec"`).OutgrownBy(2696))
	require.EqualValues(t, 32, originWith(`"cpu":"asimd sve"`).SVEVectorBytes)
	require.Zero(t, originWith(`"cpu":"asimd"`).SVEVectorBytes)
}

func TestAProgramKnowsOnlyTheCPUsOfItsOrigin(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "app", Annotations: map[string]string{}}}
	for _, possible := range []int32{8, 64} {
		origin, problem := OriginOf(pod, &v1alpha1.MigrationNode{Status: v1alpha1.MigrationNodeStatus{PossibleCPUs: possible}})
		require.Nil(t, problem)
		require.True(t, origin.KnowsAnyOf(cpuset.New()))
		require.True(t, origin.KnowsAnyOf(cpuset.New(7, 40)))
		require.False(t, origin.KnowsAnyOf(cpuset.New(8, 40)), "on a node of %d", possible)
		origin.record(pod)
	}
}

func TestAPlaceholderKeepsOnlyThoseNamesThatPlaceIt(t *testing.T) {
	source := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "kafka-0", OwnerReferences: []metav1.OwnerReference{{Name: "kafka"}},
		Labels: map[string]string{"pod": "kafka-0", "set": "kafka", "spread": "kafka", "inject": "false"}}}
	source.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"spread": "kafka"}}}}
	placeholder := source.DeepCopy()
	Anonymize(placeholder, source)
	require.Equal(t, map[string]string{"spread": "kafka", "inject": "false"}, placeholder.Labels)
}

func TestOneContainersRestartTeachesTheOthersNoCPUs(t *testing.T) {
	here := &v1alpha1.MigrationNode{Status: v1alpha1.MigrationNodeStatus{PossibleCPUs: 64}}
	for restarts, want := range map[int32]int32{0: 8, 1: 64} {
		pod := Live(migration("a", ""), sourcePod(), Origin{PossibleCPUs: 8}, nil)
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "sidecar"})
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", RestartCount: restarts}, {Name: "sidecar", RestartCount: 1}}
		origin, problem := OriginOf(pod, here)
		require.Nil(t, problem)
		require.Equal(t, want, origin.PossibleCPUs)
	}
}

func TestOnlyALiveCopyHasLessOfItsActiveDeadline(t *testing.T) {
	source, start := sourcePod(), metav1.Unix(1e9, 0)
	source.Spec.ActiveDeadlineSeconds, source.Status.StartTime = new(int64(3600)), &start
	for pod, want := range map[*corev1.Pod]int64{Live(migration("a", ""), source, Origin{}, nil): 300, Handoff(migration("a", ""), source, ""): 3600} {
		KeepDeadline(pod, source, start.Add(55*time.Minute))
		require.Equal(t, want, *pod.Spec.ActiveDeadlineSeconds)
	}
}

func TestKubeOVNIsAskedAnewForACopysAddress(t *testing.T) {
	source := sourcePod()
	source.Annotations = map[string]string{}
	for _, key := range []string{"allocated", "routed", "ip_address", "mac_address"} {
		source.Annotations["ovn.kubernetes.io/"+key] = "set"
	}
	asked := func(pod *corev1.Pod) []string {
		return slices.DeleteFunc(slices.Sorted(maps.Keys(pod.Annotations)), func(key string) bool { return !strings.HasPrefix(key, "ovn.") })
	}
	pod := Live(migration("a", ""), source, Origin{}, nil)
	require.Equal(t, []string{"ovn.kubernetes.io/ip_address", "ovn.kubernetes.io/mac_address"}, asked(pod))
	MakePlaceholder(pod, false)
	require.Empty(t, asked(pod))
}
