package observed

import (
	"k8s.io/apimachinery/pkg/api/equality"

	"drover.dev/drover/api/v1alpha1"
)

// Unasked returns why the pod is to have no such standby, if that is so.
func (f *Facts) Unasked() *v1alpha1.Problem {
	mode, err := v1alpha1.StandbyOf(f.Policy.Govern(f.Source))
	if err != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationStandby, err)
	} else if mode != f.Migration.Spec.Standby || f.Migration.Name != v1alpha1.StandbyName(f.Source) || !equality.Semantic.DeepEqual(f.Policy, f.Status.Policy) {
		return Dismissalf("Pod %s or its policy no longer asks for this standby", f.Source.Name)
	}
	return nil
}

// Dismissalf words why a standby is no longer wanted.
func Dismissalf(format string, args ...any) *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonStandbyDismissed, format, args...)
}

// Calls reports whether m wants the standby to go on now. m may be nil.
func Calls(m, standby *v1alpha1.PodMigration) bool {
	return m != nil && m.Status.Delegates() && m.Status.Standby == standby.Name && m.Status.Phase != v1alpha1.PhaseQueued && m.Status.Ledger.Standby.Withdrawal == nil
}
