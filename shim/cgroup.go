package shim

import (
	"context"
	"errors"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/pkg/oom"
	oomv1 "github.com/containerd/containerd/v2/pkg/oom/v1"
	oomv2 "github.com/containerd/containerd/v2/pkg/oom/v2"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/freezer"
)

// cgroupMonitor supplies the statistics and OOM events of a restored container,
// whose cgroup the stock service never loads.
type cgroupMonitor struct {
	read  func() (proto.Message, error)
	close context.CancelFunc
}

func monitorCgroup(ctx context.Context, publisher events.Publisher, b bundle.Bundle) (*cgroupMonitor, error) {
	pid, err := b.Pid()
	if err != nil {
		return nil, err
	}
	load := loadLegacy
	if freezer.Unified() {
		load = loadUnified
	}
	monitor := &cgroupMonitor{}
	watcher, err := load(monitor, publisher, b.ID(), pid)
	if err != nil {
		return nil, err
	}
	ctx, monitor.close = context.WithCancel(ctx)
	go watcher.Run(ctx)
	return monitor, nil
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
	metrics, err := m.read()
	if err != nil {
		return nil, err
	}
	stats, err := typeurl.MarshalAnyToProto(metrics)
	return &taskapi.StatsResponse{Stats: stats}, err
}
