package main

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"drover.dev/drover/hack/lab/cluster"
)

// process is one of a node's.
type process struct {
	procfs.Proc
	node *cluster.Machine
}

func open(node *cluster.Machine, pid int) (process, error) {
	proc, err := procfs.NewFS(node.Path("/proc"))
	if err != nil {
		return process{}, err
	}
	p, err := proc.Proc(pid)
	return process{p, node}, err
}

func findController(ctx context.Context, lab *cluster.Lab) (process, error) {
	for _, node := range lab.Nodes {
		found, _ := node.Run(ctx, "pgrep", "-f", "^/drover-controller") // It fails if there is none.
		if pid, err := strconv.Atoi(strings.TrimSpace(found)); err == nil {
			return open(node, pid)
		}
	}
	return process{}, errors.New("no node runs the controller")
}

// peakMiB is the most resident memory that it has had.
func (p process) peakMiB() (float64, error) {
	status, err := p.NewStatus()
	return float64(status.VmHWM) / (1 << 20), err
}

// receivedBytes counts all that has reached its pod.
func (p process) receivedBytes() (uint64, error) {
	links, err := p.NetDev()
	return links["eth0"].RxBytes, err
}
