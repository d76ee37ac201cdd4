package shim

import (
	"context"
	"fmt"
	"maps"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups/ipc"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// Launch implements shimv1.PodService.
func (p *pod) Launch(_ context.Context, r *shimv1.LaunchRequest) (*emptypb.Empty, error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	if err := p.checkRestorable(); err != nil {
		return nil, err
	}
	var group errgroup.Group
	for id, stdio := range r.GetStdio() {
		group.Go(func() error { return p.launch(id, stdio) })
	}
	return &emptypb.Empty{}, group.Wait()
}

func (p *pod) launch(id string, stdio []byte) (err error) {
	parked, err := p.parked(id)
	if err != nil || parked.launch != nil {
		return err
	}
	c, _ := p.container(id)
	options, withdraw, err := ipc.OfferSegments(string(p.stagedDir(c)))
	if err != nil {
		return fmt.Errorf("container %s: %w", c.name, err)
	}
	defer withdraw()
	parked.launchOptions = options
	if parked.launch, err = criu.LaunchRestore(p.restorable, c.bundle, p.stagedDir(c), stdio, p.starter(id, parked)); err != nil {
		return fmt.Errorf("container %s: %w", c.name, err)
	}
	return nil
}

// abandonLaunches ends the restores that still wait for their images. The caller holds p.starting.
func (p *pod) abandonLaunches() {
	p.mu.Lock()
	standIns := maps.Clone(p.standIns)
	p.mu.Unlock()
	for _, s := range standIns {
		s.abandonLaunch()
	}
}
