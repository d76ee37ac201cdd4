package e2e

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/cli"
	. "drover.dev/drover/test/harness"
)

func TestAPodThatCannotBeDumpedIsRefusedOrHandedOffAsPredicted(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, undumpable("undumpable")), 1))
	pod := s.PodOf("undumpable")
	before := s.State(pod)
	const reason = v1alpha1.ReasonUnsupportedFile

	underLive, underAuto := s.Check(pod.Name, "--strategy", "Live")[pod.Name], s.Check(pod.Name)[pod.Name]
	assert.Equal(t, cli.OutcomeFail, underLive.Outcome)
	assert.Equal(t, cli.OutcomeHandoff, underAuto.Outcome)
	assert.Equal(t, []v1alpha1.Reason{reason, reason}, []v1alpha1.Reason{underLive.Reason, underAuto.Reason})
	text := s.Kubectl("drover", "check", pod.Name)
	assert.Contains(t, text, "userfaultfd")
	assert.Contains(t, text, reason.Info().Advice)
	assert.Empty(t, s.Kubectl("get", "podmigrations", "-o", "name"), "check leaves nothing")

	m := requireRefused(s, pod, Live(pod, Node2.Name), reason)
	assert.Equal(t, v1alpha1.SourceRefused, m.Status.Source.State, "the agent stopped at preflight, so nothing was frozen")
	assert.Empty(t, m.Status.TargetPod)

	m, replacement := s.Succeeded(s.Begin(Spec{PodName: pod.Name}), v1alpha1.StrategyHandoff)
	assert.Equal(t, reason, m.Status.Reason)
	assert.Contains(t, m.Status.Message, "userfaultfd")
	assert.NotEqual(t, before.Instance, s.State(replacement).Instance)
	s.AwaitPods(1)
}

func TestCheckNamesEachObstacle(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	holding := func(what string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) { pod.Spec.Containers[0].Args = []string{"--hold=" + what} }
	}
	withInit := func(command string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) {
			pod.Spec.InitContainers = []corev1.Container{{
				Name: "init", Image: SubjectImage, Command: Script(command).Command,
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
		"pids":     {func(pod *corev1.Pod) { pod.Spec.ShareProcessNamespace = new(true) }, ""},
		"unix": {func(pod *corev1.Pod) {
			holding("unix")(pod)
			pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "peer", Image: SubjectImage, Args: []string{"--hold=unix", "--listen=:8081"}})
		}, ""},
		"nested": {func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Command = Script("unshare -u /subject & wait").Command
			pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"SYS_ADMIN"}}}
		}, v1alpha1.ReasonUnsupportedNamespace},
		"forked": {func(pod *corev1.Pod) {
			// Eight subshells share one large variable, which their parent then gives up.
			pod.Spec.Containers[0].Command = Script(`big=$(head -c 16000000 /dev/zero | tr '\0' x)
				for i in 1 2 3 4 5 6 7 8; do (sleep 9999; :) & done; exec /subject`).Command
			pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("120Mi")}
		}, v1alpha1.ReasonMemoryLimit},
		"hostpath": {func(pod *corev1.Pod) {
			Mount(pod, "host", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/tmp"}})
		}, v1alpha1.ReasonHostPath},
	}
	for name, c := range cases {
		pod := SubjectPod(name)
		c.change(pod)
		s.Create(pod)
	}
	pods := s.AwaitPods(len(cases))
	for _, pod := range pods {
		s.State(&pod)
	}
	s.StateAt(AddressOf(s.Pod("unix"), 8081))
	session := Lab.Kubectl(t.Context(), "-n", s.Namespace, "exec", "exec", "--", "sh", "-c", "wget -qO- 127.0.0.1:8080/hit/exec; sleep 9999")
	require.NoError(t, session.Start())
	t.Cleanup(func() { _ = session.Wait() })
	Eventually(t, func() error { return Expect(s.State(s.Pod("exec")).Hits["exec"] == 1, "the exec has not begun") })

	for _, selection := range [][]string{{"--node", Node1.Name}, {"-A"}} {
		forecasts := s.Check(selection...)
		for name, c := range cases {
			outcome := cli.OutcomeFail // They are bare.
			if c.reason == "" {
				outcome = cli.OutcomeLive
			}
			assert.Equal(t, c.reason, forecasts[name].Reason, "%s: %s", name, forecasts[name].Message)
			assert.Equal(t, outcome, forecasts[name].Outcome, name)
		}
	}
	assert.Equal(t, pods, s.Pods(), "check changes nothing")
}

func TestTheStockRuntimeNeedsItsCRIUOptions(t *testing.T) {
	s := NewSpace(t)
	pod := SubjectPod("stock")
	pod.Spec.RuntimeClassName = nil
	pod = s.Start(pod)
	assert.Equal(t, v1alpha1.EngineRunc, s.Check(pod.Name)[pod.Name].Engine)

	On(t, Node1, "mv /etc/criu/runc.conf /etc/criu/runc.away")
	t.Cleanup(func() { On(t, Node1, "mv /etc/criu/runc.away /etc/criu/runc.conf") })
	m := requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonNeedsDroverRuntime)
	assert.Contains(t, m.Status.Message, "network-lock skip")
}

