package test

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/cli"
)

// check runs kubectl drover check, and returns its forecasts for this namespace's pods.
func (s *space) check(args ...string) map[string]cli.Forecast {
	s.Helper()
	output, err := cluster.Output(lab.Kubectl(s.Context(), append([]string{"drover", "check", "-n", s.namespace, "-o", "json"}, args...)...))
	require.NoError(s, err)
	return s.forecasts(output)
}

func (s *space) forecasts(reports ...string) map[string]cli.Forecast {
	s.Helper()
	forecasts := map[string]cli.Forecast{}
	for _, output := range reports {
		var report cli.Report
		require.NoError(s, json.Unmarshal([]byte(output), &report))
		for _, forecast := range report.Pods {
			if forecast.Namespace == s.namespace {
				forecasts[forecast.Pod] = forecast
			}
		}
	}
	return forecasts
}

// checkEach checks this test's pods. A check of their node would also meet those of other tests.
func (s *space) checkEach() map[string]cli.Forecast {
	s.Helper()
	pods := s.pods()
	outputs := make([]string, len(pods))
	var group errgroup.Group
	group.SetLimit(8)
	for i, pod := range pods {
		group.Go(func() (err error) { outputs[i], err = s.try("drover", "check", "-o", "json", pod.Name); return err })
	}
	require.NoError(s, group.Wait())
	return s.forecasts(outputs...)
}

func TestAPodThatCannotBeDumpedIsRefusedOrHandedOffAsPredicted(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	s.create(deploymentOf(preferring(node1, undumpable("undumpable")), 1))
	pod := s.podOf("undumpable")
	before := s.state(pod)
	const reason = v1alpha1.ReasonUnsupportedFile

	underLive, underAuto := s.check(pod.Name, "--strategy", "Live")[pod.Name], s.check(pod.Name)[pod.Name]
	assert.Equal(t, cli.OutcomeFail, underLive.Outcome)
	assert.Equal(t, cli.OutcomeHandoff, underAuto.Outcome)
	assert.Equal(t, []v1alpha1.Reason{reason, reason}, []v1alpha1.Reason{underLive.Reason, underAuto.Reason})
	text := s.kubectl("drover", "check", pod.Name)
	assert.Contains(t, text, "userfaultfd")
	assert.Contains(t, text, reason.Info().Advice)
	assert.Empty(t, s.kubectl("get", "podmigrations", "-o", "name"), "check leaves nothing")

	m := s.requireRefused(pod, live(pod, node2.Name), reason)
	assert.Equal(t, v1alpha1.SourceRefused, m.Status.Source.State, "the agent stopped at preflight, so nothing was frozen")
	assert.Empty(t, m.Status.TargetPod)

	m, replacement := s.succeeded(s.begin(spec{PodName: pod.Name}), v1alpha1.StrategyHandoff)
	assert.Equal(t, reason, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "userfaultfd")
	assert.NotEqual(t, before.Instance, s.state(replacement).Instance)
	s.awaitPods(1)
}

