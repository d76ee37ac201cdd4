package metrics

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
)

func migration(name string, phase v1alpha1.Phase, reason v1alpha1.Reason) *v1alpha1.PodMigration {
	return &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.PodMigrationStatus{
		Phase: phase, Reason: reason, Strategy: v1alpha1.StrategyLive, Deadline: &metav1.Time{Time: time.Now().Add(-time.Minute)},
	}}
}

func TestAnEndCountsOnceAndADryRunNever(t *testing.T) {
	e := newEnds()
	running, ended := migration("a", v1alpha1.PhaseUndoing, ""), migration("a", v1alpha1.PhaseFailed, v1alpha1.ReasonDumpFailed)
	dry := ended.DeepCopy()
	dry.Spec.DryRun = true
	e.observe(running, ended)
	e.observe(ended, ended)
	e.observe(running, dry)
	assert.EqualValues(t, 1, testutil.ToFloat64(e.total.WithLabelValues("Failed", "DumpFailed")))
}

func TestAMigrationThatWaitsIsNeitherActiveNorOverdue(t *testing.T) {
	scheme := runtime.NewScheme()
	require.NoError(t, v1alpha1.AddToScheme(scheme))
	cache := fake.NewClientBuilder().WithScheme(scheme).WithObjects(
		migration("waits", v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy),
		migration("late", v1alpha1.PhaseFinishing, ""),
		migration("done", v1alpha1.PhaseSucceeded, ""),
	).Build()
	text, err := testutil.CollectAndFormat(present{cache}, expfmt.TypeTextPlain, "drover_migrations_active", "drover_migrations_queued", "drover_migrations_overdue")
	require.NoError(t, err)
	var nonZero []string
	for line := range strings.Lines(string(text)) {
		if !strings.HasPrefix(line, "#") && !strings.HasSuffix(line, " 0\n") {
			nonZero = append(nonZero, strings.TrimSpace(line))
		}
	}
	assert.Equal(t, []string{`drover_migrations_active{phase="Finishing"} 1`, "drover_migrations_overdue 1", `drover_migrations_queued{reason="SourceBusy"} 1`}, nonZero)
}

func TestOnlyTheWorkloadsThatMovedLastHaveSeries(t *testing.T) {
	e := newEnds()
	for i := range 2 * maxWorkloads {
		ended := migration("a", v1alpha1.PhaseSucceeded, "")
		ended.Spec.PodName = fmt.Sprint("pod-", i)
		e.observe(migration("a", v1alpha1.PhaseFinishing, ""), ended)
	}
	assert.Equal(t, maxWorkloads, testutil.CollectAndCount(e.workloads.sent))
	assert.Equal(t, 3*maxWorkloads, testutil.CollectAndCount(e.workloads.total))
	assert.EqualValues(t, 1, testutil.ToFloat64(e.workloads.total.WithLabelValues("", fmt.Sprint("Pod/pod-", 2*maxWorkloads-1), "Live")))
}
