package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/utils/lru"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// maxWorkloads bounds those that have series of their own, in each metric.
const maxWorkloads = 500

var workloadLabels = []string{"namespace", "workload"}

// workload has the values of those labels.
type workload struct{ namespace, name string }

func workloadOf(m *v1alpha1.PodMigration) workload {
	if w := m.Status.Workload; w != nil {
		return workload{m.Namespace, w.Kind + "/" + w.Name}
	}
	return workload{m.Namespace, "Pod/" + m.Spec.PodName}
}

// workloads counts by workload. It drops the series of the one that has gone longest without a migration.
type workloads struct {
	total, sent, resets *prometheus.CounterVec
	pause               *prometheus.SummaryVec
	recent              *lru.Cache
}

func newWorkloads() *workloads {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, slices.Concat(workloadLabels, labels))
	}
	w := &workloads{
		total:  counter("drover_workload_migrations_total", "Migrations of a workload's pods that ended, by outcome.", "outcome"),
		sent:   counter("drover_workload_sent_bytes_total", "Bytes that they sent in their last attempt."),
		resets: counter("drover_workload_reset_connections_total", "Connections that they reset."),
		pause:  prometheus.NewSummaryVec(prometheus.SummaryOpts{Name: "drover_workload_pause_seconds", Help: "The pauses of those that were live."}, workloadLabels),
	}
	w.recent = lru.NewWithEvictionFunc(maxWorkloads, func(key lru.Key, _ any) {
		dropped := key.(workload)
		for _, vector := range []*prometheus.MetricVec{w.total.MetricVec, w.sent.MetricVec, w.resets.MetricVec, w.pause.MetricVec} {
			vector.DeletePartialMatch(prometheus.Labels{"namespace": dropped.namespace, "workload": dropped.name})
		}
	})
	return w
}

// admit begins its series at 0.
func (w *workloads) admit(of workload) {
	w.recent.Add(of, nil)
	for _, outcome := range []string{string(v1alpha1.StrategyLive), string(v1alpha1.StrategyHandoff), failed} {
		w.total.WithLabelValues(of.namespace, of.name, outcome)
	}
	w.sent.WithLabelValues(of.namespace, of.name)
	w.resets.WithLabelValues(of.namespace, of.name)
	w.pause.WithLabelValues(of.namespace, of.name)
}

func (w *workloads) observe(m *v1alpha1.PodMigration, outcome string) {
	of, status := workloadOf(m), &m.Status
	w.admit(of)
	w.total.WithLabelValues(of.namespace, of.name, outcome).Inc()
	w.sent.WithLabelValues(of.namespace, of.name).Add(float64(max(0, ptr.Deref(status.Source, v1alpha1.SourceReport{}).SentBytes)))
	w.resets.WithLabelValues(of.namespace, of.name).Add(float64(max(0, ptr.Deref(status.Connections, v1alpha1.ConnectionReport{}).Reset)))
	if outcome == string(v1alpha1.StrategyLive) {
		w.pause.WithLabelValues(of.namespace, of.name).Observe(float64(status.FrozenMilliseconds) / 1000)
	}
}
