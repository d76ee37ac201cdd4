package main

import (
	"context"
	"fmt"

	"drover.dev/drover/hack/talker/talk"
)

const (
	targetRateShare = 0.9
	floodBytes      = 128 << 20
	floodRounds     = 7
)

// throughput is in MiB/s, over a peer's idle connections with the names "kept" and "fresh".
type throughput struct{ kept, fresh []float64 }

// measure has the two take turns.
func (t *throughput) measure(ctx context.Context, peer talk.Remote, rounds int) error {
	for range rounds {
		for name, rates := range map[string]*[]float64{"kept": &t.kept, "fresh": &t.fresh} {
			took, err := peer.Flood(ctx, name, floodBytes)
			if err != nil {
				return fmt.Errorf("flood the %s connection: %w", name, err)
			}
			*rates = append(*rates, floodBytes/(1<<20)/took.Seconds())
		}
	}
	return nil
}

// verdict compares within each round, since the machine's speed drifts.
func (t *throughput) verdict(target string) verdict {
	var shares []float64
	for round, kept := range t.kept {
		shares = append(shares, kept/t.fresh[round])
	}
	share := spreadOver(shares).median
	return verdict{target, fmt.Sprintf("%.0f%%, at about %.0f MiB/s", 100*share, spreadOver(t.kept).median), share >= targetRateShare}
}
