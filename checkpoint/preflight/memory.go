package preflight

import (
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/internal/errclass"
)

// inspectLimit finds a container that would not fit once the pages that cannot
// stay shared are copied.
func (c *container) inspectLimit(spec *specs.Spec) {
	resources := spec.Linux.Resources
	if resources == nil || resources.Memory == nil || resources.Memory.Limit == nil || *resources.Memory.Limit <= 0 {
		return
	}
	limit := *resources.Memory.Limit
	var needed int64
	for _, p := range c.processes {
		needed += p.anonymousBytes
	}
	// CRIU alone shares only mappings whose bounds have not changed since the fork.
	for _, p := range c.processes {
		if needed > limit && !c.stock {
			needed -= c.inheritedBytes(p)
		}
	}
	if needed > limit {
		c.Add(errclass.MemoryLimit, "container %s would need %d MiB, and its limit is %d MiB", c.name, needed>>20, limit>>20)
	}
}

// inheritedBytes estimates how much of a process's memory a restore lets it share
// with its parent, which must run the same program and have as much itself.
func (c *container) inheritedBytes(p process) int64 {
	parent, known := c.processes[p.stat.PPID]
	if !known {
		return 0
	}
	own, ownErr := os.Stat(p.path("exe"))
	parents, parentsErr := os.Stat(parent.path("exe"))
	use, useErr := p.ProcSMapsRollup()
	if ownErr != nil || parentsErr != nil || useErr != nil || !os.SameFile(own, parents) {
		return 0
	}
	return min(max(p.anonymousBytes-int64(use.PrivateDirty), 0), parent.anonymousBytes)
}
