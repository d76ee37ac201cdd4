package preflight

import (
	"bytes"
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/internal/errclass"
)

// The most that a pod may have. Each takes time inside the pause, and memory of the agent's.
const (
	maxProcesses          = 4000
	maxThreads            = 30_000
	maxMappings           = 1_000_000
	maxMappingsOfAProcess = 262_144
)

// processExcess names a limit that the pod passes, or returns "". It only counts, and stops at the limit.
// What has ended counts as nothing.
func processExcess(pod checkpoint.Pod) string {
	var pids []int
	for _, c := range pod.Containers {
		own, _ := c.Pids()
		pids = append(pids, own...)
	}
	excess := func(holder string, limit int64, of string) string {
		return fmt.Sprintf("%s has more than %s %s", holder, humanize.Comma(limit), of)
	}
	if len(pids) > maxProcesses {
		return excess("the pod", maxProcesses, "processes")
	}
	var threads, mappings int
	buf := make([]byte, 64<<10)
	for _, pid := range pids {
		stat, _ := proc.StatOf(pid)
		own := countLines(fmt.Sprintf("/proc/%d/maps", pid), maxMappingsOfAProcess, buf)
		switch threads, mappings = threads+stat.NumThreads, mappings+own; {
		case threads > maxThreads:
			return excess("the pod", maxThreads, "threads")
		case own > maxMappingsOfAProcess:
			return excess(fmt.Sprintf("%q", stat.Comm), maxMappingsOfAProcess, "memory mappings")
		case mappings > maxMappings:
			return excess("the pod", maxMappings, "memory mappings")
		}
	}
	return ""
}

// countLines stops soon after limit.
func countLines(path string, limit int, buf []byte) (lines int) {
	file, err := os.Open(path)
	if err != nil {
		return 0
	}
	defer func() { _ = file.Close() }()
	for err == nil && lines <= limit {
		var n int
		n, err = io.ReadFull(file, buf)
		lines += bytes.Count(buf[:n], []byte{'\n'})
	}
	return lines
}

// inspectLimit finds a container that would not fit once the pages that cannot
// stay shared are copied.
func (c *container) inspectLimit() {
	limit := freezer.MemoryLimit(c.initPid)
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

// measureMemory counts once what processes share.
func (c *container) measureMemory() {
	for _, p := range c.processes {
		c.MemoryBytes += p.anonymousBytes + p.ownSharedBytes()
		if !c.stock {
			c.MemoryBytes -= c.inheritedBytes(p)
		}
	}
}

// ownSharedBytes is the process's part of the shared memory that it has touched.
func (p process) ownSharedBytes() int64 {
	if !p.sharesMemory {
		return 0
	}
	text, _ := proc.Read(p.PID, "smaps_rollup")
	return int64(proc.Status(text).Bytes("Pss_Shmem"))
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
