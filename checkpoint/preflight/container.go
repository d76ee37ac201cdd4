package preflight

import (
	"errors"
	"fmt"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc"
)

// container gathers what is judged across a container's processes.
type container struct {
	*commons
	name, id   string
	spec       *specs.Spec
	initPid    int
	sharesPids bool
	namespaces []ownNamespace
	mounts     []*mountinfo.Info
	// hidden has the threads of the whole node that use a feature which /proc does not show.
	hidden map[features.Feature][]int
	// processes are those inspected so far, by pid.
	processes map[int]process
	// pipes holds the inodes of those that are open for reading.
	pipes map[uint64]bool
	// terminalAliases are the processes that have /dev/tty open.
	terminalAliases []process
}

// openContainer also returns the container's processes.
func (f *commons) openContainer(of checkpoint.Container) (c *container, pids []int, err error) {
	c = &container{commons: f, name: of.Name, id: of.Bundle.ID(), processes: map[int]process{}, pipes: map[uint64]bool{}}
	if c.initPid, err = of.Bundle.Pid(); err != nil {
		return nil, nil, err
	}
	if c.spec, err = of.Bundle.Spec(); err != nil {
		return nil, nil, err
	}
	c.sharesPids = bundle.SharesPids(c.spec)
	if pids, err = of.Pids(); err != nil {
		return nil, nil, err
	}
	return c, pids, errors.Join(c.readNamespaces(), c.findHiddenFeatures())
}

func (f *commons) inspectContainer(of checkpoint.Container) error {
	c, pids, err := f.openContainer(of)
	if err != nil {
		return err
	}
	if c.mounts, err = proc.Mounts(c.initPid); err != nil {
		return err
	}
	for _, pid := range pids {
		if err := c.inspectProcess(pid); err != nil && !proc.Gone(err) {
			return err
		}
	}
	c.inspectSessions()
	c.inspectUndumpable(of)
	c.inspectFeatures()
	c.measureMemory()
	c.inspectLimit()
	c.inspectTerminal()
	return c.inspectMounts(of)
}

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
	return common.inspectUndumped(pod)
}

// inspectUndumped judges, once all containers have been seen, what CRIU would drop or change without a word.
func (f *commons) inspectUndumped(pod checkpoint.Pod) error {
	return errors.Join(f.inspectMappedLocks(), f.inspectIPC(pod), f.inspectCreators(pod), f.inspectSignatures(pod))
}

func (f *commons) inspectFrozenContainer(of checkpoint.Container) error {
	c, pids, err := f.openContainer(of)
	if err != nil {
		return err
	}
	for _, pid := range pids {
		p, _, err := c.openProcess(pid)
		if err == nil {
			err = inspectEach(p, c.inspectParent, c.inspectThreads, c.inspectKinship, c.inspectLabel, c.inspectMappingFlags, c.inspectHoldings)
		}
		if err != nil && !proc.Gone(err) {
			return err
		}
	}
	c.inspectFeatures()
	return nil
}
