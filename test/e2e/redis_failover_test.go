package e2e

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gomodule/redigo/redis"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

var loadRedisExample = sync.OnceValue(func() error {
	spec := Lab.RedisSpec()
	spec.Name, spec.Cmd = "drover.dev/example-redis-failover:latest", nil
	return LoadWithProgram(context.Background(), spec, "../../examples/redis-failover")
})

// redisExample is the example, with a client that keeps adding numbers to a set through the Service.
type redisExample struct {
	*Space
	service      string
	acknowledged atomic.Int64
	stopWriting  func() []int64
}

func startRedisExample(t *testing.T) *redisExample {
	require.NoError(t, loadRedisExample())
	r := &redisExample{Space: NewSpace(t)}
	endpoints := record[*discoveryv1.EndpointSlice](r.Space, &discoveryv1.EndpointSliceList{})
	t.Cleanup(func() {
		versions := endpoints()
		require.NotEmpty(t, versions)
		for _, slice := range versions {
			assert.Equal(t, versions[0].Name, slice.Name)
			assert.LessOrEqual(t, len(slice.Endpoints), 1, "the Service had two endpoints")
		}
	})
	r.Kubectl("apply", "-f", "../../examples/redis-failover/redis.yaml")
	for _, pod := range r.AwaitPods(3) {
		assert.Empty(t, pod.Spec.Volumes, "no credentials")
	}
	r.service = net.JoinHostPort(r.Kubectl("get", "service", "redis", "-o", "jsonpath={.spec.clusterIP}"), "6379")

	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan []int64, 1)
	go func() { done <- r.write(ctx) }()
	r.stopWriting = func() []int64 { cancel(); return <-done }
	r.awaitWrites()
	return r
}

func dialRedis(ctx context.Context, address string) (redis.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	conn, err := Node3.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return redis.NewConn(conn, 10*time.Second, 10*time.Second), nil
}

// write reconnects after any error, and returns the numbers that were acknowledged.
func (r *redisExample) write(ctx context.Context) (numbers []int64) {
	var number int64
	for tick := time.Tick(5 * time.Millisecond); ctx.Err() == nil; <-tick {
		conn, err := dialRedis(ctx, r.service)
		for ; err == nil && ctx.Err() == nil; <-tick {
			number++
			if _, err = conn.Do("SADD", "numbers", number); err == nil {
				numbers = append(numbers, number)
				r.acknowledged.Add(1)
			}
		}
		if conn != nil {
			_ = conn.Close()
		}
	}
	return numbers
}

func (r *redisExample) awaitWrites() {
	r.Helper()
	before := r.acknowledged.Load()
	Eventually(r.T, func() error { return Expect(r.acknowledged.Load() > before+20, "no write is acknowledged") })
}

func (r *redisExample) do(pod *corev1.Pod, command string, args ...any) (reply any) {
	r.Helper()
	conn, err := dialRedis(r.Context(), AddressOf(pod, 6379))
	require.NoError(r, err)
	defer func() { _ = conn.Close() }()
	reply, err = conn.Do(command, args...)
	require.NoError(r, err)
	return reply
}

// requireKept requires all three members to have each acknowledged write.
func (r *redisExample) requireKept(acknowledged []int64) {
	r.Helper()
	for _, pod := range r.AwaitPods(3) {
		Eventually(r.T, func() error {
			have, err := redis.Int64s(r.do(&pod, "SMEMBERS", "numbers"), nil)
			require.NoError(r, err)
			slices.Sort(have)
			lost := slices.DeleteFunc(slices.Clone(acknowledged), func(n int64) bool { _, found := slices.BinarySearch(have, n); return found })
			return Expect(len(lost) == 0, "%s lacks %d of %d acknowledged writes", pod.Name, len(lost), len(acknowledged))
		})
	}
}

// roles returns the primary, and the replicas in the order in which they would be asked.
func (r *redisExample) roles() (primary *corev1.Pod, replicas []corev1.Pod) {
	primary = awaitLeader(r.Space, "redis")
	return primary, slices.DeleteFunc(r.AwaitPods(3), func(pod corev1.Pod) bool { return pod.UID == primary.UID })
}

func (r *redisExample) nodeOf(pod *corev1.Pod) *cluster.Machine {
	node, err := Lab.Node(pod.Spec.NodeName)
	require.NoError(r, err)
	return node
}

