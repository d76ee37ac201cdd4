package shim

import (
	"context"
	"sync"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/facade"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

type mode int

const (
	// modeUndecided lasts until the first container is created.
	modeUndecided mode = iota
	modeOrdinary
	// modeParked is that of a replacement until it resumes. If it never does,
	// it stays parked: a restarted container must not start cold either.
	modeParked
	// modeHeld is that of a source from just before the pause.
	modeHeld
)

// migrating reports whether the program cannot be reached in this mode.
func (m mode) migrating() bool { return m == modeParked || m == modeHeld }

// container is a container of the pod, other than its sandbox.
type container struct {
	name, podUID string
	bundle       bundle.Bundle
	// handoff is nil unless the pod has a handoff hook.
	handoff *handoffWait
	// restored is nil unless CRIU started it.
	restored *restoredContainer
}

type restoredContainer struct {
	*criu.Restored
	cgroup *cgroupMonitor
}

// processID names a container's first process (exec is empty) or an exec.
type processID struct{ container, exec string }

// pod is the state of the one pod that a shim serves. It implements the agent's
// Pod service.
type pod struct {
	// lifetime ends with the shim, and carries containerd's namespace.
	lifetime  context.Context
	stock     taskapi.TTRPCTaskService
	publisher events.Publisher
	fences    fence.Dir
	askAgent  func(context.Context, *shimv1.PlanRequest) (*shimv1.PlanResponse, error)

	// restorable ends when the pod is discarded, which interrupts a restore.
	restorable context.Context
	discard    context.CancelFunc

	// starting is held shared while a process starts or is signalled, and
	// exclusively by each step that the agent asks for. It comes before mu.
	starting sync.RWMutex

	mu       sync.Mutex
	mode     mode
	park     *shimv1.Park
	commands []*shimv1.Command
	// briefHold is closed at the end of one, and nil outside it.
	briefHold chan struct{}
	// facade is nil unless the pod has been parked.
	facade     *facade.Facade
	containers map[string]container
	standIns   map[processID]*standIn
	// lost is why a container of a resumed pod did not get to run on.
	lost error
}

func newPod(lifetime context.Context, stock taskapi.TTRPCTaskService, publisher events.Publisher, fences fence.Dir,
	askAgent func(context.Context, *shimv1.PlanRequest) (*shimv1.PlanResponse, error),
) *pod {
	p := &pod{
		lifetime: lifetime, stock: stock, publisher: publisher, fences: fences, askAgent: askAgent,
		containers: map[string]container{}, standIns: map[processID]*standIn{},
	}
	p.restorable, p.discard = context.WithCancel(lifetime)
	return p
}

func (p *pod) currentMode() mode {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.mode
}

func (p *pod) container(id string) (container, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c, ok := p.containers[id]
	return c, ok
}

func (p *pod) standIn(container, exec string) *standIn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.standIns[processID{container, exec}]
}

// Hold implements shimv1.PodService.
func (p *pod) Hold(ctx context.Context, r *shimv1.HoldRequest) (*emptypb.Empty, error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	// An agent that gave up waiting may have called Release already.
	if ctx.Err() != nil {
		return nil, errgrpc.ToGRPC(ctx.Err())
	}
	if p.mode != modeOrdinary && p.mode != modeHeld {
		return nil, errgrpc.ToGRPCf(errdefs.ErrFailedPrecondition, "nothing runs in the pod")
	}
	p.mode, p.commands = modeHeld, r.GetCommands()
	if p.endBriefHold(); r.GetBrief() {
		p.briefHold = make(chan struct{})
	}
	return &emptypb.Empty{}, nil
}

// Release implements shimv1.PodService.
func (p *pod) Release(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode == modeHeld {
		p.mode = modeOrdinary
	}
	p.endBriefHold()
	return &emptypb.Empty{}, nil
}

// endBriefHold is called with p.mu held.
func (p *pod) endBriefHold() {
	if p.briefHold != nil {
		close(p.briefHold)
		p.briefHold = nil
	}
}

// awaitBriefHold returns once there is none, or ctx has ended.
func (p *pod) awaitBriefHold(ctx context.Context) {
	p.mu.Lock()
	ended := p.briefHold
	p.mu.Unlock()
	if ended != nil {
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
}

func (p *pod) lowerFacade(context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.facade != nil {
		p.facade.Close()
	}
	return nil
}

func errMigrating() error {
	return errgrpc.ToGRPCf(errdefs.ErrUnavailable, "the pod is being migrated")
}
