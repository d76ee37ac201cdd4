package programs

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
	"drover.dev/drover/test/manual"
)

// The programs here are known by their addresses, which the client finds in $SERVER.

var redisCluster = program{
	name: "redis-cluster", files: append(inBin("redis-server"), "var/lib/redis"), tools: inBin("redis-cli", "sort", "cut"), port: 6379,
	serve: `cd /var/lib/redis; exec redis-server --protected-mode no --cluster-enabled yes --cluster-announce-ip $IP`,
	prepare: `set -- $SERVER; redis-cli --cluster create $1:6379 $2:6379 $3:6379 --cluster-yes >out
		for member; do until redis-cli -h $member cluster info | grep state:ok >out; do sleep 0.2; done; done
		layout() { redis-cli -h $1 cluster nodes | cut -d' ' -f1-4,9- | sort; }; first=$(layout $1)`,
	round: `for member; do for key in a b c; do redis-cli -e -c -h $member incr $key >out; done; done; sleep 0.2`,
	verify: `for key in a b c; do same "$(redis-cli -c -h $1 get $key)" $((rounds * 3)); done; same "$(layout $1)" "$first"
		for member; do redis-cli --cluster check $member:6379 >out; grep 'All 16384 slots covered' out; redis-cli -h $member cluster info | grep state:ok; done`,
}

var etcdCluster = program{
	name: "etcd-cluster", files: append(inBin("etcd"), "var/lib/etcd"), tools: inBin("etcdctl"), port: 2379,
	serve: `until [ -e /tmp/members ]; do sleep 0.1; done; set -- $(cat /tmp/members); cd /var/lib/etcd
		exec etcd --name $IP --listen-client-urls http://$IP:2379 --advertise-client-urls http://$IP:2379 \
			--listen-peer-urls http://$IP:2380 --initial-advertise-peer-urls http://$IP:2380 \
			--initial-cluster $1=http://$1:2380,$2=http://$2:2380,$3=http://$3:2380`,
	prepare: `set -- $SERVER; export ETCDCTL_ENDPOINTS=$1:2379,$2:2379,$3:2379 ETCDCTL_DIAL_TIMEOUT=60s ETCDCTL_COMMAND_TIMEOUT=60s
		until etcdctl endpoint health --cluster >out 2>&1; do :; done`,
	// A put that has timed out, on its way to a leader since replaced, may be lost or take effect later. So each has its own key.
	round: `until etcdctl put key$((rounds + 1)) $((rounds + 1)) >out 2>&1; do :; done; sleep 0.2`,
	verify: `etcdctl endpoint health --cluster
		for member; do same "$(ETCDCTL_ENDPOINTS=$member:2379 etcdctl get key --prefix --sort-by create --print-value-only)" "$(seq $rounds)"; done`,
}

var proxiedJupyter = program{
	name: "jupyter-server", files: slices.Concat(python("*"), inBin("jupyter-server"), []string{"usr/share/jupyter"}), port: 8888,
	tools: []string{"usr/bin/curl", "usr/sbin/nginx", "var/lib/nginx", "var/log/nginx"},
	serve: `cd /root; exec jupyter-server --allow-root --ip 0.0.0.0 --IdentityProvider.token secret`,
	prepare: `echo "user root; events {} http { server { listen 80; location / { proxy_pass http://$SERVER:8888; } } }" >proxy.conf; nginx -c /tmp/proxy.conf
		api() { curl -fsS -H 'Authorization: token secret' "${@:2}" 127.0.0.1/api/$1 2>out; }
		kernel=$(api kernels -X POST | sed 's/.*"id": "\([^"]*\)".*/\1/'); started=$(api status | grep -o '"started": "[^"]*"')`,
	round:  `api kernels/$kernel >out; sleep 0.1`,
	verify: `same "$(api status | grep -o '"started": "[^"]*"')" "$started"; api kernels/$kernel/interrupt -X POST`,
}

