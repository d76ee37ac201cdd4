package shim

import (
	"context"
	"errors"
	"sync"

	"github.com/containerd/cgroups/v3/cgroup1"
	legacystats "github.com/containerd/cgroups/v3/cgroup1/stats"
	"github.com/containerd/cgroups/v3/cgroup2"
	unifiedstats "github.com/containerd/cgroups/v3/cgroup2/stats"
	eventsapi "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/containerd/v2/pkg/oom"
	oomv1 "github.com/containerd/containerd/v2/pkg/oom/v1"
	oomv2 "github.com/containerd/containerd/v2/pkg/oom/v2"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/proc/freezer"
)

// cgroupMonitor supplies the statistics and OOM events of a restored container,
// whose cgroup the stock service never loads.
type cgroupMonitor struct {
	// load takes milliseconds, so it waits until the pause is over. It sets read.
	load  func() error
	read  func() (proto.Message, error)
	close context.CancelFunc
}

func newCgroupMonitor(ctx context.Context, publisher events.Publisher, id string, cgroup freezer.Cgroup) *cgroupMonitor {
	load := loadLegacy
	if freezer.Unified() {
		load = loadUnified
	}
	monitor := &cgroupMonitor{}
	ctx, monitor.close = context.WithCancel(ctx)
	monitor.load = sync.OnceValue(func() error {
		watcher, err := load(monitor, publisher, id, cgroup.Path())
		if err != nil {
			return err
		}
		go watcher.Run(ctx)
		// The container has been running, and loading its memory, since before the watch.
		if metrics, _ := monitor.read(); oomKills(metrics) > 0 {
			return publisher.Publish(context.WithoutCancel(ctx), runtime.TaskOOMEventTopic, &eventsapi.TaskOOM{ContainerID: id})
		}
		return nil
	})
	return monitor
}

func oomKills(metrics proto.Message) uint64 {
	legacy, _ := metrics.(*legacystats.Metrics)
	unified, _ := metrics.(*unifiedstats.Metrics)
	return legacy.GetMemoryOomControl().GetOomKill() + unified.GetMemoryEvents().GetOomKill()
}

// watch begins to publish OOM events.
func (m *cgroupMonitor) watch() {
	if err := m.load(); err != nil {
		log.L.WithError(err).Warn("load the cgroup of a restored container")
	}
}

func loadLegacy(monitor *cgroupMonitor, publisher events.Publisher, id, path string) (oom.Watcher, error) {
	cgroup, err := cgroup1.Load(cgroup1.StaticPath(path))
	if err != nil {
		return nil, err
	}
	monitor.read = func() (proto.Message, error) { return cgroup.Stat(cgroup1.IgnoreNotExist) }
	watcher, err := oomv1.New(publisher)
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(id, cgroup); err != nil {
		return nil, errors.Join(err, watcher.Close())
	}
	return watcher, nil
}

func loadUnified(monitor *cgroupMonitor, publisher events.Publisher, id, path string) (oom.Watcher, error) {
	cgroup, err := cgroup2.Load(path)
	if err != nil {
		return nil, err
	}
	monitor.read = func() (proto.Message, error) { return cgroup.Stat() }
	watcher, err := oomv2.New(publisher)
	if err != nil {
		return nil, err
	}
	return watcher, watcher.Add(id, cgroup)
}

func (m *cgroupMonitor) stats() (*taskapi.StatsResponse, error) {
	if err := m.load(); err != nil {
		return nil, err
	}
	metrics, err := m.read()
	if err != nil {
		return nil, err
	}
	stats, err := typeurl.MarshalAnyToProto(metrics)
	return &taskapi.StatsResponse{Stats: stats}, err
}
