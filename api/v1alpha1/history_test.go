package v1alpha1

import (
	"testing"

	"github.com/stretchr/testify/assert"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAHistoryFollowsAPodThroughItsNamesAndNoOther(t *testing.T) {
	var all []PodMigration
	for i, move := range [][3]string{{"a", "b", "Succeeded"}, {"x", "y", "Succeeded"}, {"b", "", "Failed"}, {"z", "", "Failed"}, {"b", "c", "Succeeded"}} {
		all = append(all, PodMigration{
			ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.Unix(int64(i), 0)},
			Spec:       PodMigrationSpec{PodName: move[0]}, Status: PodMigrationStatus{TargetPod: move[1], Phase: Phase(move[2])},
		})
	}
	for _, name := range []string{"a", "b", "c"} {
		assert.Equal(t, []PodMigration{all[0], all[2], all[4]}, History(all, name), name)
	}
	assert.Equal(t, &all[4], Departure(all, "a"))
	assert.Nil(t, Departure(all, "c"))
	assert.Nil(t, Departure(all, "z"))
}

func TestOnlyTheValueTrueCancels(t *testing.T) {
	for value, cancels := range map[string]bool{"true": true, "false": false, "": false} {
		meta := metav1.ObjectMeta{Annotations: map[string]string{AnnotationCancel: value}}
		assert.Equal(t, cancels, (&PodMigration{ObjectMeta: meta}).Cancelled(), value)
		assert.Equal(t, cancels, (&NodeDrain{ObjectMeta: meta}).Cancelled(), value)
	}
}
