package agent

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/version"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/hooks"
)

var (
	selfTestPassed = prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "drover_agent_self_test_passed", Help: "1 once the agent has dumped and restored a test program.",
		ConstLabels: prometheus.Labels{"version": version.Version},
	})
	attempts = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "drover_agent_attempts_total", Help: "Live attempts that ended on this node.",
	}, []string{"role", "state", "reason"})
	sentBytes = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "drover_agent_sent_bytes_total", Help: "Bytes that the attempts which ended sent from this node.",
	})
)

func noteSelfTest(ctx context.Context, ready metav1.Condition) {
	result := health.SelfTest{AgentVersion: version.Version, Passed: ready.Status == metav1.ConditionTrue, Message: ready.Message}
	if result.Passed {
		selfTestPassed.Set(1)
	}
	if err := result.Write(); err != nil {
		log.FromContext(ctx).Error(err, "Failed to record the self-test")
	}
}

// noteEnd tells the program of an attempt and counts that, and keeps CRIU's logs of one with a problem.
func (a *agent) noteEnd(ctx context.Context, end attempt.End) {
	go hooks.AfterMove(ctx, end, a.cluster.Events)
	var reason v1alpha1.Reason
	if end.Problem != nil {
		reason = end.Problem.Reason
		if err := a.machine.KeepLogs(end.Key()); err != nil {
			log.FromContext(ctx).Error(err, "Failed to keep CRIU's logs")
		}
	}
	attempts.WithLabelValues(string(end.Role), end.State, string(reason)).Inc()
	sentBytes.Add(float64(end.SentBytes))
}
