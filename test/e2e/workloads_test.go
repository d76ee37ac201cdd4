package e2e

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func uidsOf(pods []*corev1.Pod) sets.Set[types.UID] {
	uids := sets.New[types.UID]()
	for _, pod := range pods {
		uids.Insert(pod.UID)
	}
	return uids
}

func TestAReplicaSetMakesNoSpareAndCanScaleAfterwards(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		s.Create(DeploymentOf(onRuntime(SubjectPod("web")), 2))
		pods, versions := s.AwaitPods(2), record[*corev1.Pod](s, &corev1.PodList{})

		first, second := s.Begin(Live(&pods[0], "")), s.Begin(Live(&pods[1], ""))
		s.Succeeded(first, v1alpha1.StrategyLive)
		s.Succeeded(second, v1alpha1.StrategyLive)

		s.AwaitPods(2)
		assert.Len(t, uidsOf(versions()), 4, "the two pods and their replacements")
		s.Kubectl("scale", "deployment", "web", "--replicas=3")
		s.AwaitPods(3)
	})
}

func TestARolloutOrAScaleDownDuringAMoveEndsCorrectly(t *testing.T) {
	Long(t)
	for name, c := range map[string]struct {
		command []string
		left    int
	}{
		"rollout":    {[]string{"set", "env", "deployment/web", "REVISION=2"}, 1},
		"scale-down": {[]string{"scale", "deployment/web", "--replicas=0"}, 0},
	} {
		for _, committed := range []bool{false, true} {
			t.Run(name+map[bool]string{false: " in the pause", true: " after the commit"}[committed], func(t *testing.T) {
				s := NewSpace(t)
				template := Preferring(Node1, SubjectPod("web"))
				// This gate keeps the replacement unready, and so the move in Finishing.
				template.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "test/open"}}
				s.Create(DeploymentOf(template, 1))
				s.Kubectl("patch", "deployment", "web", "-p", `{"spec":{"strategy":{"rollingUpdate":{"maxUnavailable":1}}}}`)
				openGates := func() (pods []corev1.Pod) {
					pods = s.Pods()
					for _, pod := range pods {
						_, _ = s.Try("patch", "pod", pod.Name, "--subresource=status", "-p", `{"status":{"conditions":[{"type":"test/open","status":"True"}]}}`)
					}
					return pods
				}
				Eventually(t, func() error { return Expect(len(openGates()) == 1, "there is no pod") })
				old := &s.AwaitPods(1)[0]
				stall := StallAt(t, Node1, AfterDump)
				m := s.Begin(Live(old, Node2.Name))
				if stall.AwaitReached(); committed {
					stall.Lift()
					s.AwaitPhase(m, v1alpha1.PhaseFinishing)
				}

				s.Kubectl(c.command...)
				Eventually(t, func() error {
					return Expect(!slices.ContainsFunc(s.Pods(), func(pod corev1.Pod) bool { return pod.UID == old.UID && pod.DeletionTimestamp == nil }), "the old pod stays")
				})
				stall.Lift()

				Eventually(t, func() error {
					pods := openGates()
					return Expect(len(pods) == c.left && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return len(pod.Spec.Containers[0].Env) == 0 }),
						"there are %d pods, or one of the old revision", len(pods))
				})
				s.RequireNothingLeft(Await(s, m, "over", func(m *Migration) bool { return m.Status.Phase.Final() }))
				s.AwaitPods(c.left)
			})
		}
	}
}

func TestAnIndexedJobKeepsItsBooks(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	template := SubjectPod("job")
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{
		CompletionMode: new(batchv1.IndexedCompletion), Completions: new(int32(2)), Parallelism: new(int32(2)), BackoffLimit: new(int32(0)), Template: TemplateOf(template),
	}}
	s.Create(job)
	pods, versions := s.AwaitPods(2), record[*corev1.Pod](s, &corev1.PodList{})

	for i, keepName := range []bool{false, true} {
		before := s.State(&pods[i])
		_, moved := s.Succeeded(s.Begin(Spec{PodName: pods[i].Name, KeepName: &keepName}), v1alpha1.StrategyLive)
		s.RequireSame(AddressOf(moved, SubjectPort), before)
		assert.Equal(t, pods[i].Labels, moved.Labels)
		_, _ = s.Try("exec", moved.Name, "--", "kill", "1") // The exec may die with the container.
	}

	job = Await(s, job, "over", func(job *batchv1.Job) bool { return job.Status.CompletionTime != nil || job.Status.Failed > 0 })
	assert.Equal(t, "0,1", job.Status.CompletedIndexes)
	assert.Equal(t, []int32{2, 0}, []int32{job.Status.Succeeded, job.Status.Failed})
	assert.Len(t, uidsOf(versions()), 5, "the two pods, their replacements and an interim pod")
}

func TestAnUnknownOwnerAndAHostPortAreRefusedUnlessThePodOptsIn(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "operator"}}
	s.Create(owner)
	class := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace}, Value: 4711, PreemptionPolicy: new(corev1.PreemptNever)}
	require.NoError(t, API.Create(t.Context(), class))
	t.Cleanup(func() { assert.NoError(t, API.Delete(context.Background(), class)) })
	pod := SubjectPod("managed")
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID, Controller: new(true)}}
	pod.Spec.PriorityClassName, pod.Spec.Containers[0].Ports = class.Name, []corev1.ContainerPort{{ContainerPort: SubjectPort, HostPort: 18080}}
	pod = s.Start(pod)
	before := s.State(pod)

	requireRefused(s, pod, Live(pod, ""), v1alpha1.ReasonUnsupportedOwner)
	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"=unknown-owner")
	requireRefused(s, pod, Live(pod, ""), v1alpha1.ReasonHostPort)
	s.Kubectl("annotate", "--overwrite", "pod", pod.Name, allow.Annotation+"=unknown-owner, hostport")
	assert.Contains(t, requireRefused(s, pod, Live(pod, ""), v1alpha1.ReasonInvalidAnnotation).Status.Message, `"hostport"`)
	s.Kubectl("annotate", "--overwrite", "pod", pod.Name, allow.Annotation+"=Unknown-Owner, host-port")
	_, moved := s.Succeeded(s.Begin(Live(pod, "")), v1alpha1.StrategyLive)

	assert.Equal(t, pod.Name, moved.Name)
	assert.Equal(t, pod.OwnerReferences, moved.OwnerReferences)
	assert.EqualValues(t, 4711, *moved.Spec.Priority)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
}

