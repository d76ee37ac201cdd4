package preflight

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

func reasons(problems []v1alpha1.Problem) (all []v1alpha1.Reason) {
	for _, problem := range problems {
		all = append(all, problem.Reason)
	}
	return all
}

func TestLiveNamesEveryProblem(t *testing.T) {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "a.b"},
		Spec: corev1.PodSpec{
			HostNetwork: true, HostUsers: new(false), ShareProcessNamespace: new(false),
			Volumes:        []corev1.Volume{{VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{}}}},
			InitContainers: []corev1.Container{{TTY: true}, {SecurityContext: &corev1.SecurityContext{Privileged: new(true)}}},
			Containers: []corev1.Container{{
				SecurityContext: &corev1.SecurityContext{Privileged: new(true)},

				VolumeMounts: []corev1.VolumeMount{{}},

				TTY: true, Ports: []corev1.ContainerPort{{ContainerPort: 1}, {HostPort: 80}},
				Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{"cpu": {}, "example.com/gpu": {}}},
			}},
		},
		Status: corev1.PodStatus{EphemeralContainerStatuses: []corev1.ContainerStatus{{}, {State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{}}}}},
	}
	require.Equal(t, []v1alpha1.Reason{
		v1alpha1.ReasonHostNamespace, v1alpha1.ReasonUnsupportedNamespace, v1alpha1.ReasonHostPath, v1alpha1.ReasonDevice, v1alpha1.ReasonHostPort,
		v1alpha1.ReasonDevice, v1alpha1.ReasonUnsupportedHostname,
	}, reasons(Live(pod)))
}

func TestClaims(t *testing.T) {
	type modes = []corev1.PersistentVolumeAccessMode
	unsupported := []v1alpha1.Reason{v1alpha1.ReasonUnsupportedVolume}
	for name, test := range map[string]struct {
		modes                         modes
		local, readOnly, hook, single bool
		want                          []v1alpha1.Reason
	}{
		"shared":                    {modes: modes{corev1.ReadWriteMany}},
		"read by many":              {modes: modes{corev1.ReadOnlyMany, corev1.ReadWriteOnce}, readOnly: true},
		"written, though readable":  {modes: modes{corev1.ReadOnlyMany, corev1.ReadWriteOnce}, single: true},
		"single node":               {modes: modes{corev1.ReadWriteOnce}, single: true},
		"single node, and the hook": {modes: modes{corev1.ReadWriteOnce}, hook: true, single: true},
		"local":                     {modes: modes{corev1.ReadWriteOnce}, local: true, want: unsupported},
		"single pod":                {modes: modes{corev1.ReadWriteOncePod}, single: true},
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data", ReadOnly: test.readOnly},
		}}}}}
		volume := &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{AccessModes: test.modes}}
		if test.local {
			volume.Spec.Local = &corev1.LocalVolumeSource{}
		}
		if test.hook {
			pod.Annotations = map[string]string{v1alpha1.AnnotationHandoff: "80/"}
		}
		problems, single := Volumes(pod, map[string]*corev1.PersistentVolume{"data": volume}, v1alpha1.StrategyAuto)
		require.Equal(t, test.want, reasons(problems), name)
		require.Equal(t, test.single, single != "", name)
	}
}

func TestCompatible(t *testing.T) {
	type status = v1alpha1.MigrationNodeStatus
	node := func() *v1alpha1.MigrationNode {
		return &v1alpha1.MigrationNode{Status: status{
			Architecture: "amd64", PageSize: 4096, CgroupVersion: 2, KernelVersion: "7.1.0", CRIUVersion: "4.3.0",
			CPUFeatures: []string{"avx", "avx512f", "xsave"}, FreeDiskBytes: 30, FreeMemoryBytes: 20,
			XSaveBytes: 832, SVEVectorBytes: 32, SecurityModule: v1alpha1.SecurityModuleNone, Features: []v1alpha1.Feature{v1alpha1.FeatureFacade},
			Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
		}}
	}
	needs := Needs{Source: node(), MemoryBytes: 20, FileBytes: 10, Origin: replacement.Origin{KernelVersion: "6.12.9+deb13-amd64", CRIUVersion: "4.2.1", CPUFeatures: "avx xsave"}}
	needs.Origin.XSaveBytes, needs.Origin.SVEVectorBytes = 832, 32
	needs.Reliances = []v1alpha1.Reliance{{Feature: v1alpha1.FeatureFacade}}
	for name, test := range map[string]struct {
		change func(*status)
		want   v1alpha1.Reason
	}{
		"back to the origin": {func(s *status) {
			s.KernelVersion, s.CRIUVersion, s.CPUFeatures = "6.12.1-gke", "4.2.1", []string{"avx", "xsave"}
		}, ""},
		"self-test":    {func(s *status) { s.Conditions[0].Status = metav1.ConditionFalse }, v1alpha1.ReasonNodeNotCapable},
		"architecture": {func(s *status) { s.Architecture = "arm64" }, v1alpha1.ReasonIncompatibleNode},
		"page size":    {func(s *status) { s.PageSize = 65536 }, v1alpha1.ReasonIncompatibleNode},
		"cgroups":      {func(s *status) { s.CgroupVersion = 1 }, v1alpha1.ReasonIncompatibleNode},
		"kernel":       {func(s *status) { s.KernelVersion = "6.8.99" }, v1alpha1.ReasonIncompatibleNode},
		"CRIU":         {func(s *status) { s.CRIUVersion = "4.2.0" }, v1alpha1.ReasonIncompatibleNode},
		"CPU":          {func(s *status) { s.CPUFeatures = []string{"avx2"} }, v1alpha1.ReasonIncompatibleNode},
		"XSAVE":        {func(s *status) { s.XSaveBytes++ }, v1alpha1.ReasonIncompatibleNode},
		"SVE":          {func(s *status) { s.SVEVectorBytes = 16 }, v1alpha1.ReasonIncompatibleNode},
		"labels":       {func(s *status) { s.SecurityModule = v1alpha1.SecurityModuleSELinux }, v1alpha1.ReasonIncompatibleNode},
		"reliance":     {func(s *status) { s.Features = nil }, v1alpha1.ReasonIncompatibleNode},
		"disk":         {func(s *status) { s.FreeDiskBytes-- }, v1alpha1.ReasonInsufficientSpace},
		"memory":       {func(s *status) { s.FreeMemoryBytes-- }, v1alpha1.ReasonInsufficientSpace},
	} {
		target := node()
		test.change(&target.Status)
		var got v1alpha1.Reason
		if problem := (Cluster{Agents: map[string]*v1alpha1.MigrationNode{"target": target}}).Compatible("target", needs); problem != nil {
			got = problem.Reason
		}
		require.Equal(t, test.want, got, name)
	}
}

