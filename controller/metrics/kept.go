package metrics

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// countDrains returns the counter of those that end.
func countDrains(ctx context.Context, from cache.Cache) (prometheus.Collector, error) {
	ended := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "drover_drains_total", Help: "Drains that ended, as Succeeded or Failed."}, []string{"outcome"})
	ended.WithLabelValues(string(v1alpha1.PhaseSucceeded))
	ended.WithLabelValues(failed)
	informer, err := from.GetInformer(ctx, &v1alpha1.NodeDrain{})
	if err == nil {
		_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{UpdateFunc: func(before, after any) {
			if drain := after.(*v1alpha1.NodeDrain); !drain.Spec.DryRun && drain.Status.Phase.Final() && !before.(*v1alpha1.NodeDrain).Status.Phase.Final() {
				ended.WithLabelValues(string(drain.Status.Phase)).Inc()
			}
		}})
	}
	return ended, err
}

var (
	drainsDesc        = prometheus.NewDesc("drover_drains_active", "Drains that are under way.", nil, nil)
	snapshotsDesc     = prometheus.NewDesc("drover_snapshots", "PodSnapshots that are ready.", nil, nil)
	snapshotBytesDesc = prometheus.NewDesc("drover_snapshot_bytes", "Their sizes together. What they share counts for each.", nil, nil)
	standbysDesc      = prometheus.NewDesc("drover_standbys", "Standbys that are Ready, Filling or Failed.", []string{"state"}, nil)
	standbyAgeDesc    = prometheus.NewDesc("drover_workload_standby_age_seconds",
		"The age of the oldest checkpoint of a workload's standbys, or for a warm one of its last reported round.", workloadLabels, nil)
	overageDesc = prometheus.NewDesc("drover_standbys_overdue", "Standbys whose checkpoint is older than twice their period.", nil, nil)
)

// kept reports drains, snapshots and standbys as they are at each scrape.
type kept struct{ cache client.Reader }

func (kept) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{drainsDesc, snapshotsDesc, snapshotBytesDesc, standbysDesc, standbyAgeDesc, overageDesc} {
		out <- desc
	}
}

func (k kept) Collect(out chan<- prometheus.Metric) {
	var drains v1alpha1.NodeDrainList
	var snapshots v1alpha1.PodSnapshotList
	var migrations v1alpha1.PodMigrationList
	for _, list := range []client.ObjectList{&drains, &snapshots, &migrations} {
		if err := k.cache.List(context.Background(), list, client.UnsafeDisableDeepCopy); err != nil {
			out <- prometheus.NewInvalidMetric(drainsDesc, err)
			return
		}
	}
	totals := map[*prometheus.Desc]float64{drainsDesc: 0, snapshotsDesc: 0, snapshotBytesDesc: 0}
	for _, drain := range drains.Items {
		if drain.Status.Phase == v1alpha1.PhaseDraining && !drain.Spec.DryRun {
			totals[drainsDesc]++
		}
	}
	for _, snapshot := range snapshots.Items {
		if snapshot.Status.Ready {
			totals[snapshotsDesc]++
			totals[snapshotBytesDesc] += float64(snapshot.Status.Bytes)
		}
	}
	totals[overageDesc] = collectStandbys(out, migrations.Items)
	for desc, total := range totals {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, total)
	}
}

// collectStandbys gives the ages of the workloads that are furthest behind.
func collectStandbys(out chan<- prometheus.Metric, migrations []v1alpha1.PodMigration) (overdue float64) {
	states, ages := map[string]float64{"Ready": 0, "Filling": 0, failed: 0}, map[workload]time.Duration{}
	for i := range migrations {
		m := &migrations[i]
		period, report := m.Spec.Standby.Period(), m.Status.CurrentSource().Standby
		since := report.FedAt
		if period > 0 {
			since = report.CheckpointAt
		}
		switch {
		case !m.StandsBy():
		case m.Status.Phase.Final():
			states[failed]++
		case m.Status.Phase != v1alpha1.PhaseStandby || since == nil:
			states["Filling"]++
		default:
			states["Ready"]++
			if ages[workloadOf(m)] = max(ages[workloadOf(m)], time.Since(since.Time)); period > 0 && time.Since(since.Time) > 2*period {
				overdue++
			}
		}
	}
	for state, count := range states {
		out <- prometheus.MustNewConstMetric(standbysDesc, prometheus.GaugeValue, count, state)
	}
	oldest := slices.SortedFunc(maps.Keys(ages), func(a, b workload) int { return cmp.Compare(ages[b], ages[a]) })
	for _, of := range oldest[:min(len(oldest), maxWorkloads)] {
		out <- prometheus.MustNewConstMetric(standbyAgeDesc, prometheus.GaugeValue, ages[of].Seconds(), of.namespace, of.name)
	}
	return overdue
}
