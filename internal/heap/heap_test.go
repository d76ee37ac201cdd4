package heap

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestThePaceFollowsTheLiveHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	LimitGarbage()
	await := func(want uint64) {
		require.Eventually(t, func() bool {
			runtime.GC()
			pace := []metrics.Sample{{Name: "/gc/gogc:percent"}}
			metrics.Read(pace)
			return pace[0].Value.Uint64() == want
		}, time.Minute, time.Millisecond)
	}
	held := make([]byte, 10*garbageBytes)
	await(leastPercent)
	runtime.KeepAlive(held)
	await(usualPercent)

	Postpone(time.Hour)
	await(100 * postponedBytes / (4 << 20))
	Postpone(0)
	await(usualPercent)
}
