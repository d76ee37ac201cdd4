package shim

import (
	"context"
	"maps"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/emptypb"

	"drover.dev/drover/checkpoint/criu"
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
		group.Go(func() error {
			return p.withRestore(id, func(restore *criu.Restore) error { return restore.Launch(p.restorable, stdio) })
		})
	}
	p.facade.AwaitPrepared()
	err := group.Wait()
	if err != nil {
		p.closeRestores()
	}
	return &emptypb.Empty{}, err
}

// closeRestores ends those that still wait for their images. The caller holds p.starting.
func (p *pod) closeRestores() {
	p.mu.Lock()
	standIns := maps.Clone(p.standIns)
	p.mu.Unlock()
	for _, s := range standIns {
		s.restore.Close()
	}
}
