package node

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/kubelet-plugin/budget"
)

// What is kept above a threshold of a disk, for writes under way and for the node's other pods.
const (
	marginBytes  = 256 << 20
	marginInodes = 10_000
)

const imageFSTimeout = 2 * time.Second

// Gauge measures what a node has above the thresholds at which its kubelet evicts pods.
type Gauge struct {
	kubelet    Kubelet
	runtime    *Runtime
	stagingDir string

	mu         sync.Mutex
	thresholds thresholds
	imageDir   string
}

// NewGauge goes by the kubelet's defaults until Refresh has worked.
func NewGauge(kubelet Kubelet, runtime *Runtime, stagingDir string) *Gauge {
	return &Gauge{kubelet: kubelet, runtime: runtime, stagingDir: stagingDir, thresholds: defaultThresholds(), imageDir: kubelet.Root}
}

// Refresh reads the kubelet's thresholds, and asks where the images are. What it cannot learn stays as it was.
func (g *Gauge) Refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, imageFSTimeout)
	defer cancel()
	read, readErr := g.kubelet.thresholds()
	images, askErr := g.runtime.images.ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	g.mu.Lock()
	defer g.mu.Unlock()
	if readErr == nil {
		g.thresholds = read
	}
	if all := images.GetImageFilesystems(); len(all) > 0 {
		g.imageDir = all[0].GetFsId().GetMountpoint()
	}
	return errors.Join(readErr, askErr)
}

func (g *Gauge) known() (t thresholds, imageDir string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.thresholds, g.imageDir
}

// Disks implements budget.Gauge.
func (g *Gauge) Disks() (budget.Disks, error) {
	t, imageDir := g.known()
	staging, stagingErr := measureDisk(g.stagingDir)
	own, ownErr := measureDisk(g.kubelet.Root)
	images, imagesErr := measureDisk(imageDir)
	// One disk may have several of these roles.
	spare := func(d disk) budget.Disk {
		var bytes, inodes int64
		if d.device == own.device {
			bytes, inodes = t.floor(nodeBytes, d.bytes), t.floor(nodeInodes, d.inodes)
		}
		if d.device == images.device {
			bytes, inodes = max(bytes, t.floor(imageBytes, d.bytes)), max(inodes, t.floor(imageInodes, d.inodes))
		}
		left := budget.Disk{Device: d.device, Bytes: above(d.freeBytes, bytes, marginBytes), Inodes: above(d.freeInodes, inodes, marginInodes)}
		if d.inodes == 0 { // It makes them as needed.
			left.Inodes = math.MaxInt64
		}
		return left
	}
	return budget.Disks{Staging: spare(staging), Volumes: spare(own), Roots: spare(images)}, errors.Join(stagingErr, ownErr, imagesErr)
}

func above(free, floor, margin int64) int64 {
	if floor == 0 {
		return free
	}
	return free - floor - margin
}

// Memory implements budget.Gauge.
func (g *Gauge) Memory() (int64, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return 0, err
	}
	t, _ := g.known()
	return int64(*memory.MemAvailableBytes) - t.floor(memoryAvailable, int64(*memory.MemTotalBytes)), nil
}

type disk struct {
	device                               uint64
	bytes, freeBytes, inodes, freeInodes int64
}

func measureDisk(dir string) (disk, error) {
	var system unix.Statfs_t
	var folder unix.Stat_t
	if err := errors.Join(unix.Statfs(dir, &system), unix.Stat(dir, &folder)); err != nil {
		return disk{}, fmt.Errorf("measure %s: %w", dir, err)
	}
	return disk{folder.Dev, int64(system.Blocks) * system.Frsize, int64(system.Bavail) * system.Frsize, int64(system.Files), int64(system.Ffree)}, nil
}
