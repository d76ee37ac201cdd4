package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// The simulation relies on these rules.
func TestAFinalReportIsNotTakenBack(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	m := s.AwaitPhase(s.Begin(Spec{PodName: "absent", DryRun: true}), v1alpha1.PhaseFailed)
	report := func(side, value string) error {
		patch := `[{"op":"add","path":"/status/` + side + `","value":` + value + `}]`
		return API.Status().Patch(t.Context(), m.DeepCopy(), client.RawPatch(types.JSONPatchType, []byte(patch)))
	}
	for side, states := range map[string][2]string{"source": {"Copying", "Undone"}, "target": {"Parked", "Resumed"}} {
		early, final := `"state":"`+states[0]+`"`, `"state":"`+states[1]+`"`
		require.NoError(t, report(side, `{"attempt":1,`+early+`}`))
		require.NoError(t, report(side, `{"attempt":1,`+final+`}`))
		assert.ErrorContains(t, report(side, `{"attempt":1,`+early+`}`), "cannot be taken back")
		require.NoError(t, report(side, `{"attempt":1,"cleanedUp":true,`+final+`}`))
		assert.ErrorContains(t, report(side, `{"attempt":1,`+final+`}`), "cannot be taken back")
		assert.NoError(t, report(side, `{"attempt":2,`+early+`}`))
	}
	assert.ErrorContains(t, report("target", `{"attempt":2,"state":"AwaitingSpace"}`), "cannot be taken back")
}
