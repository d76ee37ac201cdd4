package leadership

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// group plays the API server and the nodes around Decide. Each member has a node of its name.
type group struct {
	*testing.T
	World
	last Decision
}

func newGroup(t *testing.T, hooks bool, names ...string) *group {
	g := &group{T: t, World: World{Now: time.Unix(1e9, 0), Cluster: preflight.Cluster{Nodes: map[string]*corev1.Node{}}}}
	for _, name := range names {
		pod := corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
			Spec:       corev1.PodSpec{NodeName: name}, Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "ip-of-" + name},
		}
		if hooks {
			pod.Annotations = map[string]string{v1alpha1.AnnotationPromote: "80/", v1alpha1.AnnotationDemote: "80/"}
		}
		g.Members = append(g.Members, pod)
		g.reach(name, corev1.ConditionTrue)
		g.say(name, corev1.ConditionFalse)
	}
	g.say(names[0], corev1.ConditionTrue)
	g.expect(names[0])
	return g
}

func (g *group) pod(name string) *corev1.Pod {
	return &g.Members[slices.IndexFunc(g.Members, func(pod corev1.Pod) bool { return pod.Name == name })]
}

func (g *group) reach(name string, ready corev1.ConditionStatus) {
	g.Cluster.Nodes[name] = &corev1.Node{Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}}}
}

func (g *group) set(name string, condition corev1.PodCondition) {
	status := &g.pod(name).Status
	status.Conditions = append(slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == condition.Type }), condition)
}

func (g *group) say(name string, status corev1.ConditionStatus) {
	g.set(name, corev1.PodCondition{Type: v1alpha1.ConditionLeader, Status: status})
}

func (g *group) answer(name string, status corev1.ConditionStatus) {
	g.set(name, corev1.PodCondition{Type: v1alpha1.ConditionRoleAnswer, Status: status, Message: g.last.Calls[types.UID(name)].ID() + ": so"})
}

func (g *group) decide() {
	g.last = Decide(g.World)
	g.Status = g.last.Status
}

func (g *group) expect(leader string) {
	g.Helper()
	g.decide()
	require.Equal(g, types.UID(leader), g.last.Labelled)
}

func (g *group) asked() (names []string) {
	for uid, call := range g.last.Calls {
		if call.Hook == v1alpha1.AnnotationPromote {
			names = append(names, string(uid))
		}
	}
	return names
}

func (g *group) wake() {
	require.True(g, g.last.Wake.After(g.Now))
	g.Now = g.last.Wake
}

func TestALeaderOnASilentNodeIsReplacedAndDoesNotComeBack(t *testing.T) {
	g := newGroup(t, true, "a", "b", "c")
	g.reach("a", corev1.ConditionUnknown)
	g.expect("a")
	g.wake()
	g.expect("")
	require.Equal(t, []string{"b"}, g.asked())

	g.reach("a", corev1.ConditionTrue)
	g.answer("b", corev1.ConditionTrue)
	g.expect("")
	require.Equal(t, []string{"b"}, g.asked(), "its probe is awaited")
	g.wake()
	g.expect("")
	require.Equal(t, []string{"c"}, g.asked())

	g.say("b", corev1.ConditionTrue)
	g.expect("")
	g.say("c", corev1.ConditionTrue)
	g.expect("c")
	for _, stale := range []types.UID{"a", "b"} {
		require.Equal(t, "ip-of-c", g.last.Calls[stale].Request.Leader.IP)
	}
}

func TestAGroupThatElectsItselfIsFollowed(t *testing.T) {
	g := newGroup(t, false, "a", "b")
	g.say("a", corev1.ConditionUnknown)
	g.expect("a")
	g.wake()
	g.expect("")
	g.say("a", corev1.ConditionTrue)
	g.expect("a")

	g.say("b", corev1.ConditionTrue)
	g.expect("a")
	g.say("a", corev1.ConditionFalse)
	g.expect("b")
	require.Empty(t, g.last.Calls)
}

func TestAnEmptyGroupKeepsItsEpochForADay(t *testing.T) {
	g := newGroup(t, true, "a")
	g.Members = nil
	g.expect("")
	require.False(t, g.last.Expired)
	g.wake()
	g.decide()
	require.True(t, g.last.Expired)
}

func TestOneMemberAtATimeIsAskedWithARisingEpoch(t *testing.T) {
	statuses := []corev1.ConditionStatus{corev1.ConditionTrue, corev1.ConditionFalse, corev1.ConditionUnknown}
	for seed := range uint64(300) {
		random, names := rand.New(rand.NewPCG(seed, 0)), []string{"a", "b", "c"}
		g := newGroup(t, true, names...)
		askedIn := map[int64]string{}
		for range 100 {
			switch name, status := names[random.IntN(3)], statuses[random.IntN(3)]; random.IntN(4) {
			case 0:
				g.say(name, status)
			case 1:
				g.answer(name, status)
			case 2:
				g.reach(name, statuses[random.IntN(4)/3])
			default:
				g.Now = g.Now.Add(time.Duration(random.IntN(15)) * time.Second)
			}
			before := g.Status
			g.decide()
			require.GreaterOrEqual(t, g.Status.Epoch, before.Epoch, "seed %d", seed)
			if asked := g.asked(); len(asked) > 0 {
				require.Len(t, asked, 1, "seed %d", seed)
				require.Empty(t, g.last.Labelled, "seed %d", seed)
				if earlier, used := askedIn[g.Status.Epoch]; used {
					require.Equal(t, earlier, asked[0], "seed %d", seed)
				}
				askedIn[g.Status.Epoch] = asked[0]
			}
			if before.Leader != nil && g.Status.Leader != nil && *before.Leader != *g.Status.Leader {
				require.Greater(t, g.Status.Epoch, before.Epoch, "seed %d", seed)
			}
			require.Equal(t, g.last.Calls, Decide(g.World).Calls, "seed %d: a restarted controller makes other calls", seed)
		}
	}
}
