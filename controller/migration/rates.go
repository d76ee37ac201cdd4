package migration

import (
	"maps"
	"time"

	"golang.org/x/time/rate"

	"drover.dev/drover/api/v1alpha1"
)

// rates limits how many moves begin in a minute. It is not safe for concurrent use.
// Unlike the queue it is kept in memory, as deleting a PodMigration must give nothing back.
type rates struct {
	// perCluster and perNode are moves a minute, or 0 for any number.
	perCluster, perNode int32

	cluster *rate.Limiter
	nodes   map[string]*rate.Limiter
}

func perMinute(moves int32) *rate.Limiter { return rate.NewLimiter(rate.Limit(moves)/60, int(moves)) }

func (r *rates) limiters(node string) (ofCluster, ofNode *rate.Limiter) {
	if r.cluster == nil {
		r.cluster, r.nodes = perMinute(r.perCluster), map[string]*rate.Limiter{}
	}
	if r.nodes[node] == nil {
		r.nodes[node] = perMinute(r.perNode)
	}
	return r.cluster, r.nodes[node]
}

// wait returns why no move may begin on the node now, or nil.
func (r *rates) wait(node string, now time.Time) *v1alpha1.Problem {
	switch ofCluster, ofNode := r.limiters(node); {
	case r.perNode > 0 && ofNode.TokensAt(now) < 1:
		return v1alpha1.Problemf(v1alpha1.ReasonRateLimited, "%d moves a minute may leave node %s (--node-moves-per-minute)", r.perNode, node)
	case r.perCluster > 0 && ofCluster.TokensAt(now) < 1:
		return v1alpha1.Problemf(v1alpha1.ReasonRateLimited, "%d moves a minute may begin in the cluster (--moves-per-minute)", r.perCluster)
	}
	return nil
}

// count notes that one has begun.
func (r *rates) count(node string, now time.Time) {
	ofCluster, ofNode := r.limiters(node)
	ofCluster.AllowN(now, 1)
	ofNode.AllowN(now, 1)
	maps.DeleteFunc(r.nodes, func(_ string, limiter *rate.Limiter) bool { return limiter.TokensAt(now) >= float64(r.perNode) })
}
