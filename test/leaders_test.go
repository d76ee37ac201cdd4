package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"drover.dev/drover/api/v1alpha1"
)

// startGroup returns members on node1, of which the first leads. At the test's end it
// requires that no two pods ever had the leader's label.
func (s *space) startGroup(names ...string) (members []*corev1.Pod) {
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
		members = append(members, s.awaitCondition(s.start(pod), corev1.PodReady, corev1.ConditionTrue))
		s.awaitLeader(names[0])
		if len(members) > 1 {
			s.awaitCall(members[len(members)-1], members[0].Status.PodIP)
		}
	}
	return members
}

func leads(pod *corev1.Pod) bool { return pod.Labels[v1alpha1.LabelLeader] == "true" }

// awaitLeader waits until a pod whose name begins so has the label, and says that it leads.
func (s *space) awaitLeader(name string) (leader *corev1.Pod) {
	s.Helper()
	eventually(s.T, func() error {
		pods := slices.DeleteFunc(s.pods(), func(pod corev1.Pod) bool { return !leads(&pod) || !v1alpha1.PodHas(&pod, v1alpha1.ConditionLeader) })
		if len(pods) == 1 {
			leader = &pods[0]
		}
		return expect(len(pods) == 1 && strings.HasPrefix(leader.Name, name), "%q does not lead", name)
	})
	return leader
}

func (s *space) calls(pod *corev1.Pod) []string {
	return strings.Split(s.get(addressOf(pod, subjectPort), "/role/calls"), "\n")
}

// awaitCall waits until the pod's last call names that leader.
func (s *space) awaitCall(pod *corev1.Pod, leaderIP string) {
	s.Helper()
	eventually(s.T, func() error {
		calls := s.calls(pod)
		return expect(strings.HasSuffix(calls[len(calls)-1], " "+leaderIP), "%s has had the calls %q", pod.Name, calls)
	})
}

func TestAFailoverAsksOneMemberAtATime(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	members := s.startGroup("a", "b", "c")
	a, b, c := members[0], members[1], members[2]
	claim := conditionsReply(entryOf("Leader", corev1.ConditionTrue))

	s.reply(c, claim)
	s.awaitEvent("c claims to lead too, and the incumbent a keeps the label")
	s.awaitCondition(c, v1alpha1.ConditionLeader, corev1.ConditionFalse)
	s.awaitLeader("a")

	s.get(addressOf(b, subjectPort), "/role/decline")
	s.kubectl("annotate", "--overwrite", "pod", a.Name, v1alpha1.AnnotationConditionProbe+"=1/nowhere")
	s.awaitLeader("c")
	s.awaitCall(b, c.Status.PodIP)
	assert.Equal(t, []string{"demote 1 " + a.Status.PodIP, "promote 2", "demote 3 " + c.Status.PodIP}, s.calls(b))
	assert.Contains(t, s.calls(c), "promote 3")

	// It comes back, and still takes itself for the leader.
	s.kubectl("annotate", "--overwrite", "pod", a.Name, v1alpha1.AnnotationConditionProbe+"=8080/role/probe")
	s.awaitCall(a, c.Status.PodIP)
	s.awaitCondition(a, v1alpha1.ConditionLeader, corev1.ConditionFalse)
	s.awaitLeader("c")

	s.kubectl("delete", "pod", c.Name)
	s.awaitLeader("a")
}

func TestALiveMoveKeepsTheRole(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	members := s.startGroup("a", "b")
	leader, follower := members[0], members[1]

	for _, how := range []spec{{}, {KeepName: true}} {
		how.PodName = leader.Name
		_, leader = s.succeeded(s.begin(how), v1alpha1.StrategyLive)

		assert.Equal(t, leader.UID, s.awaitLeader(leader.Name).UID)
		s.awaitCall(follower, leader.Status.PodIP)
	}
	assert.Equal(t, []string{"promote 1"}, s.calls(leader))
	assert.NotContains(t, strings.Join(s.calls(follower), " "), "promote")
}

func TestAHandoffOfTheLeaderSwitchesOverFirst(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	members := s.startGroup("a", "b")
	versions := record[*corev1.Pod](s, &corev1.PodList{})

	_, replacement := s.succeeded(s.begin(handoff(members[0])), v1alpha1.StrategyHandoff)

	b := s.awaitLeader("b")
	s.awaitCall(replacement, b.Status.PodIP)
	history := versions()
	assert.Less(t, slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == b.UID && leads(pod) }),
		slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == replacement.UID }))

	// The role comes back to a leader that nobody relieves, and stays with one that does not step down.
	for _, decliner := range []*corev1.Pod{replacement, b} {
		s.get(addressOf(decliner, subjectPort), "/role/decline")
		s.failed(s.begin(handoff(b)), v1alpha1.ReasonStepDownFailed)
		assert.Equal(t, b.UID, s.awaitLeader("b").UID)
	}
}
