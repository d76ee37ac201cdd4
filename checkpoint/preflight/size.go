package preflight

import (
	"bytes"
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/procfs"

	"drover.dev/drover/checkpoint"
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
		proc, _ := procfs.NewProc(pid)
		stat, _ := proc.Stat()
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
