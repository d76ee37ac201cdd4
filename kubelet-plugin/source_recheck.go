package agent

import (
	"context"
	"strings"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/preflight"
)

// recheck inspects a frozen pod beside the steps that follow its dump.
type recheck struct {
	pod     checkpoint.Pod
	target  *v1alpha1.MigrationNode
	running errgroup.Group
}

func (r *recheck) begin() {
	r.running.Go(func() error {
		var findings preflight.Findings
		if err := findings.InspectFrozen(r.pod); err != nil {
			return err
		}
		if findings.MayPass {
			// The next attempt's preflight refuses it if it lasts.
			return v1alpha1.Problemf(v1alpha1.ReasonDumpFailed, "as the pod was frozen, %s", findings.Problems[0].Message)
		}
		return objectionTo(findings, r.target)
	})
}

func (r *recheck) await(context.Context) error { return r.running.Wait() }

// objectionTo judges what has been found since the controller did.
func objectionTo(findings preflight.Findings, target *v1alpha1.MigrationNode) error {
	if len(findings.Problems) > 0 {
		return &findings.Problems[0]
	}
	if unmet := target.Status.UnmetReliances(findings.Reliances); len(unmet) > 0 {
		return v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, "node %s %s", target.Name, strings.Join(unmet, ", and "))
	}
	return nil
}
