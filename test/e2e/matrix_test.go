package e2e

import (
	"testing"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestASampleOfTheFaultMatrix(t *testing.T) {
	AllowHolds(t)
	AgentDies(Node1).Strike(t, []Point{AtRestore, AtBothHeld}, v1alpha1.EngineRunc)
}
