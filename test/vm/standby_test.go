package vm

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gomodule/redigo/redis"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestVMARedisGoesOnFromItsStandbyWhenItsNodeLosesPower(t *testing.T) {
	requireVMs(t)
	period := 10 * time.Second
	if Emulated() {
		period *= 3
	}
	s := NewSpace(t)
	KeepControllerOff(t, Node1)
	pod := WithStandby(v1alpha1.StandbyMode(period.String()), SubjectPod("redis"))
	pod.Spec.Containers[0].Image = cluster.RedisImage
	pod = s.Start(pod)
	dial := func(pod *corev1.Pod) redis.Conn {
		s.AwaitListener(AddressOf(pod, 6379))
		conn, err := Lab.DialContext(t.Context(), "tcp", AddressOf(pod, 6379))
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return redis.NewConn(conn, period, period)
	}

	// Write number n+1 was acknowledged at acknowledged[n].
	var acknowledged []time.Time
	var writing sync.WaitGroup
	conn := dial(pod)
	writing.Go(func() {
		for range time.Tick(50 * time.Millisecond) {
			if _, err := conn.Do("INCR", "writes"); err != nil {
				return
			}
			acknowledged = append(acknowledged, time.Now())
		}
	})
	s.AwaitStandby(pod)
	standby := s.AwaitStandby(pod)
	// The power goes when there is much to lose.
	Eventually(t, func() error {
		err := API.Get(t.Context(), client.ObjectKeyFromObject(standby), standby)
		age := time.Since(standby.Status.CurrentSource().Standby.CheckpointAt.Time)
		return errors.Join(err, Expect(age > period/2, "the checkpoint is only %s old", age))
	})
	boot, cut := powerOff(t, Node1), time.Now()
	writing.Wait()
	require.WithinDuration(t, cut, acknowledged[len(acknowledged)-1], period/2, "the client was cut off before the power")

	Await(s, standby, "in doubt", func(m *Migration) bool { return strings.Contains(m.Status.Message, "is in doubt") })
	untaint := DeclareNode1Off(t)
	m := s.AwaitPhase(standby, v1alpha1.PhaseSucceeded)
	t.Log(m.Status.Message)

	kept, err := redis.Int(dial(s.Pod(pod.Name)).Do("GET", "writes"))
	require.NoError(t, err, "it started afresh")
	t.Logf("%d of %d writes were kept", kept, len(acknowledged))
	lost := acknowledged[len(acknowledged)-1].Sub(acknowledged[kept-1])
	assert.LessOrEqual(t, lost, period)
	assert.InDelta(t, lost.Milliseconds(), m.Status.Failover.LostMilliseconds, float64(period.Milliseconds()/5), "the status tells the loss")
	untaint()
	boot()
	s.RequireNodesClean(m)
}
