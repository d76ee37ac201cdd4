package shim

import (
	"context"
	"errors"
	"sync"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/pkg/oom"
	oomv1 "github.com/containerd/containerd/v2/pkg/oom/v1"
	oomv2 "github.com/containerd/containerd/v2/pkg/oom/v2"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/freezer"
)

// cgroupMonitor supplies the statistics and OOM events of a restored container,
// whose cgroup the stock service never loads.
type cgroupMonitor struct {
	// load takes milliseconds, so it waits until the pause is over. It sets read.
	load  func() error
	read  func() (proto.Message, error)
	close context.CancelFunc
}

func newCgroupMonitor(ctx context.Context, publisher events.Publisher, b bundle.Bundle) *cgroupMonitor {
	load := loadLegacy
	if freezer.Unified() {
		load = loadUnified
	}
	monitor := &cgroupMonitor{}
	ctx, monitor.close = context.WithCancel(ctx)
	monitor.load = sync.OnceValue(func() error {
		pid, err := b.Pid()
		if err != nil {
			return err
		}
		watcher, err := load(monitor, publisher, b.ID(), pid)
		if err == nil {
			go watcher.Run(ctx)
		}
		return err
	})
	return monitor
}

// watch begins to publish OOM events.
func (m *cgroupMonitor) watch() {
	if err := m.load(); err != nil {
		log.L.WithError(err).Warn("load the cgroup of a restored container")
	}
}

func loadLegacy(monitor *cgroupMonitor, publisher events.Publisher, id string, pid int) (oom.Watcher, error) {
	cgroup, err := cgroup1.Load(cgroup1.PidPath(pid))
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

func loadUnified(monitor *cgroupMonitor, publisher events.Publisher, id string, pid int) (oom.Watcher, error) {
	path, err := cgroup2.PidGroupPath(pid)
	if err != nil {
		return nil, err
	}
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
