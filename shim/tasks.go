package shim

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"

	eventsapi "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc/freezer"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/finished"
)

// tasks is the task service that containerd sees.
type tasks struct {
	taskapi.TTRPCTaskService
	pod *pod
}

func (t *tasks) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	p, b := t.pod, bundle.Bundle(r.Bundle)
	spec, err := b.Spec()
	if err != nil {
		return nil, err
	}
	c := container{name: spec.Annotations[annotationContainerName], podUID: spec.Annotations[annotationPodUID], bundle: b}
	c.handoff = newHandoffWait(spec)
	if p.fences.IsSet(c.podUID) {
		return nil, errMigrating()
	}
	isSandbox := spec.Annotations[annotationContainerType] != "container"
	if err := features.Withhold(b, spec, isSandbox); err != nil {
		return nil, err
	}
	var park *shimv1.Park
	if !isSandbox {
		if id := spec.Annotations[annotationSandboxID]; id != "" {
			if err := b.CopyShimPath(b.Sibling(id)); err != nil {
				return nil, err
			}
		}
		if err := criu.Adopt(b); err != nil {
			return nil, err
		}
		if park, err = p.decide(ctx, b, spec.Annotations); err != nil {
			return nil, err
		}
	}
	if r.Options, err = runcOptions(r.Options, spec, park != nil); err != nil {
		return nil, err
	}
	if park != nil {
		// Given a checkpoint, the stock service mounts the root and prepares the
		// streams, and leaves runc for Start.
		r.Checkpoint = string(criu.Dir(filepath.Join(park.GetStagingDir(), c.name)).Images())
	}
	response, err := p.stock.Create(ctx, r)
	if err != nil || isSandbox {
		return response, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.containers[r.ID] = c
	if park != nil {
		ended := finished.Parse(spec.Annotations[finished.Annotation])
		s := newStandIn(r.Stdin, r.Stdout, r.Stderr, ended.Has(c.name) || slices.Contains(park.GetFinishedContainers(), c.name))
		s.finalStatus, p.standIns[processID{container: r.ID}] = uint32(ended[c.name]), s
	}
	return response, nil
}

func (t *tasks) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	if answered, err := t.pod.answerExec(r); answered || err != nil {
		return &emptypb.Empty{}, err
	}
	return t.pod.stock.Exec(ctx, r)
}

// answerExec takes the probes and hooks of a pod that is migrating, and refuses other commands.
func (p *pod) answerExec(r *taskapi.ExecProcessRequest) (answered bool, err error) {
	if !p.currentMode().migrating() {
		return false, nil
	}
	var process specs.Process
	if err := json.Unmarshal(r.GetSpec().GetValue(), &process); err != nil {
		return false, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case isCommand(p.commands, p.containers[r.ID].name, process.Args):
		p.standIns[processID{r.ID, r.ExecID}] = newStandIn(r.Stdin, r.Stdout, r.Stderr, true)
		return true, nil
	case p.briefHold == nil && p.mode.migrating():
		return false, errMigrating()
	}
	return false, nil // Its start waits.
}

func (t *tasks) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	p := t.pod
	if s := p.standIn(r.ID, r.ExecID); s != nil {
		if s.start(); s.finished {
			p.exit(ctx, processID{r.ID, r.ExecID}, s, s.finalStatus)
		}
		return &taskapi.StartResponse{}, nil
	}
	p.awaitBriefHold(ctx)
	p.starting.RLock()
	defer p.starting.RUnlock()
	if c, ok := p.container(r.ID); ok && (p.currentMode().migrating() || r.ExecID == "" && p.fences.IsSet(c.podUID)) {
		return nil, errMigrating()
	}
	if r.ExecID == "" {
		// Editing the spec has left garbage, which the stock shim returns only twice a minute.
		defer func() { go debug.FreeOSMemory() }()
	}
	return p.stock.Start(ctx, r)
}

func (t *tasks) State(ctx context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	s := t.pod.standIn(r.ID, r.ExecID)
	if s == nil {
		return t.pod.stock.State(ctx, r)
	}
	c, _ := t.pod.container(r.ID)
	state := s.state()
	state.ID, state.ExecID, state.Bundle = r.ID, r.ExecID, string(c.bundle)
	return state, nil
}

func (t *tasks) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	if s := t.pod.standIn(r.ID, r.ExecID); s != nil {
		select {
		case <-s.over:
		case <-ctx.Done():
			return nil, errgrpc.ToGRPC(ctx.Err())
		}
		if state := s.state(); state.Status == task.Status_STOPPED {
			return &taskapi.WaitResponse{ExitStatus: state.ExitStatus, ExitedAt: state.ExitedAt}, nil
		}
	}
	return t.pod.stock.Wait(ctx, r)
}