func TestANodeThatLacksWhatThePodReliesOnIsAvoided(t *testing.T) {
	cluster := Cluster{Nodes: map[string]*corev1.Node{}, Agents: map[string]*v1alpha1.MigrationNode{}}
	for name, features := range map[string][]v1alpha1.Feature{"source": nil, "plain": nil, "able": {v1alpha1.FeatureFacade}} {
		cluster.Nodes[name] = &corev1.Node{}
		cluster.Agents[name] = &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.MigrationNodeStatus{
			Features: features, Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
		}}
	}
	needs, problem := cluster.Needs(&corev1.Pod{Spec: corev1.PodSpec{NodeName: "source"}},
		v1alpha1.SourceReport{Reliances: []v1alpha1.Reliance{{Feature: v1alpha1.FeatureFacade, Message: "sqlite3 holds /db"}}})
	require.Nil(t, problem)
	require.Equal(t, Census{Fit: []string{"able"}, Unfit: []string{"plain"}, Problems: []v1alpha1.Problem{
		{Reason: v1alpha1.ReasonIncompatibleNode, Message: "Node plain lacks the feature Facade: sqlite3 holds /db"},
	}}, cluster.Census(needs))
}

func TestOnlyKnownVolumesThatLoseNothingPass(t *testing.T) {
	type source = corev1.VolumeSource
	for name, test := range map[string]struct {
		source                 source
		mountedReadOnly        bool
		passes, mayBeHandedOff bool
	}{
		"emptyDir":              {source{EmptyDir: &corev1.EmptyDirVolumeSource{}}, false, true, true},
		"image":                 {source{Image: &corev1.ImageVolumeSource{}}, false, true, true},
		"NFS":                   {source{NFS: &corev1.NFSVolumeSource{}}, false, true, true},
		"read-only CSI":         {source{CSI: &corev1.CSIVolumeSource{ReadOnly: new(true)}}, false, true, true},
		"CSI mounted read-only": {source{CSI: &corev1.CSIVolumeSource{}}, true, true, true},
		"writable CSI":          {source{CSI: &corev1.CSIVolumeSource{}}, false, false, true},
		"repository":            {source{GitRepo: &corev1.GitRepoVolumeSource{}}, false, false, true},
		"another disk":          {source{ScaleIO: &corev1.ScaleIOVolumeSource{}}, false, false, false},
		"a kind of the future":  {source{}, false, false, false},
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{
			Volumes:        []corev1.Volume{{Name: "v", VolumeSource: test.source}},
			InitContainers: []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "v", ReadOnly: test.mountedReadOnly}}}},
		}}
		for strategy, passes := range map[v1alpha1.Strategy]bool{v1alpha1.StrategyAuto: test.passes, v1alpha1.StrategyHandoff: test.mayBeHandedOff} {
			problems, _ := Volumes(pod, nil, strategy)
			require.Equal(t, passes, problems == nil, "%s, %s", name, strategy)
		}
	}
}

func TestOnlyAnEngineOfTheStockRuntimeCanBeAskedFor(t *testing.T) {
	for text, want := range map[string][]v1alpha1.Reason{
		"Runc": nil, "Kubelet": nil, "CRIU": {v1alpha1.ReasonInvalidAnnotation}, "kubelet": {v1alpha1.ReasonInvalidAnnotation},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{v1alpha1.AnnotationEngine: text}}, Status: corev1.PodStatus{Phase: corev1.PodRunning}}
		require.Equal(t, want, reasons(Movable(pod)), text)
	}
}
