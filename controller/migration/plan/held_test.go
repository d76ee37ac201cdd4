package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/steps"
)

func TestWhatBecomesOfACopyWhoseSourceIsSilent(t *testing.T) {
	taint := func(s *scenario) {
		s.Cluster.Nodes["node1"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
	}
	lose := func(s *scenario) { taint(s); s.Cluster.Nodes["node1"].Status.Conditions = nil }
	share := func(s *scenario) {
		s.Replacement.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{NFS: &corev1.NFSVolumeSource{}}}}
		s.Replacement.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data"}}
	}
	commit := func(s *scenario) { s.source(v1alpha1.SourceCommitted) }
	remove := func(s *scenario) { s.Source.DeletionTimestamp = new(metav1.NewTime(s.Now)) }
	evict := func(s *scenario) { remove(s); s.set(s.Source, corev1.DisruptionTarget, corev1.ConditionTrue, "") }
	wait := func(s *scenario) { s.pass(steps.Patience) }
	type events = []func(*scenario)
	for name, c := range map[string]struct {
		events
		want v1alpha1.HeldCopyOrder
	}{
		"the deadline passes":                 {events{func(s *scenario) { s.pass(time.Hour) }, wait}, ""},
		"the pod is evicted from its node":    {events{evict}, ""},
		"a node that reports is tainted":      {events{taint}, ""},
		"the node is lost":                    {events{evict, lose}, v1alpha1.HeldCopyResume},
		"the node is deleted, with its pod":   {events{func(s *scenario) { delete(s.Cluster.Nodes, "node1"); s.Source = nil }}, v1alpha1.HeldCopyResume},
		"the owner deletes the pod":           {events{remove, lose}, v1alpha1.HeldCopyDiscard},
		"the migration is deleted":            {events{(*scenario).cancel, lose}, v1alpha1.HeldCopyDiscard},
		"a volume may be newer than the copy": {events{share, lose}, v1alpha1.HeldCopyDiscard},
		"the volume cannot be":                {events{share, commit, lose}, v1alpha1.HeldCopyResume},
		"the source dies after go":            {events{commit, wait}, v1alpha1.HeldCopyResume},
		"the source withdraws":                {events{func(s *scenario) { s.source(v1alpha1.SourceCommitted, v1alpha1.ReasonNodeError) }, wait}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := inCopying(t, v1alpha1.StrategyAuto)
			s.source(v1alpha1.SourceCopying)
			s.target(v1alpha1.TargetHeld)
			for _, event := range c.events {
				event(s)
				s.apply(Decide(s.World))
			}
			assert.Equal(t, c.want, s.status.HeldCopy)
			assert.Empty(t, s.actions, "only the target's verdict lets the replacement go")
		})
	}
}
