package connections

import (
	"context"
	"maps"
	"net/netip"
	"sync"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/lock"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

// testsAtOnce is for each node. A path that is blocked takes half a second to tell.
const testsAtOnce = 64

// testPaths drops the findings whose peer cannot be reached. It tests each address once, since policy is for each pod.
func (s *surveyor) testPaths(ctx context.Context, l *link, group []*finding) error {
	if len(l.open) == 0 && group[0].node == s.node {
		// No network lies before this node's own addresses. And flannel's IPv6 one would not answer, as it is also an anycast address.
		own, err := flows.NodeAddresses()
		if err != nil {
			return err
		}
		for _, addr := range own {
			l.open[addr] = true
		}
	}
	untested := map[netip.Addr]*finding{}
	for _, f := range group {
		// A flow that was not admitted meets policy anew, and has no path to lose.
		if _, tested := l.open[f.Next.Dst.Addr()]; !tested && f.reset == "" && f.Admitted {
			untested[f.Next.Dst.Addr()] = f
		}
	}
	var mu sync.Mutex
	var tests errgroup.Group
	tests.SetLimit(testsAtOnce)
	for f := range maps.Values(untested) {
		tests.Go(func() error {
			open, err := s.pathIsOpen(ctx, l, f)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				l.open[f.Next.Dst.Addr()] = open
			}
			return err
		})
	}
	if err := tests.Wait(); err != nil {
		return err
	}
	for _, f := range group {
		if f.reset == "" && f.Admitted && !l.open[f.Next.Dst.Addr()] {
			f.drop(v1alpha1.ResetPathBlocked)
		}
	}
	return nil
}

func (s *surveyor) pathIsOpen(ctx context.Context, l *link, f *finding) (bool, error) {
	if _, err := l.Admit(ctx, &connectionsv1.AdmitRequest{Attempt: encodeAttempt(s.id), Flow: encodeFinding(f)}); err != nil {
		return false, err
	}
	if err := lock.AdmitPathTest(f.Route); err != nil {
		return false, err
	}
	return lock.TestPath(s.from, f.Next)
}
