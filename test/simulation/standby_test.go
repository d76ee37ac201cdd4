package simulation

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

const (
	period     = v1alpha1.StandbyMode("10s")
	callerName = "caller"
	// standingTime is enough for two checkpoints.
	standingTime = 15 * time.Second
)

// standbyChores lose the pod's node, or ask for its move.
func (w *world) standbyChores() chore {
	source := w.old().node
	switch caller := w.api.caller; {
	case caller != nil && (w.status.Over() || w.api.migration == nil):
		return chore{"end the caller", func() { w.api.caller = nil; w.noteChange() }}
	case caller != nil || w.status.Phase != v1alpha1.PhaseStandby || !source.on || w.api.outages > 0:
	case w.doomed:
		return chore{"lose the pod's node", func() {
			report := w.status.CurrentSource()
			w.guarded = report.State == v1alpha1.SourceCopying && report.Standby.CheckpointAt != nil
			w.lastFault, w.disturbed = w.now, true
			source.powerOff(3*time.Second, "a node is tainted", func() { w.taint(source) })
		}}
	default:
		return chore{"call the standby", func() {
			w.api.caller = &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: callerName, UID: callerName}, Status: v1alpha1.PodMigrationStatus{
				Phase: v1alpha1.PhaseCopying, Standby: migrationName.Name, Ledger: v1alpha1.Ledger{Standby: v1alpha1.Standing{Calls: true}},
				Deadline: new(metav1.NewTime(w.time().Add(timeoutSeconds * time.Second))),
			}}
			w.noteChange()
		}}
	}
	return chore{}
}

func (n *node) failsOver() bool {
	return slices.ContainsFunc(n.journal, func(r journal.Record) bool { return r.Failover != nil })
}

// onlyDelayed reports whether no fault did more than keep someone from the API server for a while.
func (w *world) onlyDelayed() bool {
	return !slices.ContainsFunc(w.faults, func(f fault) bool {
		return !strings.Contains(f.kind.text, "API server") && !strings.Contains(f.kind.text, "the controller is killed") && !strings.Contains(f.kind.text, "cache")
	})
}

func TestWithoutFaultsAStandbyIsCalledOrFailsOver(t *testing.T) {
	for _, how := range []setting{{standby: v1alpha1.StandbyWarm}, {standby: period}, {standby: period, doomed: true}} {
		for _, how.owner = range owners {
			for order := range uint64(5) {
				how.engine, how.containers = v1alpha1.EngineCRIU, 2
				w := (&world{schedule: schedule{setting: how, order: order}}).run(t)
				require.True(t, w.violations == nil && w.committed() && w.status.Phase == v1alpha1.PhaseSucceeded, w.scenario())
				if require.Equal(t, how.doomed, w.status.Failover != nil); how.doomed {
					require.LessOrEqual(t, w.status.Failover.LostMilliseconds, period.Period().Milliseconds())
				}
			}
		}
	}
}