func TestANodeThatFailsItsSelfTestIsNoTarget(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("careful"))
	before := s.State(pod)
	On(t, Node2, "echo 'action-script /bin/false' >/etc/criu/default.conf")
	t.Cleanup(func() {
		On(t, Node2, "rm /etc/criu/default.conf")
		Restart(t, Node2, cluster.Agent)
		s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	})
	Restart(t, Node2, cluster.Agent)
	published := s.AwaitSelfTest(Node2, metav1.ConditionFalse)
	assert.Contains(t, published.Status.Conditions[0].Message, "CRIU: Error")

	requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonNodeNotCapable)
	moved := s.Move(pod, "")
	assert.Equal(t, Node3.Name, moved.Spec.NodeName)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
}

// pretendCPU changes the features that a node has published, until its agent
// next publishes. The lab's nodes share one CPU.
func pretendCPU(s *Space, node *cluster.Machine, change func([]string) []string) {
	s.Helper()
	published := s.AwaitSelfTest(node, metav1.ConditionTrue)
	actual := published.Status.CPUFeatures
	require.NotEmpty(s, actual)
	set := func(features []string) {
		patch, err := json.Marshal(map[string]map[string][]string{"status": {"cpuFeatures": features}})
		require.NoError(s, err)
		require.NoError(s, API.Patch(context.Background(), published.DeepCopy(), client.RawPatch(types.MergePatchType, patch)))
	}
	set(change(slices.Clone(actual)))
	s.Cleanup(func() { set(actual) })
}

func TestACPUIsJudgedByWhereTheProgramStarted(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("traveller"))
	before := s.State(pod)

	start := Stop(t, Node3, cluster.Agent)
	pretendCPU(s, Node3, func(features []string) []string { return features[1:] })
	requireRefused(s, pod, Live(pod, Node3.Name), v1alpha1.ReasonIncompatibleNode)
	pod = s.Move(pod, "")
	assert.Equal(t, Node2.Name, pod.Spec.NodeName, "the only compatible node")
	start()

	// node2 now seems to have more than node1, where the program chose its code.
	start = Stop(t, Node2, cluster.Agent)
	pretendCPU(s, Node2, func(features []string) []string { return append(features, "zzz") })
	m := s.AwaitPhase(s.Begin(Spec{PodName: pod.Name, TargetNode: Node1.Name, Terms: Terms{Strategy: v1alpha1.StrategyLive}}), v1alpha1.PhasePreflight)
	start()
	_, pod = s.Succeeded(m, v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(pod, SubjectPort), before)
}

func TestAReplacementWaitsForRoomAndTakesANodeThatJoins(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(withMostOfANode(s, SubjectPod("patient")))
	before := s.State(pod)
	fill(s, Node2.Name)
	s.Kubectl("drain", Node3.Name, "--force", "--delete-emptydir-data", "--pod-selector", "app.kubernetes.io/name=drover-controller")
	startKubelet, startAgent := Stop(t, Node3, cluster.Kubelet), Stop(t, Node3, cluster.Agent)
	s.Kubectl("delete", "node", Node3.Name)
	join := sync.OnceFunc(func() {
		startKubelet()
		startAgent()
		Connect(t, Node3)
		s.AwaitSelfTest(Node3, metav1.ConditionTrue)
	})
	t.Cleanup(join)

	hurried := Live(pod, "")
	hurried.TimeoutSeconds = 5
	requireRefused(s, pod, hurried, v1alpha1.ReasonTargetFull)

	m := Await(s, s.Begin(Live(pod, "")), "given a replacement", func(m *Migration) bool { return m.Status.TargetPod != "" })
	waiting := Await(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: m.Status.TargetPod}}, "unschedulable", func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Reason == corev1.PodReasonUnschedulable })
	})
	// cluster-autoscaler tries the pod on a copy of a node, which has another name and host name.
	source := &corev1.Node{}
	require.NoError(t, API.Get(t.Context(), client.ObjectKey{Name: Node1.Name}, source))
	template := source.DeepCopy()
	template.Name, template.Labels[corev1.LabelHostname] = "template", "template"
	for node, want := range map[*corev1.Node]bool{source: false, template: true} {
		fits, err := nodeaffinity.GetRequiredNodeAffinity(waiting).Match(node)
		require.NoError(t, err)
		assert.Equal(t, want, fits, node.Name)
	}

	join()
	_, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, Node3.Name, moved.Spec.NodeName)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
}

// The namespace refuses a PodMigration some seconds before its pods are deleted.
func TestACheckOfANodePassesOverAPodThatIsBeingDeleted(t *testing.T) {
	s := NewSpace(t)
	s.Start(SubjectPod("stays", "--memory=1"))
	doomed := NewSpace(t)
	doomed.Start(SubjectPod("goes", "--memory=1"))
	doomed.Kubectl("delete", "namespace", doomed.Namespace, "--wait=false")

	assert.Equal(t, cli.OutcomeLive, s.Check("--node", Node1.Name)["stays"].Outcome)
}
