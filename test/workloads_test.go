package test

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
)

func uidsOf(pods []*corev1.Pod) sets.Set[types.UID] {
	uids := sets.New[types.UID]()
	for _, pod := range pods {
		uids.Insert(pod.UID)
	}
	return uids
}

func TestAReplicaSetMakesNoSpareAndCanScaleAfterwards(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		s.create(deploymentOf(onRuntime(subjectPod("web")), 2))
		pods, versions := s.awaitPods(2), record[*corev1.Pod](s, &corev1.PodList{})

		first, second := s.begin(live(&pods[0], "")), s.begin(live(&pods[1], ""))
		s.succeeded(first, v1alpha1.StrategyLive)
		s.succeeded(second, v1alpha1.StrategyLive)

		s.awaitPods(2)
		assert.Len(t, uidsOf(versions()), 4, "the two pods and their replacements")
		s.kubectl("scale", "deployment", "web", "--replicas=3")
		s.awaitPods(3)
	})
}

func TestARolloutOrAScaleDownDuringAMoveEndsCorrectly(t *testing.T) {
	long(t)
	for name, c := range map[string]struct {
		command []string
		left    int
	}{
		"rollout":    {[]string{"set", "env", "deployment/web", "REVISION=2"}, 1},
		"scale-down": {[]string{"scale", "deployment/web", "--replicas=0"}, 0},
	} {
		for _, committed := range []bool{false, true} {
			t.Run(name+map[bool]string{false: " in the pause", true: " after the commit"}[committed], func(t *testing.T) {
				s := newSpace(t)
				template := preferring(node1, subjectPod("web"))
				// This gate keeps the replacement unready, and so the move in Finishing.
				template.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "test/open"}}
				s.create(deploymentOf(template, 1))
				s.kubectl("patch", "deployment", "web", "-p", `{"spec":{"strategy":{"rollingUpdate":{"maxUnavailable":1}}}}`)
				openGates := func() (pods []corev1.Pod) {
					pods = s.pods()
					for _, pod := range pods {
						_, _ = s.try("patch", "pod", pod.Name, "--subresource=status", "-p", `{"status":{"conditions":[{"type":"test/open","status":"True"}]}}`)
					}
					return pods
				}
				eventually(t, func() error { return expect(len(openGates()) == 1, "there is no pod") })
				old := &s.awaitPods(1)[0]
				stall := stallAt(t, node1, afterDump)
				m := s.begin(live(old, node2.Name))
				if stall.awaitReached(); committed {
					stall.lift()
					s.awaitPhase(m, v1alpha1.PhaseFinishing)
				}

				s.kubectl(c.command...)
				eventually(t, func() error {
					return expect(!slices.ContainsFunc(s.pods(), func(pod corev1.Pod) bool { return pod.UID == old.UID && pod.DeletionTimestamp == nil }), "the old pod stays")
				})
				stall.lift()

				eventually(t, func() error {
					pods := openGates()
					return expect(len(pods) == c.left && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return len(pod.Spec.Containers[0].Env) == 0 }),
						"there are %d pods, or one of the old revision", len(pods))
				})
				s.requireNothingLeft(await(s, m, "over", func(m *migration) bool { return m.Status.Phase.Final() }))
				s.awaitPods(c.left)
			})
		}
	}
}

func TestAnIndexedJobKeepsItsBooks(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	template := subjectPod("job")
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{
		CompletionMode: new(batchv1.IndexedCompletion), Completions: new(int32(2)), Parallelism: new(int32(2)), BackoffLimit: new(int32(0)), Template: templateOf(template),
	}}
	s.create(job)
	pods, versions := s.awaitPods(2), record[*corev1.Pod](s, &corev1.PodList{})

	for i, keepName := range []bool{false, true} {
		before := s.state(&pods[i])
		_, moved := s.succeeded(s.begin(spec{PodName: pods[i].Name, KeepName: keepName}), v1alpha1.StrategyLive)
		s.requireSame(addressOf(moved, subjectPort), before)
		assert.Equal(t, pods[i].Labels, moved.Labels)
		_, _ = s.try("exec", moved.Name, "--", "kill", "1") // The exec may die with the container.
	}

	job = await(s, job, "over", func(job *batchv1.Job) bool { return job.Status.CompletionTime != nil || job.Status.Failed > 0 })
	assert.Equal(t, "0,1", job.Status.CompletedIndexes)
	assert.Equal(t, []int32{2, 0}, []int32{job.Status.Succeeded, job.Status.Failed})
	assert.Len(t, uidsOf(versions()), 5, "the two pods, their replacements and a placeholder")
}