func TestCheckNamesEachObstacle(t *testing.T) {
	s := newSpace(t)
	holding := func(what string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) { pod.Spec.Containers[0].Args = []string{"--hold=" + what} }
	}
	withInit := func(command string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) {
			pod.Spec.InitContainers = []corev1.Container{{
				Name: "init", Image: subjectImage, Command: script(command).Command,
				SecurityContext: &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"NET_ADMIN"}}},
			}}
		}
	}
	cases := map[string]struct {
		change func(*corev1.Pod)
		reason v1alpha1.Reason
	}{
		"plain":    {func(*corev1.Pod) {}, ""},
		"mptcp":    {holding("mptcp"), ""},
		"sysv":     {holding("sysv"), ""},
		"rule":     {withInit("ip rule add fwmark 7 table 7"), ""},
		"address":  {withInit("ip address add 10.79.200.1/32 dev lo"), v1alpha1.ReasonOwnNetworkSetup},
		"exec":     {func(*corev1.Pod) {}, ""},
		"terminal": {func(pod *corev1.Pod) { pod.Spec.Containers[0].TTY = true }, ""},
		"pids":     {func(pod *corev1.Pod) { pod.Spec.ShareProcessNamespace = new(true) }, v1alpha1.ReasonUnsupportedNamespace},
		"unix": {func(pod *corev1.Pod) {
			holding("unix")(pod)
			pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "peer", Image: subjectImage, Args: []string{"--hold=unix", "--listen=:8081"}})
		}, ""},
		"nested": {func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Command = script("unshare -u /subject & wait").Command
			pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"SYS_ADMIN"}}}
		}, v1alpha1.ReasonUnsupportedNamespace},
		"forked": {func(pod *corev1.Pod) {
			// Eight subshells share one large variable, which their parent then gives up.
			pod.Spec.Containers[0].Command = script(`big=$(head -c 16000000 /dev/zero | tr '\0' x)
				for i in 1 2 3 4 5 6 7 8; do (sleep 9999; :) & done; exec /subject`).Command
			pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("120Mi")}
		}, v1alpha1.ReasonMemoryLimit},
		"hostpath": {func(pod *corev1.Pod) {
			mount(pod, "host", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/tmp"}})
		}, v1alpha1.ReasonHostPath},
	}
	for name, c := range cases {
		pod := subjectPod(name)
		c.change(pod)
		s.create(pod)
	}
	pods := s.awaitPods(len(cases))
	for _, pod := range pods {
		s.state(&pod)
	}
	s.stateAt(addressOf(s.pod("unix"), 8081))
	session := lab.Kubectl(t.Context(), "-n", s.namespace, "exec", "exec", "--", "sh", "-c", "wget -qO- 127.0.0.1:8080/hit/exec; sleep 9999")
	require.NoError(t, session.Start())
	t.Cleanup(func() { _ = session.Wait() })
	eventually(t, func() error { return expect(s.state(s.pod("exec")).Hits["exec"] == 1, "the exec has not begun") })

	for _, selection := range [][]string{{"--node", node1.Name}, {"-A"}} {
		forecasts := s.check(selection...)
		for name, c := range cases {
			outcome := cli.OutcomeFail // They are bare.
			if c.reason == "" {
				outcome = cli.OutcomeLive
			}
			assert.Equal(t, c.reason, forecasts[name].Reason, "%s: %s", name, forecasts[name].Message)
			assert.Equal(t, outcome, forecasts[name].Outcome, name)
		}
	}
	assert.Equal(t, pods, s.pods(), "check changes nothing")
}

func TestTheKubeletEngineNeedsItsCRIUOptions(t *testing.T) {
	s := newSpace(t)
	pod := subjectPod("stock")
	pod.Spec.RuntimeClassName = nil
	pod = s.start(pod)
	assert.Equal(t, v1alpha1.EngineKubelet, s.check(pod.Name)[pod.Name].Engine)

	on(t, node1, "mv /etc/criu/runc.conf /etc/criu/runc.away")
	t.Cleanup(func() { on(t, node1, "mv /etc/criu/runc.away /etc/criu/runc.conf") })
	m := s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonNeedsDroverRuntime)
	assert.Contains(t, m.Status.Message, "network-lock skip")
}

func (s *space) awaitSelfTest(node *cluster.Machine, want metav1.ConditionStatus) *v1alpha1.MigrationNode {
	s.Helper()
	published := &v1alpha1.MigrationNode{}
	eventually(s.T, func() error {
		err := api.Get(context.Background(), client.ObjectKey{Name: node.Name}, published)
		return errors.Join(err, expect(meta.IsStatusConditionPresentAndEqual(published.Status.Conditions, v1alpha1.ConditionReady, want), "%s is not Ready=%s", node.Name, want))
	})
	return published
}

func TestANodeThatFailsItsSelfTestIsNoTarget(t *testing.T) {
	s := newSpace(t)
	pod := s.start(subjectPod("careful"))
	before := s.state(pod)
	on(t, node2, "echo 'action-script /bin/false' >/etc/criu/default.conf")
	t.Cleanup(func() {
		on(t, node2, "rm /etc/criu/default.conf")
		restart(t, node2, cluster.Agent)
		s.awaitSelfTest(node2, metav1.ConditionTrue)
	})
	restart(t, node2, cluster.Agent)
	published := s.awaitSelfTest(node2, metav1.ConditionFalse)
	assert.Contains(t, published.Status.Conditions[0].Message, "CRIU: Error")

	s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonNodeNotCapable)
	moved := s.move(pod, "")
	assert.Equal(t, node3.Name, moved.Spec.NodeName)
	s.requireSame(addressOf(moved, subjectPort), before)
}

