package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

type tool string

const (
	drover tool = "drover"
	podman tool = "podman"
)

// subject is a running Redis that one tool can move once.
type subject interface {
	redis() workload.Redis
	// move records in the sample what only this tool can tell.
	move(context.Context, *sample) error
	// output returns what the container has printed since it arrived, at least.
	output(context.Context) (string, error)
	remove(context.Context) error
}

var starters = map[tool]func(context.Context, *cluster.Lab, variant) (subject, error){
	drover: startDrover,
	podman: startPodman,
}

type trial struct {
	mebibytes int
	tool      tool
	variant   variant
}

func (t trial) String() string {
	text := "nearly empty"
	if t.mebibytes > 0 {
		text = fmt.Sprintf("%d MiB", t.mebibytes)
	}
	if t.variant != plain {
		text += ", " + string(t.variant)
	}
	return text
}

// sample is one move.
type sample struct {
	// pause is the client's, and gap the longest that clockgap saw.
	pause, gap time.Duration
	// frozen is what the PodMigration reported.
	frozen time.Duration
	// heap is the most bytes that either agent's heap had in use.
	heap float64
	// whole runs from the request to the tool's report of success.
	whole time.Duration
	// transit is the part of that in which Podman's archive is copied.
	transit time.Duration
	// recovery is workload.Observation's, and load the time that the target took to load the memory.
	recovery float64
	load     time.Duration
	report   v1alpha1.PauseReport
}

type results map[trial][]sample

func (r results) trials() []trial {
	return slices.SortedFunc(maps.Keys(r), func(a, b trial) int {
		return cmp.Or(cmp.Compare(a.variant, b.variant), cmp.Compare(a.mebibytes, b.mebibytes), cmp.Compare(a.tool, b.tool))
	})
}

// measure starts and fills a new Redis, and moves it. A move that loses anything is an error.
func measure(ctx context.Context, lab *cluster.Lab, t trial) (s sample, err error) {
	release, err := warmMemory(copiesHeld[t.tool] * t.mebibytes)
	if err != nil {
		return s, err
	}
	defer release()
	subject, err := starters[t.tool](ctx, lab, t.variant)
	if err != nil {
		return s, err
	}
	defer func() { err = errors.Join(err, subject.remove(context.WithoutCancel(ctx))) }()
	if err := subject.redis().Fill(ctx, t.mebibytes); err != nil {
		return s, err
	}
	if prepare := variants[t.variant].prepare; prepare != nil {
		if err := prepare(subject.redis(), ctx); err != nil {
			return s, err
		}
	}
	start := time.Now()
	seen, err := subject.redis().Watch(ctx, func(ctx context.Context) (err error) {
		if surround := variants[t.variant].surround; surround != nil {
			lift, setUpErr := surround(ctx, lab)
			if setUpErr != nil {
				return setUpErr
			}
			defer func() { err = errors.Join(err, lift()) }()
		}
		defer func(asked time.Time) { s.whole = cmp.Or(s.whole, time.Since(asked)) }(time.Now())
		return subject.move(ctx, &s)
	})
	if err != nil {
		return s, err
	}
	output, err := subject.output(ctx)
	if err != nil {
		return s, err
	}
	s.pause, s.recovery, s.gap = seen.Pause, seen.Recovery, longestGap(output, start)
	return s, seen.Check()
}

// copiesHeld is how many copies of Redis's memory a move holds at once, in processes and in files.
var copiesHeld = map[tool]int{drover: 3, podman: 4}

var errLittleMemory = errors.New("too little memory")

func requireMemory(mebibytes int) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	memory, err := proc.Meminfo()
	if err == nil && memory.MemAvailableBytes != nil && *memory.MemAvailableBytes>>20 < uint64(mebibytes) {
		return fmt.Errorf("%w: it needs %d MiB, and %d are available", errLittleMemory, mebibytes, *memory.MemAvailableBytes>>20)
	}
	return err
}

// warmMemory touches and frees as much memory as a move can need. In a virtual machine the first
// touch of a page may cost far more than copying it, which would count against the tool that copies most.
// A guest hands free blocks of 2 MiB back to its host within seconds, so a page in each is kept until release.
func warmMemory(mebibytes int) (release func(), err error) {
	const overhead, stride = 256, 1 << 20
	mebibytes += overhead
	if err := requireMemory(mebibytes + 4*overhead); err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(-1, 0, mebibytes<<20,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return nil, fmt.Errorf("warm up memory: %w", err)
	}
	release = func() { _ = unix.Munmap(memory) }
	for block := range slices.Chunk(memory, stride) {
		if err := unix.Madvise(block[unix.Getpagesize():], unix.MADV_DONTNEED); err != nil {
			release()
			return nil, fmt.Errorf("free warm memory: %w", err)
		}
	}
	return release, nil
}

// longestGap finds, among a container's output, the longest gap that clockgap saw end after start.
func longestGap(output string, start time.Time) time.Duration {
	var longest time.Duration
	for line := range strings.Lines(output) {
		var end, gap int64
		if _, err := fmt.Sscanf(line, "clockgap %d %d", &end, &gap); err == nil && end > start.UnixNano() {
			longest = max(longest, time.Duration(gap))
		}
	}
	return longest
}
