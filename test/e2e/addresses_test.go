package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

const leaseFolder = "/var/lib/cni/networks/lab/"

// knowingItsAddress gives the pod its addresses in its environment.
func knowingItsAddress(pod *corev1.Pod) *corev1.Pod {
	main := &pod.Spec.Containers[0]
	main.Env = append(main.Env, corev1.EnvVar{Name: "POD_IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}})
	return pod
}

func addrsOf(pod *corev1.Pod) (addrs []netip.Addr) {
	for _, ip := range pod.Status.PodIPs {
		addrs = append(addrs, netip.MustParseAddr(ip.IP))
	}
	return addrs
}

func subjectAt(addr netip.Addr) string { return netip.AddrPortFrom(addr, SubjectPort).String() }

func getJSON[T any](s *Space, pod *corev1.Pod, path string) (answer T) {
	s.Helper()
	require.NoError(s, json.Unmarshal([]byte(s.Get(AddressOf(pod, SubjectPort), path)), &answer))
	return answer
}

func keptAddresses(s *Space) (addrs []netip.Addr) {
	s.Helper()
	var list v1alpha1.KeptAddressList
	require.NoError(s, API.List(s.Context(), &list, client.InNamespace(s.Namespace)))
	for _, kept := range list.Items {
		addrs = append(addrs, netip.MustParseAddr(kept.Spec.Address))
	}
	return addrs
}

// requireKnownAs requires the first try of each caller to reach the subject at known, and it to see itself there.
func requireKnownAs(s *Space, pod *corev1.Pod, known []netip.Addr, nodes []*cluster.Machine, callers ...*corev1.Pod) {
	s.Helper()
	for _, addr := range known {
		requireSelf := func(self report.Self, caller string) {
			first := self.Link[slices.IndexFunc(self.Link, func(a netip.Addr) bool { return a.Is4() == addr.Is4() })]
			assert.Equal(s, []netip.Addr{addr, addr, addr}, []netip.Addr{self.Local, self.Dialled, first}, "from %s", caller)
		}
		for _, node := range nodes {
			fromNode := &http.Client{Timeout: Patience, Transport: &http.Transport{DialContext: node.DialContext, DisableKeepAlives: true}}
			text, err := RequestWith(s.Context(), fromNode, http.MethodGet, subjectAt(addr), "/self")
			require.NoError(s, err, "from %s", node.Name)
			var self report.Self
			require.NoError(s, json.Unmarshal([]byte(text), &self))
			requireSelf(self, node.Name)
		}
		for _, caller := range append(callers, pod) {
			text, err := Request(s.Context(), http.MethodGet, AddressOf(caller, SubjectPort), "/self/at/"+subjectAt(addr))
			require.NoError(s, err, "from %s", caller.Name)
			var call report.Call
			require.NoError(s, json.Unmarshal([]byte(text), &call))
			requireSelf(call.Answer, caller.Name)
			assert.Equal(s, call.From, call.Answer.Caller, "the caller %s was masqueraded", caller.Name)
			if caller == pod {
				assert.Equal(s, addr, call.From)
			}
		}
	}
}

func TestTheAddressThatAProgramKnowsKeepsWorking(t *testing.T) {
	s := NewSpace(t)
	var callers []*corev1.Pod
	for _, node := range Lab.Nodes {
		s.Create(StockPodOn("caller-"+node.Name, node))
	}
	s.Create(DeploymentOf(Preferring(Node1, knowingItsAddress(SubjectPod("known"))), 1))
	for _, node := range Lab.Nodes {
		callers = append(callers, s.Pod("caller-"+node.Name))
	}
	pod := s.PodOf("known")
	require.Equal(t, Node1.Name, pod.Spec.NodeName)
	known, before := addrsOf(pod), s.State(pod)
	assert.Contains(t, s.Kubectl("drover", "check", pod.Name, "-o", "json"), known[0].String())
	stop := s.KeepAsking(http.MethodGet, subjectAt(known[0]), "/hit/throughout")

	pod = s.MoveAsGiven(pod, Node2)
	requireKnownAs(s, pod, known, Lab.Nodes, callers...)
	passing := addrsOf(pod)
	pod = s.MoveAsGiven(pod, Node3)
	requireKnownAs(s, pod, known, Lab.Nodes, callers...)
	for _, addr := range passing {
		s.RequireSame(subjectAt(addr), before)
	}
	assert.ElementsMatch(t, slices.Concat(known, passing), keptAddresses(s))
	assert.Regexp(t, passing[0].String()+` .* node3 +20\d\d-`, s.Kubectl("get", "keptaddresses"))

	t.Log("the first node is removed, and the others' agents restart")
	join := s.RemoveNode(Node1, func() {
		t.Log("a node joins that must have the same range, and has nothing of what the first had")
		On(t, Node1, `nft delete table inet drover-kept-v1; rm "$1$2" "$1$3" "$4"`, leaseFolder, known[0].String(), known[1].String(), layout.Reservations)
		offerNext(t, Node1, known)
		s.Create(heedlessPod("early"))
		require.ErrorContains(t, GiveRanges(Node1), "only once drover-agent runs there")
	})
	for _, node := range Lab.Nodes[1:] {
		Restart(t, node, cluster.Agent)
	}
	requireKnownAs(s, pod, known, Lab.Nodes[1:], callers[1:]...)
	_, failures := stop()
	assert.Empty(t, failures)

	join()
	early := s.Pod("early")
	assert.Zero(t, early.Status.ContainerStatuses[0].RestartCount)
	offerNext(t, Node1, known)
	strangers := []*corev1.Pod{s.Start(StockPodOn("next", Node1)), early}
	for _, stranger := range strangers {
		assert.NotSubset(t, addrsOf(stranger), known[:1])
		assert.NotSubset(t, addrsOf(stranger), known[1:])
	}
	requireKnownAs(s, pod, known, Lab.Nodes, strangers[0])

	t.Log("it all goes with the pod")
	s.Kubectl("delete", "deployment", "known")
	awaitForgotten(s, slices.Concat(known, passing, addrsOf(pod)))
}

func heedlessPod(name string) *corev1.Pod {
	pod := StockPodOn(name, Node1)
	pod.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	return pod
}

// offerNext makes host-local try these addresses for the node's next pod. It goes on from the last that it gave out.
func offerNext(t *testing.T, node *cluster.Machine, addrs []netip.Addr) {
	for i, addr := range addrs {
		On(t, node, `printf %s "$2" >"$1"last_reserved_ip.$3`, leaseFolder, addr.Prev().String(), fmt.Sprint(i))
	}
}

func awaitForgotten(s *Space, addrs []netip.Addr) {
	s.Helper()
	Eventually(s.T, func() (err error) {
		for _, node := range Lab.Nodes {
			traces := strings.FieldsFunc(On(s.T, node, `if nft list tables | grep -q drover-kept-v1; then nft list table inet drover-kept-v1 || ! nft list tables | grep -q drover-kept-v1; fi
				ip route; ip -6 route; ip neigh show proxy; ls "$1"`, leaseFolder),
				func(r rune) bool { return strings.ContainsRune(" ,\t\n", r) })
			for _, addr := range addrs {
				err = errors.Join(err, Expect(!slices.Contains(traces, addr.String()), "%s still has %s", node.Name, addr))
			}
		}
		return errors.Join(err, Expect(len(keptAddresses(s)) == 0, "a KeptAddress is left"))
	})
}

func TestWhichPodsKeepTheirAddress(t *testing.T) {
	Long(t)
	t.Parallel()
	saying := func(value string, pod *corev1.Pod) *corev1.Pod {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationKeepAddress, value)
		return pod
	}
	for name, c := range map[string]struct {
		pod      *corev1.Pod
		keepName *bool
		keeps    bool
	}{
		"a bare pod":        {SubjectPod("subject"), nil, true},
		"one that is bound": {SubjectPod("bound"), new(false), true},
		"any other":         {SubjectPod("subject"), new(false), false},
		"one that asks":     {saying("true", SubjectPod("subject")), new(false), true},
		"one that declines": {saying("false", knowingItsAddress(SubjectPod("subject"))), new(false), false},
		"on the stock shim": {knowingItsAddress(StockPodOn("subject", Node1)), new(false), true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			old := s.Start(c.pod)
			if old.Name == "bound" {
				s.Get(AddressOf(old, SubjectPort), "/self/bind")
			}
			_, moved := s.Succeeded(s.BeginAsGiven(Spec{PodName: old.Name, TargetNode: Node2.Name, KeepName: c.keepName}), v1alpha1.StrategyLive)
			assert.Equal(t, c.keepName == nil, moved.Name == old.Name)
			if c.keeps {
				requireKnownAs(s, moved, addrsOf(old), Lab.Nodes)
			} else {
				assert.Empty(t, keptAddresses(s))
			}
		})
	}
}