func TestAnUnknownOwnerAndAHostPortAreRefusedUnlessThePodOptsIn(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "operator"}}
	s.create(owner)
	class := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Value: 4711, PreemptionPolicy: new(corev1.PreemptNever)}
	require.NoError(t, api.Create(t.Context(), class))
	t.Cleanup(func() { assert.NoError(t, api.Delete(context.Background(), class)) })
	pod := subjectPod("managed")
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID, Controller: new(true)}}
	pod.Spec.PriorityClassName, pod.Spec.Containers[0].Ports = class.Name, []corev1.ContainerPort{{ContainerPort: subjectPort, HostPort: 18080}}
	pod = s.start(pod)
	before := s.state(pod)

	s.requireRefused(pod, live(pod, ""), v1alpha1.ReasonUnsupportedOwner)
	s.kubectl("annotate", "pod", pod.Name, allow.Annotation+"=unknown-owner")
	s.requireRefused(pod, live(pod, ""), v1alpha1.ReasonHostPort)
	s.kubectl("annotate", "--overwrite", "pod", pod.Name, allow.Annotation+"=unknown-owner, hostport")
	assert.Contains(t, s.requireRefused(pod, live(pod, ""), v1alpha1.ReasonInvalidAnnotation).Status.Message, `"hostport"`)
	s.kubectl("annotate", "--overwrite", "pod", pod.Name, allow.Annotation+"=Unknown-Owner, host-port")
	_, moved := s.succeeded(s.begin(live(pod, "")), v1alpha1.StrategyLive)

	assert.Equal(t, pod.Name, moved.Name)
	assert.Equal(t, pod.OwnerReferences, moved.OwnerReferences)
	assert.EqualValues(t, 4711, *moved.Spec.Priority)
	s.requireSame(addressOf(moved, subjectPort), before)
}

// inZones puts node1 and node2 in one zone, and node3 in another. It returns the key.
func (s *space) inZones() string {
	key := "test.drover.dev/zone-of-" + s.namespace
	for node, zone := range map[*cluster.Machine]string{node1: "a", node2: "a", node3: "b"} {
		s.kubectl("label", "node", node.Name, key+"="+zone)
	}
	s.Cleanup(func() { assert.NoError(s, lab.Kubectl(context.Background(), "label", "nodes", "--all", key+"-").Run()) })
	return key
}

func TestSpreadAndAntiAffinityHoldForTheResult(t *testing.T) {
	long(t)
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
			s := newSpace(t)
			zone := s.inZones()
			var pods []*corev1.Pod
			for _, node := range []*cluster.Machine{node1, node3} {
				pod := subjectPod("on-" + node.Name)
				pod.Labels, pod.Spec.NodeName = twins.MatchLabels, node.Name
				constrain(&pod.Spec, zone)
				pods = append(pods, s.start(pod))
			}
			before := s.state(pods[0])

			refusal := map[string]v1alpha1.Reason{"spread": v1alpha1.ReasonSpreadViolated, "anti-affinity": v1alpha1.ReasonTargetFull}[name]
			s.requireRefused(pods[0], live(pods[0], node3.Name), refusal)
			m, moved := s.succeeded(s.begin(live(pods[0], "")), v1alpha1.StrategyLive)

			assert.Equal(t, node2.Name, moved.Spec.NodeName)
			assert.Equal(t, name == "anti-affinity", m.Status.Sequential)
			assert.Equal(t, twins.MatchLabels, moved.Labels)
			s.requireSame(addressOf(moved, subjectPort), before)
		})
	}
}

// budget returns once the PodDisruptionBudget of the pods with that app label has counted them.
func (s *space) budget(app string, maxUnavailable, pods int32) *policyv1.PodDisruptionBudget {
	budget := &policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Name: app}, Spec: policyv1.PodDisruptionBudgetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}, MaxUnavailable: new(intstr.FromInt32(maxUnavailable)),
	}}
	s.create(budget)
	return await(s, budget, "counted", func(b *policyv1.PodDisruptionBudget) bool { return b.Status.CurrentHealthy == pods })
}

func TestABudgetOfZeroAllowsOnlyLiveMovesOneAtATime(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	s.create(deploymentOf(subjectPod("web"), 2))
	pods := s.awaitPods(2)
	s.budget("web", 0, 2)
	budgets, migrations := record[*policyv1.PodDisruptionBudget](s, &policyv1.PodDisruptionBudgetList{}), record[*migration](s, &v1alpha1.PodMigrationList{})

	for _, how := range []spec{{Strategy: v1alpha1.StrategyHandoff}, {KeepName: true}} {
		how.PodName, how.TimeoutSeconds = pods[0].Name, 10 // Preflight must fit in that.
		s.requireRefused(&pods[0], how, v1alpha1.ReasonDisruptionBudget)
	}
	first, second := s.begin(live(&pods[0], "")), s.begin(live(&pods[1], ""))
	_, pod := s.succeeded(first, v1alpha1.StrategyLive)
	s.succeeded(second, v1alpha1.StrategyLive)

	underWay, waited := sets.New[string](), false
	for _, m := range migrations() {
		if underWay.Delete(m.Name); m.Moving() && m.Status.TargetPod != "" {
			underWay.Insert(m.Name)
		}
		require.LessOrEqual(t, len(underWay), 1)
		waited = waited || m.Status.Reason == v1alpha1.ReasonBudgetBusy
	}
	assert.True(t, waited)

	waiting := await(s, s.begin(spec{PodName: pod.Name, KeepName: true}), "waiting", func(m *migration) bool { return m.Status.Reason == v1alpha1.ReasonDisruptionBudget })
	s.kubectl("patch", "pdb", "web", "-p", `{"spec":{"maxUnavailable":1}}`)
	s.succeeded(waiting, v1alpha1.StrategyLive)
	for _, budget := range budgets() {
		assert.NotEqual(t, policyv1.SyncFailedReason, meta.FindStatusCondition(budget.Status.Conditions, policyv1.DisruptionAllowedCondition).Reason)
	}
}