func (t *tasks) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	p := t.pod
	p.starting.RLock()
	defer p.starting.RUnlock()
	if s := p.standIn(r.ID, r.ExecID); s != nil {
		s.restore.Close()
		if !p.exit(ctx, processID{r.ID, r.ExecID}, s, 128+r.Signal) {
			return nil, errgrpc.ToGRPCf(errdefs.ErrNotFound, "process already finished")
		}
		return &emptypb.Empty{}, nil
	}
	if c, _ := p.container(r.ID); r.ExecID == "" && c.handoff.holdsBack(unix.Signal(r.Signal)) && !p.currentMode().migrating() {
		go func() {
			c.handoff.await(p.lifetime)
			_, _ = t.Kill(p.lifetime, r) // It may have ended meanwhile.
		}()
		return &emptypb.Empty{}, nil
	}
	if c, ok := p.container(r.ID); ok && r.ExecID == "" && unix.Signal(r.Signal) == unix.SIGKILL && p.currentMode().migrating() {
		// runc would signal the first process alone and then thaw all of them.
		if state, err := p.stock.State(ctx, &taskapi.StateRequest{ID: r.ID}); err == nil && state.Status == task.Status_RUNNING {
			if cgroup, err := freezer.OfContainer(int(state.Pid), r.ID); err == nil {
				if err := cgroup.Kill(); err != nil {
					log.G(ctx).WithError(err).Warnf("kill frozen container %s", c.name)
				}
			}
		}
	}
	return p.stock.Kill(ctx, r)
}

func (p *pod) exit(ctx context.Context, id processID, s *standIn, status uint32) bool {
	if !s.exit(ctx, status) {
		return false
	}
	if id.exec == "" {
		event := &eventsapi.TaskExit{ContainerID: id.container, ID: id.container, ExitStatus: status, ExitedAt: s.state().ExitedAt}
		if err := p.publisher.Publish(p.lifetime, runtime.TaskExitEventTopic, event); err != nil {
			log.G(ctx).WithError(err).Warn("publish the exit of a parked container")
		}
	}
	return true
}

var errKilledBeforeResume = errors.New("a container was killed between its restore and its resume")

func (t *tasks) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	p := t.pod
	s := p.standIn(r.ID, r.ExecID)
	response := &taskapi.DeleteResponse{}
	if s == nil || r.ExecID == "" {
		var err error
		if response, err = p.stock.Delete(ctx, r); err != nil {
			return nil, err
		}
	}
	if s != nil {
		state := s.state()
		response.ExitStatus, response.ExitedAt = state.ExitStatus, state.ExitedAt
	}

	// This waits for a loader that has failed, whose report takes p.mu.
	if c, _ := p.container(r.ID); r.ExecID == "" && c.restored != nil {
		c.restored.Close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.standIns, processID{r.ID, r.ExecID})
	if r.ExecID == "" {
		if restored := p.containers[r.ID].restored; restored != nil {
			p.facade.Forget(p.containers[r.ID].bundle)
			restored.cgroup.close()
			if p.mode == modeParked {
				p.lost = errKilledBeforeResume
			}
		}
		delete(p.containers, r.ID)
	}
	return response, nil
}

func (t *tasks) Stats(ctx context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	if c, _ := t.pod.container(r.ID); c.restored != nil {
		return c.restored.cgroup.stats()
	}
	return t.pod.stock.Stats(ctx, r)
}

func (t *tasks) Pids(ctx context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	if t.pod.standIn(r.ID, "") != nil {
		// A restarted containerd deletes a task that has no process.
		return &taskapi.PidsResponse{Processes: []*task.ProcessInfo{{Pid: uint32(os.Getpid())}}}, nil
	}
	return t.pod.stock.Pids(ctx, r)
}

func (t *tasks) CloseIO(ctx context.Context, r *taskapi.CloseIORequest) (*emptypb.Empty, error) {
	if t.pod.standIn(r.ID, r.ExecID) != nil {
		return &emptypb.Empty{}, nil
	}
	return t.pod.stock.CloseIO(ctx, r)
}

// The calls below could thaw a container that must stay frozen.

func (t *tasks) Pause(ctx context.Context, r *taskapi.PauseRequest) (*emptypb.Empty, error) {
	return unlessMigrating(ctx, t.pod, t.pod.stock.Pause, r)
}

func (t *tasks) Resume(ctx context.Context, r *taskapi.ResumeRequest) (*emptypb.Empty, error) {
	return unlessMigrating(ctx, t.pod, t.pod.stock.Resume, r)
}

func (t *tasks) Checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) (*emptypb.Empty, error) {
	return unlessMigrating(ctx, t.pod, t.pod.stock.Checkpoint, r)
}

func (t *tasks) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return unlessMigrating(ctx, t.pod, t.pod.stock.Update, r)
}

func unlessMigrating[Request any](ctx context.Context, p *pod, call func(context.Context, Request) (*emptypb.Empty, error), r Request) (*emptypb.Empty, error) {
	p.awaitBriefHold(ctx)
	p.starting.RLock()
	defer p.starting.RUnlock()
	if p.currentMode().migrating() {
		return nil, errMigrating()
	}
	return call(ctx, r)
}