func TestAnUndoneMoveGivesItsReservationBack(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(knowingItsAddress(SubjectPod("subject")))
	before, lease := s.State(pod), On(t, Node1, `cat "$1"`, leaseFolder+pod.Status.PodIP)
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")

	s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonRestoreFailed)

	s.RequireRunsOn(pod, before)
	assert.Empty(t, keptAddresses(s))
	Eventually(t, func() error {
		return Expect(On(t, Node1, `cat "$1"`, leaseFolder+pod.Status.PodIP) == lease, "the address is still reserved")
	})
}

func TestAPodWhoseAddressCannotBeKeptIsRefusedByName(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(knowingItsAddress(SubjectPod("subject")))
	// As if another IPAM plugin had given it.
	On(t, Node1, `mv "$1" /run/lease`, leaseFolder+pod.Status.PodIP)
	t.Cleanup(func() { On(t, Node1, `rm /run/lease`) })

	m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonAddressNotKept)
	assert.Contains(t, m.Status.Message, "container main has "+pod.Status.PodIP+" in its environment")

	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.NewAddress))
	s.Move(pod, Node2.Name)
	assert.Empty(t, keptAddresses(s))
}

func TestConnectionsAndPolicyOfAPodThatKeepsItsAddress(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	talkers := startTalkers(s, knowingItsAddress(talkerPod("mover", Node1)), knowingItsAddress(talkerPod("friend", Node3)), talkerPod("stranger", Node1))
	mover, friend, stranger := talkers[0], talkers[1], talkers[2]
	_, service := mover.service(corev1.ServiceTypeClusterIP)
	moverWas, friendWas := *mover, *friend
	fresh := func() []stream {
		own := moverWas.at(talk.EchoPort)
		return slices.Concat(mover.dial("tcp", slices.Concat(own, friendWas.at(talk.EchoPort), service)...), mover.dial("udp", slices.Concat(own, friendWas.at(talk.EchoPort))...),
			friend.dial("tcp", slices.Concat(own, service)...), friend.dial("udp", slices.Concat(own, service)...), dialFrom(s, Node2, own...))
	}
	streams := fresh()
	for _, step := range []struct {
		who *talker
		to  *cluster.Machine
	}{{mover, Node2}, {friend, Node1}, {mover, Node3}} {
		requireFlowing(s, streams)
		report := step.who.moveTo(step.to)
		assert.Empty(t, report.Resets)
		assert.Zero(t, report.UDPLost)
		streams = append(streams, fresh()...)
	}
	requireFlowing(s, streams)

	// These are the rules that a policy controller would write for the pod's present address.
	firewall(s, fmt.Sprintf(`chain guard {
		type filter hook forward priority -1
		ip saddr %s ip daddr %s drop
		ip6 saddr %s ip6 daddr %s drop
	}`, stranger.Status.PodIPs[0].IP, mover.Status.PodIPs[0].IP, stranger.Status.PodIPs[1].IP, mover.Status.PodIPs[1].IP), Node3)
	requireFlowing(s, friend.dial("tcp", moverWas.at(talk.EchoPort)...))
	for _, address := range moverWas.at(talk.EchoPort) {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		_, err := stranger.remote().Open(ctx, "denied", busy("tcp", address))
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
}

// A node may learn of a move later than the pod's first node does, and the control plane has no agent at all.
func TestAMachineThatDoesNotKnowOfAMoveReachesTheAddress(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	mover := startTalkers(s, behindABalancer(knowingItsAddress(talkerPod("mover", Node1))))[0]
	openGate(s, mover.Name)
	known := mover.at(talk.EchoPort)
	Stop(t, Node3, cluster.Agent)
	requireReached := func() {
		for _, machine := range []*cluster.Machine{Node3, Lab.ControlPlane} {
			for _, address := range known {
				ctx, cancel := context.WithTimeout(t.Context(), Patience)
				conn, err := machine.DialContext(ctx, "tcp", address)
				cancel()
				require.NoError(t, err, "from %s", machine.Name)
				require.NoError(t, errors.Join(echoOnce(conn), conn.Close()), "from %s", machine.Name)
			}
		}
	}
	awaitRule := func(set string) {
		Eventually(t, func() error {
			listed := On(t, Node1, `nft list $1 2>/dev/null || :`, set)
			return Expect(strings.Contains(listed, mover.Status.PodIP), "%s lacks the address", set)
		})
	}

	m := s.Begin(Live(mover.Pod, Node2.Name))
	awaitRule("map inet drover-kept-v1 present-ipv4")
	requireReached()
	openGate(s, s.AwaitPhase(m, v1alpha1.PhaseFinishing).Status.TargetPod)
	awaitRule("set inet drover-kept-v1 vacant-ipv4")
	assert.Contains(t, On(t, Node1, "nft list ruleset"), "drover-kept-v1", "an operator can read the node's rules")
	requireReached()
	s.Succeeded(m, v1alpha1.StrategyLive)
}
