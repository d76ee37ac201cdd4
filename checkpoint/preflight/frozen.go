package preflight

import (
	"fmt"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
)

// InspectFrozen looks once more for what CRIU drops without a word, since the pod has run on after the last
// inspection. Call it once the images are complete: until then the processes hold things of CRIU's. It stops no
// thread, so it can run beside the rest of the pause.
func (f *Findings) InspectFrozen(pod checkpoint.Pod) error {
	common, err := newCommons(f, pod)
	if err != nil {
		return err
	}
	common.frozen = true
	for _, of := range pod.Containers {
		if err := common.inspectFrozenContainer(of); err != nil {
			return fmt.Errorf("inspect container %s: %w", of.Name, err)
		}
	}
	if err := common.inspectMappedLocks(); err != nil {
		return err
	}
	return f.inspectIPC(pod)
}

func (f *commons) inspectFrozenContainer(of checkpoint.Container) error {
	c, pids, err := f.openContainer(of)
	if err != nil {
		return err
	}
	for _, pid := range pids {
		p, _, err := c.openProcess(pid)
		if err == nil {
			err = inspectEach(p, c.inspectThreads, c.inspectKinship, c.inspectLabel, c.inspectMappingFlags, c.inspectHoldings)
		}
		if err != nil && !proc.Gone(err) {
			return err
		}
	}
	c.inspectFeatures()
	return nil
}