// pretendCPU changes the features that a node has published, until its agent
// next publishes. The lab's nodes share one CPU.
func (s *space) pretendCPU(node *cluster.Machine, change func([]string) []string) {
	s.Helper()
	published := s.awaitSelfTest(node, metav1.ConditionTrue)
	actual := published.Status.CPUFeatures
	require.NotEmpty(s, actual)
	set := func(features []string) {
		patch, err := json.Marshal(map[string]map[string][]string{"status": {"cpuFeatures": features}})
		require.NoError(s, err)
		require.NoError(s, api.Patch(context.Background(), published.DeepCopy(), client.RawPatch(types.MergePatchType, patch)))
	}
	set(change(slices.Clone(actual)))
	s.Cleanup(func() { set(actual) })
}

func TestACPUIsJudgedByWhereTheProgramStarted(t *testing.T) {
	s := newSpace(t)
	pod := s.start(subjectPod("traveller"))
	before := s.state(pod)

	start := stop(t, node3, cluster.Agent)
	s.pretendCPU(node3, func(features []string) []string { return features[1:] })
	s.requireRefused(pod, live(pod, node3.Name), v1alpha1.ReasonIncompatibleNode)
	pod = s.move(pod, "")
	assert.Equal(t, node2.Name, pod.Spec.NodeName, "the only compatible node")
	start()

	// node2 now seems to have more than node1, where the program chose its code.
	start = stop(t, node2, cluster.Agent)
	s.pretendCPU(node2, func(features []string) []string { return append(features, "zzz") })
	m := s.awaitPhase(s.begin(spec{PodName: pod.Name, TargetNode: node1.Name, Strategy: v1alpha1.StrategyLive}), v1alpha1.PhasePreflight)
	start()
	_, pod = s.succeeded(m, v1alpha1.StrategyLive)
	s.requireSame(addressOf(pod, subjectPort), before)
}

func TestAReplacementWaitsForRoomAndTakesANodeThatJoins(t *testing.T) {
	long(t)
	s := newSpace(t)
	pod := s.start(withMostOfANode(s, subjectPod("patient")))
	before := s.state(pod)
	s.fill(node2.Name)
	s.kubectl("drain", node3.Name, "--force", "--delete-emptydir-data", "--pod-selector", "app.kubernetes.io/name=drover-controller")
	startKubelet, startAgent := stop(t, node3, cluster.Kubelet), stop(t, node3, cluster.Agent)
	s.kubectl("delete", "node", node3.Name)
	t.Cleanup(func() {
		startKubelet()
		startAgent()
		s.awaitSelfTest(node3, metav1.ConditionTrue)
	})

	hurried := live(pod, "")
	hurried.TimeoutSeconds = 5
	s.requireRefused(pod, hurried, v1alpha1.ReasonTargetFull)

	m := await(s, s.begin(live(pod, "")), "given a replacement", func(m *migration) bool { return m.Status.TargetPod != "" })
	waiting := await(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: m.Status.TargetPod}}, "unschedulable", func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Reason == corev1.PodReasonUnschedulable })
	})
	// Autoscalers pass over pods that select nodes by field or by host name.
	for _, term := range waiting.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		assert.Empty(t, term.MatchFields)
		for _, requirement := range term.MatchExpressions {
			assert.Equal(t, []string{v1alpha1.LabelNode, "NotIn"}, []string{requirement.Key, string(requirement.Operator)})
		}
	}

	startKubelet()
	startAgent()
	_, moved := s.succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, node3.Name, moved.Spec.NodeName)
	s.requireSame(addressOf(moved, subjectPort), before)
}

// The namespace refuses a PodMigration some seconds before its pods are deleted.
func TestACheckOfANodePassesOverAPodThatIsBeingDeleted(t *testing.T) {
	s := newSpace(t)
	s.start(subjectPod("stays", "--memory=1"))
	doomed := newSpace(t)
	doomed.start(subjectPod("goes", "--memory=1"))
	doomed.kubectl("delete", "namespace", doomed.namespace, "--wait=false")

	assert.Equal(t, cli.OutcomeLive, s.check("--node", node1.Name)["stays"].Outcome)
}
