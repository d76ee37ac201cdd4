package faults

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

const period = 5 * time.Second

// guarded is a pod on node1 that has a standby with checkpoints.
type guarded struct {
	*Witness
	pod     *corev1.Pod
	standby *Migration
	before  report.State
}

// guardOneOfEachKind returns them once each has a checkpoint with the file /note.
func guardOneOfEachKind(t *testing.T, tolerations ...corev1.Toleration) map[string]*guarded {
	KeepControllerOff(t, Node1)
	all := map[string]*guarded{}
	for kind, start := range map[string]func(*Space, *corev1.Pod) *corev1.Pod{
		"Deployment": func(s *Space, template *corev1.Pod) *corev1.Pod {
			s.Create(DeploymentOf(Preferring(Node1, template), 1))
			return s.PodOf(template.Name)
		},
		"StatefulSet": (*Space).StartSet,
		"sequential":  func(s *Space, template *corev1.Pod) *corev1.Pod { return s.StartSet(WithoutInterim(template)) },
		"Job": func(s *Space, template *corev1.Pod) *corev1.Pod {
			template.Spec.RestartPolicy = corev1.RestartPolicyNever
			s.Create(&batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: TemplateOf(Preferring(Node1, template))}})
			return s.PodOf(template.Name)
		},
		"bare": (*Space).Start,
	} {
		template := WithStandby(v1alpha1.StandbyMode(period.String()), SubjectPod("app", "--memory=8"))
		template.Spec.Tolerations = tolerations
		g := &guarded{Witness: NewSpace(t).Witness(template)}
		g.pod, all[kind] = start(g.Space, template), g
		g.before = g.State(g.pod)
		g.Shell(g.pod, "main", "echo kept >/note")
	}
	for _, g := range all {
		g.standby = g.AwaitStandby(g.pod)
	}
	return all
}

// powerOffNode1 ends all that runs there for these pods.
func powerOffNode1(t *testing.T, all map[string]*guarded) (boot func()) {
	startKubelet, startAgent := Stop(t, Node1, cluster.Kubelet), KillWithGuard(t, Node1)
	for _, g := range all {
		KillFrozen(t, Node1, g.pod.UID)
	}
	return func() { startAgent(); startKubelet(); awaitReady(t, Node1) }
}

// loseNode1 also waits until that is in doubt.
func loseNode1(t *testing.T, all map[string]*guarded) (boot func()) {
	boot = powerOffNode1(t, all)
	for _, g := range all {
		awaitDoubt(g)
		g.AllowRewind()
	}
	return boot
}

func awaitDoubt(g *guarded) {
	Await(g.Space, g.standby, "in doubt", func(m *Migration) bool { return strings.Contains(m.Status.Message, "is in doubt") })
}

// Each outage begins once the node is in doubt, and ends when it has been declared off.
func TestTheFaultMatrixOfFailovers(t *testing.T) {
	for name, outage := range map[string]func(*testing.T) (lift func()){
		"none":       func(*testing.T) func() { return func() {} },
		"controller": ControllerDies,
		"containerd": CrashOn(cluster.Containerd, Node2, Node3),
		"kubelet":    CrashOn(cluster.Kubelet, Node2, Node3),
	} {
		t.Run(name, func(t *testing.T) {
			all := guardOneOfEachKind(t)
			boot := loseNode1(t, all)
			uncordon := Cordon(t, Node1) // It keeps the controller's pods off that node.
			failOver(t, all, outage(t), func() { uncordon(); boot() })
		})
	}
}

func failOver(t *testing.T, all map[string]*guarded, lift, boot func()) {
	untaint := DeclareNode1Off(t)
	lift()
	for _, g := range all {
		g.standby = g.AwaitPhase(g.standby, v1alpha1.PhaseSucceeded)
	}
	untaint()
	boot()
	for kind, g := range all {
		t.Run(kind, func(t *testing.T) { g.T = t; g.judgeFailover() })
	}
	CheckOutOfTheWay(t, Lab.Nodes...)
}

// impatient stands for the five minutes that Kubernetes gives a pod by default.
func impatient() (tolerations []corev1.Toleration) {
	for _, taint := range v1alpha1.DoubtTaints {
		tolerations = append(tolerations, corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(60))})
	}
	return tolerations
}

// outstay returns when the pods would have been removed from node1, and their owners are held back no longer.
func outstay(t *testing.T, all map[string]*guarded) {
	bystander := SubjectPod("bystander", "--memory=1")
	bystander.Spec.Tolerations, bystander.Spec.NodeName = impatient(), Node1.Name
	s := NewSpace(t)
	s.Create(bystander)
	Await(s, bystander, "removed", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	for _, g := range []*guarded{all["Deployment"], all["Job"]} {
		Eventually(t, func() error {
			another := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: g.Namespace, Name: "another", OwnerReferences: g.pod.OwnerReferences}, Spec: bystander.Spec}
			return API.Create(t.Context(), another, client.DryRunAll)
		})
	}
	for kind, g := range all {
		require.Empty(t, g.Kubectl("get", "pod", g.pod.Name, "-o", "jsonpath={.metadata.deletionTimestamp}"), kind)
	}
}