// keepApart moves the replica if it shares the primary's node.
func (r *redisExample) keepApart(primary, replica *corev1.Pod) {
	if replica.Spec.NodeName == primary.Spec.NodeName {
		_, moved := r.Succeeded(r.Begin(handoff(replica)), v1alpha1.StrategyHandoff)
		*replica = *moved
	}
}

func (r *redisExample) kill(pod *corev1.Pod) {
	SignalProgram(r.T, r.nodeOf(pod), pod.UID, "KILL")
}

func TestADrainOfARedisPrimaryLosesNoWrite(t *testing.T) {
	Long(t)
	r := startRedisExample(t)
	// With a replica on the primary's node, the order matters.
	primary, replicas := r.roles()
	if replicas[0].Spec.NodeName != primary.Spec.NodeName {
		r.Succeeded(r.Begin(Spec{PodName: replicas[0].Name, TargetNode: primary.Spec.NodeName, Terms: Terms{Strategy: v1alpha1.StrategyHandoff}}), v1alpha1.StrategyHandoff)
	}
	follower, versions := r.Pod(replicas[0].Name), record[*corev1.Pod](r.Space, &corev1.PodList{})

	r.StockDrain(r.nodeOf(primary))

	r.awaitWrites()
	assert.NotEqual(t, primary.Name, awaitLeader(r.Space, "redis").Name)
	acknowledged := r.stopWriting()
	t.Logf("%d of %d writes were acknowledged", len(acknowledged), acknowledged[len(acknowledged)-1])
	r.requireKept(acknowledged)
	history := versions()
	assert.Less(t, slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == follower.UID && pod.DeletionTimestamp != nil }),
		slices.IndexFunc(history, func(pod *corev1.Pod) bool { return pod.UID == primary.UID && !leads(pod) }), "followers go first")
	AwaitController(t)
}

func TestAKilledRedisPrimaryIsReplacedByTheMostAdvancedReplica(t *testing.T) {
	Long(t)
	t.Parallel()
	r := startRedisExample(t)
	primary, replicas := r.roles()
	r.do(&replicas[0], "REPLICAOF", "127.0.0.1", "1")
	r.awaitWrites()
	// Redis replicates in the background, so only what a replica has confirmed outlasts a crash.
	acknowledged := r.stopWriting()
	Eventually(t, func() error {
		return Expect(r.do(&replicas[1], "SISMEMBER", "numbers", acknowledged[len(acknowledged)-1]) == int64(1), "the replica is behind")
	})

	r.kill(primary)

	awaitLeader(r.Space, replicas[1].Name)
	awaitEvent(r.Space, replicas[0].Name+" declined to lead")
	r.requireKept(acknowledged)
	r.AwaitListener(r.service)
}

func TestAControllerRestartInMidFailoverPromotesOnlyOne(t *testing.T) {
	Long(t)
	r := startRedisExample(t)
	primary, replicas := r.roles()
	r.keepApart(primary, &replicas[0])
	acknowledged := r.stopWriting()
	r.requireKept(acknowledged)
	promotions := func() (count int) {
		for _, pod := range replicas {
			count += strings.Count(r.Kubectl("logs", pod.Name, "-c", "role"), "promoted")
		}
		return count
	}
	// Its node holds the first call up, so that the controller dies between that call and its answer.
	startAgent := Stop(t, r.nodeOf(&replicas[0]), cluster.Agent)
	r.do(&replicas[1], "REPLICAOF", "127.0.0.1", "1") // So the first is not behind.
	r.kill(primary)
	Await(r.Space, &replicas[0], "asked", func(pod *corev1.Pod) bool {
		call, _ := v1alpha1.RoleCallOf(pod)
		return call.Hook == v1alpha1.AnnotationPromote
	})
	lift := ControllerDies(t)
	startAgent()
	awaitCondition(r.Space, &replicas[0], v1alpha1.ConditionLeader, corev1.ConditionTrue)
	require.False(t, leads(Await(r.Space, &replicas[0], "there", func(*corev1.Pod) bool { return true })))
	group := Await(r.Space, &v1alpha1.LeaderGroup{ObjectMeta: metav1.ObjectMeta{Namespace: r.Namespace, Name: "redis"}}, "there", func(*v1alpha1.LeaderGroup) bool { return true })

	lift()

	awaitLeader(r.Space, replicas[0].Name)
	r.requireKept(acknowledged)
	assert.Equal(t, 1, promotions())
	assert.Equal(t, fmt.Sprint(group.Status.Epoch), r.Kubectl("get", "leadergroup", "redis", "-o", "jsonpath={.status.epoch}"))
	AwaitController(t)
}
