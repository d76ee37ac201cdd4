package shim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/containerd/ttrpc"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/facade"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// Annotations that containerd's CRI plugin puts in every spec.
const (
	annotationContainerType = "io.kubernetes.cri.container-type"
	annotationContainerName = "io.kubernetes.cri.container-name"
	annotationSandboxID     = "io.kubernetes.cri.sandbox-id"
	annotationPodNamespace  = "io.kubernetes.cri.sandbox-namespace"
	annotationPodName       = "io.kubernetes.cri.sandbox-name"
	annotationPodUID        = "io.kubernetes.cri.sandbox-uid"
)

const agentRetryInterval = 250 * time.Millisecond

// decide settles, before the first container is created, whether the pod parks.
// It returns the plan if the pod is parked now.
func (p *pod) decide(ctx context.Context, b bundle.Bundle, annotations map[string]string) (*shimv1.Park, error) {
	var park *shimv1.Park
	if migration, ok := annotations[shimv1.AnnotationAwaitRestore]; ok && p.currentMode() == modeUndecided {
		plan, err := p.askAgent(ctx, &shimv1.PlanRequest{
			Namespace: annotations[annotationPodNamespace],
			Name:      annotations[annotationPodName],
			Uid:       annotations[annotationPodUID],
			Migration: migration,
		})
		if err != nil {
			return nil, fmt.Errorf("the pod has the annotation %s, and waits for drover-agent: %w", shimv1.AnnotationAwaitRestore, err)
		}
		if park = plan.GetPark(); park == nil && plan.GetStart() == nil {
			return nil, errors.New("drover-agent has a plan for the pod that this shim does not know")
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode == modeUndecided {
		p.mode = modeOrdinary
		if park != nil {
			p.mode, p.park, p.commands = modeParked, park, park.GetCommands()
			p.facade = facade.Prepare(b.Sibling(annotations[annotationSandboxID]))
		}
	}
	if p.mode == modeParked {
		return p.park, nil
	}
	return nil, nil
}

// askAgent asks until it has an answer, since the agent may be restarting.
func askAgent(ctx context.Context, request *shimv1.PlanRequest) (*shimv1.PlanResponse, error) {
	for {
		plan, err := askAgentOnce(ctx, request)
		if err == nil {
			return plan, nil
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(agentRetryInterval):
		}
	}
}

func askAgentOnce(ctx context.Context, request *shimv1.PlanRequest) (*shimv1.PlanResponse, error) {
	client, err := dialAgent(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()
	return shimv1.NewAgentClient(client).Plan(ctx, request)
}

func dialAgent(ctx context.Context) (*ttrpc.Client, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", shimv1.AgentSocket)
	if err != nil {
		return nil, err
	}
	return ttrpc.NewClient(conn), nil
}
