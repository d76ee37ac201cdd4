// Package metrics tells Prometheus about migrations. It only watches the controller's cache, so it costs the API
// server nothing. Only the leader reports, so that sums over replicas are right.
package metrics

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/api/meta"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"drover.dev/drover/api/v1alpha1"
)

const failed = string(v1alpha1.PhaseFailed)

// SetUp registers the metrics once this replica leads.
func SetUp(mgr manager.Manager) error {
	return mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
		informer, err := mgr.GetCache().GetInformer(ctx, &v1alpha1.PodMigration{})
		if err != nil {
			return err
		}
		ends := newEnds()
		_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
			UpdateFunc: func(before, after any) { ends.observe(before.(*v1alpha1.PodMigration), after.(*v1alpha1.PodMigration)) },
		})
		drains, drainsErr := countDrains(ctx, mgr.GetCache())
		w := ends.workloads
		metrics.Registry.MustRegister(ends.total, ends.pause, ends.duration, ends.sent, w.total, w.pause, w.sent, w.resets, drains, present{mgr.GetCache()}, kept{mgr.GetCache()})
		return errors.Join(err, drainsErr)
	}))
}

// ends counts the migrations that end.
type ends struct {
	total           *prometheus.CounterVec
	pause, duration prometheus.Histogram
	sent            prometheus.Counter
	workloads       *workloads
}

func newEnds() ends {
	e := ends{
		workloads: newWorkloads(),
		total: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "drover_migrations_total", Help: "Migrations that ended as Live, Handoff, Snapshot, Resumed, FailedOver or Failed, with why they failed or were not live.",
		}, []string{"outcome", "reason"}),
		pause: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "drover_migration_pause_seconds", Help: "How long a pod that moved live ran nowhere.", Buckets: prometheus.ExponentialBuckets(0.025, 2, 13),
		}),
		duration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "drover_migration_duration_seconds", Help: "From a migration's creation to its end.", Buckets: prometheus.ExponentialBuckets(1, 2, 13),
		}),
		sent: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "drover_migration_sent_bytes_total", Help: "Bytes that ended migrations sent in their last attempt.",
		}),
	}
	// Prometheus sees no increase in a series that begins at 1.
	e.total.WithLabelValues(string(v1alpha1.StrategyLive), "")
	e.total.WithLabelValues("FailedOver", "")
	e.total.WithLabelValues(string(v1alpha1.StrategyHandoff), "")
	for _, info := range v1alpha1.Reasons() {
		if info.Recourse != v1alpha1.RecourseWait {
			e.total.WithLabelValues(failed, string(info.Reason))
		}
		if info.Recourse == v1alpha1.RecourseHandoff || info.Recourse == v1alpha1.RecourseRetry {
			e.total.WithLabelValues(string(v1alpha1.StrategyHandoff), string(info.Reason))
		}
	}
	return e
}

func (e ends) observe(before, m *v1alpha1.PodMigration) {
	status := &m.Status
	if before.Status.Phase == "" && status.Workload != nil && m.Counts() {
		e.workloads.admit(workloadOf(m))
	}
	if !m.Counts() || m.StandsBy() || before.Status.Phase.Final() || !status.Phase.Final() {
		return
	}
	outcome := string(status.Strategy)
	if status.Phase == v1alpha1.PhaseFailed {
		outcome = failed
	} else if status.Failover != nil {
		outcome = "FailedOver"
	} else if status.FromStore() {
		outcome = "Resumed"
	} else if status.Snapshot != "" {
		outcome = "Snapshot"
	} else if status.Strategy == v1alpha1.StrategyLive {
		e.pause.Observe(float64(status.FrozenMilliseconds) / 1000)
	}
	e.total.WithLabelValues(outcome, string(status.Reason)).Inc()
	e.workloads.observe(m, outcome)
	if !status.FromStore() && m.Spec.Standby == "" {
		e.duration.Observe(time.Since(m.CreationTimestamp.Time).Seconds())
	}
	if status.Source != nil {
		e.sent.Add(float64(max(0, status.Source.SentBytes)))
	}
}

var (
	activeDesc  = prometheus.NewDesc("drover_migrations_active", "Unfinished migrations that are not waiting for their turn.", []string{"phase"}, nil)
	queuedDesc  = prometheus.NewDesc("drover_migrations_queued", "Migrations that wait for their turn.", []string{"reason"}, nil)
	overdueDesc = prometheus.NewDesc("drover_migrations_overdue", "Active migrations that are past their deadline.", nil, nil)
	nodeDesc    = prometheus.NewDesc("drover_node_ready", "1 if a node's agent has passed its self-test.", []string{"node"}, nil)
)

// present reports how things are at each scrape.
type present struct{ cache client.Reader }

func (present) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{activeDesc, queuedDesc, overdueDesc, nodeDesc} {
		out <- desc
	}
}

func (p present) Collect(out chan<- prometheus.Metric) {
	var migrations v1alpha1.PodMigrationList
	var agents v1alpha1.MigrationNodeList
	for _, list := range []client.ObjectList{&migrations, &agents} {
		if err := p.cache.List(context.Background(), list, client.UnsafeDisableDeepCopy); err != nil {
			out <- prometheus.NewInvalidMetric(activeDesc, err)
			return
		}
	}
	active, queued, overdue := map[string]float64{string(v1alpha1.PhasePending): 0}, map[string]float64{}, 0.0
	for _, info := range v1alpha1.Reasons() {
		if info.Recourse == v1alpha1.RecourseWait {
			queued[string(info.Reason)] = 0
		}
	}
	for i := range migrations.Items {
		status := &migrations.Items[i].Status
		if !migrations.Items[i].Counts() || migrations.Items[i].StandsBy() || status.Phase == "" || status.Phase.Final() {
			continue
		}
		if _, waits := queued[string(status.Reason)]; waits {
			queued[string(status.Reason)]++
			continue
		}
		if active[string(status.Phase)]++; status.Deadline != nil && !status.InStore() && time.Now().After(status.Deadline.Time) {
			overdue++
		}
	}
	ready := map[string]float64{}
	for _, agent := range agents.Items {
		if ready[agent.Name] = 0; meta.IsStatusConditionTrue(agent.Status.Conditions, v1alpha1.ConditionReady) {
			ready[agent.Name] = 1
		}
	}
	out <- prometheus.MustNewConstMetric(overdueDesc, prometheus.GaugeValue, overdue)
	for desc, values := range map[*prometheus.Desc]map[string]float64{activeDesc: active, queuedDesc: queued, nodeDesc: ready} {
		for label, value := range values {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, label)
		}
	}
}