func TestAStandbyWaitsLongerThanItsPodToleratesALostNode(t *testing.T) {
	all := guardOneOfEachKind(t, impatient()...)
	boot := loseNode1(t, all)
	uncordon := Cordon(t, Node1)
	outstay(t, all)

	failOver(t, all, func() {}, func() { uncordon(); boot() })
}

func (g *guarded) judgeFailover() {
	g.Kubectl("annotate", "pod", g.standby.Status.TargetPod, v1alpha1.AnnotationStandby+"-") // Its next standby would pass for a trace.
	m := g.CheckOwnGuarantees(g.standby)
	g.Log(m.Status.Message)
	require.NotNil(g, m.Status.Failover)
	assert.LessOrEqual(g, m.Status.Failover.LostMilliseconds, period.Milliseconds())
	pod := g.Pod(m.Status.TargetPod)
	g.RequireSame(AddressOf(pod, SubjectPort), g.before)
	assert.Equal(g, "kept", g.Shell(pod, "main", "cat /note"))
	assert.Equal(g, g.pod.Labels, pod.Labels)
	assert.Equal(g, g.pod.Spec.Tolerations, pod.Spec.Tolerations)
	assert.Equal(g, g.pod.OwnerReferences, pod.OwnerReferences)
	assert.Empty(g, g.Kubectl("get", "jobs", "-o", "jsonpath={..status.failed}"))
	assert.Regexp(g, `FailedOver .* It lost the [0-9.]+ s`, g.Kubectl("events", "--for", "pod/"+pod.Name))
}

func TestAStandbyDoesNotResumeBesideANodeThatIsMerelyCutOff(t *testing.T) {
	all := guardOneOfEachKind(t, impatient()...)
	plug := all["bare"].Unplug(Node1)
	for _, g := range all {
		awaitDoubt(g)
	}
	for _, g := range all {
		assert.ErrorContains(t, g.Evict(g.pod.Name), "keeps its checkpoint")
	}
	outstay(t, all)
	plug()
	awaitReady(t, Node1)
	for _, g := range all {
		assert.Nil(t, g.AwaitStandby(g.pod).Status.Failover)
		assert.Equal(t, replacement.TolerationLimits(g.pod), replacement.TolerationLimits(g.Pod(g.pod.Name)))
		g.RequireRunsOn(g.pod, g.before)
		assert.Equal(t, g.pod.OwnerReferences, g.PodOf("app").OwnerReferences)
		assert.Equal(t, string(g.pod.UID), g.Kubectl("get", "configmaps", "-o", "jsonpath={..ownerReferences..uid}"))
	}
}

// awaitCheckpoints needs no report from node1.
func awaitCheckpoints(all map[string]*guarded, count int) {
	for range count {
		for _, g := range all {
			hold := g.HoldCRIU(g.standby, Node1, "pre-dump")
			hold.AwaitPID()
			hold.Release()
			On(g.T, Node1, `rm "$1.reached"`, hold.File)
		}
	}
}

func TestAStandbyDoesNotResumeWhileItHearsANodeThatIsDeclaredOff(t *testing.T) {
	AllowHolds(t)
	all := guardOneOfEachKind(t)
	reconnect := FilterOutput(t, Node1, "test-cut", "tcp dport 6443 drop")
	for _, g := range all {
		awaitDoubt(g)
	}
	uncordon := Cordon(t, Node1)

	var boot func()
	failOver(t, all, func() {
		for _, g := range all {
			Await(g.Space, g.standby, "told to resume", func(m *Migration) bool { return m.Status.HeldCopy == v1alpha1.HeldCopyResume })
		}
		awaitCheckpoints(all, 2)
		for _, g := range all {
			Await(g.Space, g.standby, "parked", func(m *Migration) bool { return m.Status.CurrentTarget().State == v1alpha1.TargetParked })
		}
		boot = powerOffNode1(t, all)
		for _, g := range all {
			g.AllowRewind()
		}
	}, func() { reconnect(); uncordon(); boot() })
}

func TestCheckpointsGoOnWhileTheAPIServerIsDown(t *testing.T) {
	AllowHolds(t)
	all := guardOneOfEachKind(t)
	lift := apiServerDies(t)
	awaitCheckpoints(all, 2)
	lift()

	for kind, g := range all {
		assert.Equal(t, g.standby.UID, g.AwaitStandby(g.pod).UID, kind)
	}
}
