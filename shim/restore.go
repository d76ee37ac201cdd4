package shim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups/ipc"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/internal/heap"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// Restore implements shimv1.PodService. It goes on if the agent goes away; only
// Discard interrupts it.
func (p *pod) Restore(_ context.Context, r *shimv1.RestoreRequest) (*emptypb.Empty, error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	defer p.closeRestores()
	if err := p.checkRestorable(); err != nil {
		return nil, err
	}
	heap.Postpone(heap.UsualPause)
	var dumps []ipc.Container
	var containers []facade.Container
	ids := map[ipc.Container]string{}
	for _, id := range r.GetContainerIds() {
		if _, err := p.parked(id); err != nil {
			return nil, err
		}
		c, _ := p.container(id)
		dump := ipc.Container{Bundle: c.bundle, Images: p.stagedDir(c).Images()}
		dumps, ids[dump] = append(dumps, dump), id
		containers = append(containers, facade.Container{Bundle: dump.Bundle, Images: dump.Images})
	}
	return &emptypb.Empty{}, p.facade.Around(containers, func() error {
		return ipc.Restore(dumps, func(dump ipc.Container, options []string) error { return p.restore(ids[dump], options) })
	})
}

func (p *pod) stagedDir(c container) criu.Dir {
	return criu.Dir(filepath.Join(p.park.GetStagingDir(), c.name))
}

func (p *pod) checkRestorable() error {
	if p.currentMode() != modeParked || p.restorable.Err() != nil {
		return errors.New("the pod is not parked, or was discarded")
	}
	return nil
}

func (p *pod) parked(id string) (*standIn, error) {
	parked := p.standIn(id, "")
	if parked == nil || parked.state().Status != task.Status_RUNNING {
		return nil, fmt.Errorf("container %s is no longer parked", id)
	}
	return parked, nil
}

// starter returns the function that runs `runc restore`, and retires the stand-in if that succeeds.
func (p *pod) starter(id string, parked *standIn) func() error {
	return func() error {
		defer parked.readOutput()()
		if _, err := p.stock.Start(p.lifetime, &taskapi.StartRequest{ID: id}); err != nil {
			return err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.standIns, processID{container: id})
		close(parked.over)
		return nil
	}
}

// withRestore prepares that of a parked container at its first use.
func (p *pod) withRestore(id string, use func(*criu.Restore) error) error {
	c, _ := p.container(id)
	parked, err := p.parked(id)
	if err == nil && parked.restore == nil {
		parked.restore, err = criu.PrepareRestore(c.bundle, p.stagedDir(c), p.starter(id, parked))
	}
	if err == nil {
		err = use(parked.restore)
	}
	if err != nil {
		return fmt.Errorf("container %s: %w", c.name, err)
	}
	return nil
}

func (p *pod) restore(id string, options []string) error {
	c, _ := p.container(id)
	return p.withRestore(id, func(restore *criu.Restore) error {
		defer restore.Close()
		restored, err := restore.Finish(p.restorable, func(err error) {
			p.noteLoss(fmt.Errorf("container %s was killed, because its memory could not be loaded: %w", c.name, err))
		}, options...)
		if err != nil {
			return err
		}
		c.restored = &restoredContainer{restored, newCgroupMonitor(p.lifetime, p.publisher, id, restored.Cgroup())}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.containers[id] = c
		return nil
	})
}

// Resume implements shimv1.PodService.
func (p *pod) Resume(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	if p.currentMode() != modeParked {
		return &emptypb.Empty{}, nil
	}
	if err := p.eachRestored((*criu.Restored).Resume); err != nil {
		return nil, err
	}
	p.mu.Lock()
	p.mode = modeOrdinary
	standIns := maps.Clone(p.standIns)
	for _, c := range p.containers {
		if c.restored != nil {
			go c.restored.cgroup.watch()
		}
	}
	p.mu.Unlock()
	// A container that was killed and restarted since its restore is parked again.
	for id, s := range standIns {
		if !s.finished && p.exit(p.lifetime, id, s, 128+uint32(unix.SIGKILL)) {
			p.noteLoss(errKilledBeforeResume)
		}
	}
	return &emptypb.Empty{}, nil
}

func (p *pod) noteLoss(cause error) {
	log.G(p.lifetime).Error(cause)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lost = cause
}

// Discard implements shimv1.PodService.
func (p *pod) Discard(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	if p.currentMode() == modeParked {
		p.discard()
	}
	p.starting.Lock()
	defer p.starting.Unlock()
	if p.currentMode() != modeParked {
		return &emptypb.Empty{}, nil
	}
	p.closeRestores()
	return &emptypb.Empty{}, p.eachRestored((*criu.Restored).Discard)
}

// AwaitLoaded implements shimv1.PodService.
func (p *pod) AwaitLoaded(ctx context.Context, _ *emptypb.Empty) (*emptypb.Empty, error) {
	if err := p.eachRestored(func(r *criu.Restored) error { return r.AwaitLoaded(ctx) }); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lost != nil {
		return nil, status.Error(codes.DataLoss, p.lost.Error())
	}
	return &emptypb.Empty{}, nil
}

func (p *pod) eachRestored(do func(*criu.Restored) error) error {
	var all []*criu.Restored
	p.mu.Lock()
	for _, c := range p.containers {
		if c.restored != nil {
			all = append(all, c.restored.Restored)
		}
	}
	p.mu.Unlock()

	var errs []error
	for _, restored := range all {
		errs = append(errs, do(restored))
	}
	return errors.Join(errs...)
}
