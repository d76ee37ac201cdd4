package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// startGroup returns members on node1, of which the first leads. At the test's end it
// requires that no two pods ever had the leader's label.
func startGroup(s *Space, names ...string) (members []*corev1.Pod) {
	versions := record[*corev1.Pod](s, &corev1.PodList{})
	s.Cleanup(func() {
		labelled := sets.New[types.UID]()
		for _, pod := range versions() {
			if labelled.Delete(pod.UID); leads(pod) && pod.DeletionTimestamp == nil {
				labelled.Insert(pod.UID)
			}
			require.LessOrEqual(s, len(labelled), 1, "two pods had the label")
		}
	})
	for _, name := range names {
		pod := probedPod(name)
		pod.Labels[v1alpha1.LabelLeaderGroup] = "Test_group"
		pod.Annotations[v1alpha1.AnnotationPromote], pod.Annotations[v1alpha1.AnnotationDemote] = "8080/role/promote", "8080/role/demote"
		pod.Annotations[v1alpha1.AnnotationFailoverAfter] = "1s"
		members = append(members, awaitCondition(s, s.Start(pod), corev1.PodReady, corev1.ConditionTrue))
		awaitLeader(s, names[0])
		if len(members) > 1 {
			awaitCall(s, members[len(members)-1], members[0].Status.PodIP)
		}
	}
	return members
}

func leads(pod *corev1.Pod) bool { return pod.Labels[v1alpha1.LabelLeader] == "true" }

// awaitLeader waits until a pod whose name begins so has the label, and says that it leads.
func awaitLeader(s *Space, name string) (leader *corev1.Pod) {
	s.Helper()
	Eventually(s.T, func() error {
		pods := slices.DeleteFunc(s.Pods(), func(pod corev1.Pod) bool { return !leads(&pod) || !v1alpha1.PodHas(&pod, v1alpha1.ConditionLeader) })
		if len(pods) == 1 {
			leader = &pods[0]
		}
		return Expect(len(pods) == 1 && strings.HasPrefix(leader.Name, name), "%q does not lead", name)
	})
	return leader
}

func calls(s *Space, pod *corev1.Pod) []string {
	return strings.Split(s.Get(AddressOf(pod, SubjectPort), "/role/calls"), "\n")
}

// awaitCall waits until the pod's last call names that leader.
func awaitCall(s *Space, pod *corev1.Pod, leaderIP string) {
	s.Helper()
	Eventually(s.T, func() error {
		calls := calls(s, pod)
		return Expect(strings.HasSuffix(calls[len(calls)-1], " "+leaderIP), "%s has had the calls %q", pod.Name, calls)
	})
}

func TestAFailoverAsksOneMemberAtATime(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	members := startGroup(s, "a", "b", "c")
	a, b, c := members[0], members[1], members[2]
	claim := conditionsReply(entryOf("Leader", corev1.ConditionTrue))

	reply(s, c, claim)
	awaitEvent(s, "c claims to lead too, and the incumbent a keeps the label")
	awaitCondition(s, c, v1alpha1.ConditionLeader, corev1.ConditionFalse)
	awaitLeader(s, "a")

	s.Get(AddressOf(b, SubjectPort), "/role/decline")
	s.Kubectl("annotate", "--overwrite", "pod", a.Name, v1alpha1.AnnotationConditionProbe+"=1/nowhere")
	awaitLeader(s, "c")
	awaitCall(s, b, c.Status.PodIP)
	assert.Equal(t, []string{"demote 1 " + a.Status.PodIP, "promote 2", "demote 3 " + c.Status.PodIP}, calls(s, b))
	assert.Contains(t, calls(s, c), "promote 3")

	// It comes back, and still takes itself for the leader.
	s.Kubectl("annotate", "--overwrite", "pod", a.Name, v1alpha1.AnnotationConditionProbe+"=8080/role/probe")
	awaitCall(s, a, c.Status.PodIP)
	awaitCondition(s, a, v1alpha1.ConditionLeader, corev1.ConditionFalse)
	awaitLeader(s, "c")

	s.Kubectl("delete", "pod", c.Name)
	awaitLeader(s, "a")
}

func TestALiveMoveKeepsTheRole(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	members := startGroup(s, "a", "b")
	leader, follower := members[0], members[1]

	for _, how := range []Spec{{}, {KeepName: new(true)}} {
		how.PodName = leader.Name
		_, leader = s.Succeeded(s.Begin(how), v1alpha1.StrategyLive)

		assert.Equal(t, leader.UID, awaitLeader(s, leader.Name).UID)
		awaitCall(s, follower, leader.Status.PodIP)
	}
	assert.Equal(t, []string{"promote 1"}, calls(s, leader))
	assert.NotContains(t, strings.Join(calls(s, follower), " "), "promote")
}

func TestAHandoffOfTheLeaderSwitchesOverFirst(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	members := startGroup(s, "a", "b")
	versions := record[*corev1.Pod](s, &corev1.PodList{})

	_, replacement := s.Succeeded(s.Begin(handoff(members[0])), v1alpha1.StrategyHandoff)

	b := awaitLeader(s, "b")
	awaitCall(s, replacement, b.Status.PodIP)
	history := versions()
	assert.Less(t, slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == b.UID && leads(pod) }),
		slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == replacement.UID }))

	// The role comes back to a leader that nobody relieves, and stays with one that does not step down.
	for _, decliner := range []*corev1.Pod{replacement, b} {
		s.Get(AddressOf(decliner, SubjectPort), "/role/decline")
		s.FailedWith(s.Begin(handoff(b)), v1alpha1.ReasonStepDownFailed)
		assert.Equal(t, b.UID, awaitLeader(s, "b").UID)
	}
}

func TestALeaderThatDoesNotStepDownIsHandedOff(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	leader := startGroup(s, "a")[0]
	s.Create(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: "leader"}, Spec: corev1.ServiceSpec{
		Selector: map[string]string{v1alpha1.LabelLeaderGroup: "Test_group", v1alpha1.LabelLeader: "true"}, Ports: []corev1.ServicePort{{Port: SubjectPort}},
	}})

	_, replacement := s.Succeeded(s.Begin(handoff(leader)), v1alpha1.StrategyHandoff)

	assert.Equal(t, replacement.UID, awaitLeader(s, "a").UID)
}

func TestAnEvictedLeaderThatNobodyCanRelieveMovesLive(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	members := startGroup(s, "a", "b")
	leader, before := members[0], s.State(members[0])
	s.Kubectl("drover", "suspend", members[1].Name)
	Cordon(t, Node1)

	require.True(t, apierrors.IsTooManyRequests(s.Evict(leader.Name)))
	_, moved := s.Succeeded(migrationOf(s, leader), v1alpha1.StrategyLive)

	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Equal(t, moved.UID, awaitLeader(s, "a").UID)
}

func TestALeaderFailsOverWhenItsKubeletSaysThatTheNodeIsNotReady(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	KeepControllerOff(t, Node2)
	leader := s.Move(startGroup(s, "a", "b")[0], Node2.Name)
	require.Equal(t, leader.UID, awaitLeader(s, "a").UID)

	Stop(t, Node2, cluster.Kubelet)
	s.Kubectl("patch", "node", Node2.Name, "--subresource=status", "-p", `{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`)

	awaitLeader(s, "b")
}