func TestProgramsThatAreKnownByTheirAddress(t *testing.T) {
	for _, c := range []struct {
		program
		members int
	}{{redisCluster, 3}, {etcdCluster, 3}, {proxiedJupyter, 1}} {
		t.Run(c.name, func(t *testing.T) {
			s := NewSpace(t)
			members, addresses := startMembers(s, c.program, c.members)
			client := clientPod(s, c.program, strings.Join(addresses, " "))
			s.Create(client)
			awaitRounds(s, client, 1)

			for _, to := range []*cluster.Machine{Node2, Node3} {
				for i, member := range members {
					members[i] = s.MoveAsGiven(member, to)
					awaitRounds(s, client, rounds(s, client)+2)
				}
			}
			s.RemoveNode(Node1)
			awaitRounds(s, client, rounds(s, client)+2)

			finish(s, client)
			for _, member := range members {
				assert.Zero(t, Restarts(s.Pod(member.Name)))
			}
		})
	}
}

func TestTheRecipeForAClusteredStore(t *testing.T) {
	s := NewSpace(t)
	members, addresses := startMembers(s, redisCluster, 3)
	client := clientPod(s, redisCluster, strings.Join(addresses, " "))
	s.Create(client)
	awaitRounds(s, client, 1)

	assert.Equal(t, len(members), strings.Count(s.Type(manual.Script(t, "recipes.md", "A clustered store")), "moved live"))
	awaitRounds(s, client, rounds(s, client)+2)

	crowded := Node2
	if len(membersOn(s, Node3)) > 1 {
		crowded = Node3
	}
	leaving := membersOn(s, crowded)
	s.StockDrain(crowded, "--pod-selector=app=redis-cluster")
	var moves []*Migration
	for _, m := range s.Migrations() {
		if slices.Contains(leaving, m.Spec.PodName) && m.Status.SourceNode == crowded.Name {
			moves = append(moves, s.AwaitPhase(&m, v1alpha1.PhaseSucceeded))
		}
	}
	require.Len(t, moves, len(leaving))
	copying := func(m *Migration) time.Time { return s.Announced(m, v1alpha1.PhaseCopying).Time }
	slices.SortFunc(moves, func(a, b *Migration) int { return copying(a).Compare(copying(b)) })
	assert.Less(t, s.Announced(moves[0], v1alpha1.PhaseSucceeded).Time, copying(moves[1]), "one member moves at a time")
	awaitRounds(s, client, rounds(s, client)+2)
	finish(s, client)
}

func membersOn(s *Space, node *cluster.Machine) []string {
	names := strings.Fields(s.Kubectl("get", "pods", "--selector=app=redis-cluster", "--field-selector=spec.nodeName="+node.Name, "-o", "jsonpath={.items[*].metadata.name}"))
	// An interim pod may still be ending.
	return slices.DeleteFunc(names, func(name string) bool { return len(name) != len("redis-cluster-0") })
}

// startMembers makes a StatefulSet of several, or one bare pod, on node1.
func startMembers(s *Space, p program, count int) (members []*corev1.Pod, addresses []string) {
	template := serverPod(s, p, Lab.Nodes...)
	if count == 1 {
		members = append(members, s.Start(template))
	} else {
		uncordon := []func(){Cordon(s.T, Node2), Cordon(s.T, Node3)}
		set := StatefulSetOf(template)
		set.Spec.Replicas = new(int32(count))
		s.Create(set)
		for i := range count {
			members = append(members, s.Pod(fmt.Sprint(set.Name, "-", i)))
		}
		for _, lift := range uncordon {
			lift()
		}
	}
	for _, member := range members {
		require.Equal(s, Node1.Name, member.Spec.NodeName)
		addresses = append(addresses, member.Status.PodIP)
	}
	for _, member := range members {
		s.Shell(member, "main", "cd /tmp; echo "+strings.Join(addresses, " ")+" >new; mv new members")
	}
	for _, member := range members {
		s.AwaitListener(AddressOf(member, int(p.port)))
	}
	return members, addresses
}