// inZones puts node1 and node2 in one zone, and node3 in another. It returns the key.
func inZones(s *Space) string {
	key := "test.drover.dev/zone-of-" + s.Namespace
	for node, zone := range map[*cluster.Machine]string{Node1: "a", Node2: "a", Node3: "b"} {
		s.Kubectl("label", "node", node.Name, key+"="+zone)
	}
	s.Cleanup(func() { assert.NoError(s, Lab.Kubectl(context.Background(), "label", "nodes", "--all", key+"-").Run()) })
	return key
}

func TestSpreadAndAntiAffinityHoldForTheResult(t *testing.T) {
	Long(t)
	t.Parallel()
	twins := &metav1.LabelSelector{MatchLabels: map[string]string{"app": "twin"}}
	for name, constrain := range map[string]func(*corev1.PodSpec, string){
		"spread": func(spec *corev1.PodSpec, zone string) {
			spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{MaxSkew: 1, TopologyKey: zone, WhenUnsatisfiable: corev1.DoNotSchedule, LabelSelector: twins}}
		},
		"anti-affinity": func(spec *corev1.PodSpec, zone string) {
			spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: zone, LabelSelector: twins}},
			}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			zone := inZones(s)
			var pods []*corev1.Pod
			for _, node := range []*cluster.Machine{Node1, Node3} {
				pod := SubjectPod("on-" + node.Name)
				pod.Labels, pod.Spec.NodeName = twins.MatchLabels, node.Name
				constrain(&pod.Spec, zone)
				pods = append(pods, s.Start(pod))
			}
			before := s.State(pods[0])

			refusal := map[string]v1alpha1.Reason{"spread": v1alpha1.ReasonSpreadViolated, "anti-affinity": v1alpha1.ReasonTargetFull}[name]
			requireRefused(s, pods[0], Live(pods[0], Node3.Name), refusal)
			m, moved := s.Succeeded(s.Begin(Live(pods[0], "")), v1alpha1.StrategyLive)

			assert.Equal(t, Node2.Name, moved.Spec.NodeName)
			assert.Equal(t, name == "anti-affinity", m.Status.Sequential)
			assert.Equal(t, twins.MatchLabels, moved.Labels)
			s.RequireSame(AddressOf(moved, SubjectPort), before)
		})
	}
}

// budget returns once the PodDisruptionBudget of the pods with that app label has counted them.
func budget(s *Space, app string, maxUnavailable, pods int32) *policyv1.PodDisruptionBudget {
	budget := &policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Name: app}, Spec: policyv1.PodDisruptionBudgetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}, MaxUnavailable: new(intstr.FromInt32(maxUnavailable)),
	}}
	s.Create(budget)
	return Await(s, budget, "counted", func(b *policyv1.PodDisruptionBudget) bool { return b.Status.CurrentHealthy == pods })
}

func TestABudgetOfZeroAllowsOnlyLiveMovesOneAtATime(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(WithoutInterim(SubjectPod("web")), 2))
	pods := s.AwaitPods(2)
	budget(s, "web", 0, 2)
	budgets, migrations := record[*policyv1.PodDisruptionBudget](s, &policyv1.PodDisruptionBudgetList{}), record[*Migration](s, &v1alpha1.PodMigrationList{})

	for _, how := range []Spec{{Terms: Terms{Strategy: v1alpha1.StrategyHandoff}}, {KeepName: new(true)}} {
		how.PodName, how.TimeoutSeconds = pods[0].Name, 10 // Preflight must fit in that.
		requireRefused(s, &pods[0], how, v1alpha1.ReasonDisruptionBudget)
	}
	first, second := s.Begin(Live(&pods[0], "")), s.Begin(Live(&pods[1], ""))
	_, pod := s.Succeeded(first, v1alpha1.StrategyLive)
	s.Succeeded(second, v1alpha1.StrategyLive)

	underWay, waited := sets.New[string](), false
	for _, m := range migrations() {
		if underWay.Delete(m.Name); m.Moving() && m.Status.TargetPod != "" {
			underWay.Insert(m.Name)
		}
		require.LessOrEqual(t, len(underWay), 1)
		waited = waited || m.Status.Reason == v1alpha1.ReasonBudgetBusy
	}
	assert.True(t, waited)

	waiting := Await(s, s.Begin(Spec{PodName: pod.Name, KeepName: new(true)}), "waiting", func(m *Migration) bool { return m.Status.Reason == v1alpha1.ReasonDisruptionBudget })
	s.Kubectl("patch", "pdb", "web", "-p", `{"spec":{"maxUnavailable":1}}`)
	s.Succeeded(waiting, v1alpha1.StrategyLive)
	for _, budget := range budgets() {
		assert.NotEqual(t, policyv1.SyncFailedReason, meta.FindStatusCondition(budget.Status.Conditions, policyv1.DisruptionAllowedCondition).Reason)
	}
}
