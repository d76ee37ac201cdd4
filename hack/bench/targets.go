package main

import (
	"fmt"
	"slices"
	"time"
)

// The targets hold for a Redis that is nearly empty, or has one of these sizes in MiB.
const (
	targetSize = 1024
	largeSize  = 4096
	stockSize  = 512
)

const (
	targetHeapMiB    = 200
	targetLinkUse    = 0.9
	targetStartCost  = 1.1
	predictionFactor = 1.5
	frozenTolerance  = 20 * time.Millisecond
)

var base = trial{0, drover, plain}

// ratios are the targets that hold one trial's median against another's.
var ratios = []struct {
	target      string
	ours, other trial
	figure      func(sample) float64
	atMost      float64
}{
	{"Nearly empty: at most 1/10 of Podman's pause", base, trial{0, podman, plain}, pauseMillis, 1. / 10},
	{"1 GiB: at most 1.25 times the nearly empty one", trial{targetSize, drover, plain}, base, pauseMillis, 1.25},
	{"4 GiB: at most 1.5 times", trial{largeSize, drover, plain}, base, pauseMillis, 1.5},
	{"A CPU limit of 100m: at most twice", trial{0, drover, limitedCPU}, base, pauseMillis, 2},
	{"Busy nodes, Burstable: at most 3 times", trial{0, drover, busyBurstable}, base, pauseMillis, 3},
	{"Busy nodes, BestEffort: at most 3 times", trial{0, drover, busyBestEffort}, base, pauseMillis, 3},
	{"A kept name: at most 3 times", trial{0, drover, keptName}, base, pauseMillis, 3},
	{"The stock runtime, 512 MiB: at most 5 times", trial{stockSize, drover, stockRuntime}, base, pauseMillis, 5},
	{"1 GiB in a BGSAVE: at most 6 times", trial{targetSize, drover, saving}, base, pauseMillis, 6},
	{"The whole move, nearly empty: at most twice Podman's", base, trial{0, podman, plain}, wholeMillis, 2},
	{"1 GiB: at most 1/25 of Podman's", trial{targetSize, drover, plain}, trial{targetSize, podman, plain}, pauseMillis, 1. / 25},
	{"1 GiB: at most half of Podman's for the nearly empty one", trial{targetSize, drover, plain}, trial{0, podman, plain}, pauseMillis, 1. / 2},
	{"4 GiB: at most 1/40 of Podman's", trial{largeSize, drover, plain}, trial{largeSize, podman, plain}, pauseMillis, 1. / 40},
	{"4 GiB: no more than Podman's for the nearly empty one", trial{largeSize, drover, plain}, trial{0, podman, plain}, pauseMillis, 1},
	{"1 GiB over 1 Gbit/s: at most twice the pause on an unlimited link", trial{targetSize, drover, slowLink}, trial{targetSize, drover, plain}, pauseMillis, 2},
	{"Four containers: at most 3 times one", trial{0, drover, fourContainers}, base, pauseMillis, 3},
	{"The whole move at 1 GiB: no longer than Podman's", trial{targetSize, drover, plain}, trial{targetSize, podman, plain}, wholeMillis, 1},
}

type verdict struct {
	target, measured string
	met              bool
}

// judge returns a verdict on each target that the results bear on.
func judge(measured results) (verdicts []verdict) {
	for _, r := range ratios {
		if ours, other := measured[r.ours], measured[r.other]; len(ours) > 0 && len(other) > 0 {
			verdicts = append(verdicts, compare(r.target, spreadOf(ours, r.figure).median, spreadOf(other, r.figure).median, "ms", r.atMost))
		}
	}
	if limited := measured[trial{targetSize, drover, slowLink}]; len(limited) > 0 {
		use := spreadOf(limited, func(s sample) float64 { return float64(s.report.LinkBytesPerSecond) / slowLinkRate }).median
		verdicts = append(verdicts, verdict{"Pre-copy fills 90% of 1 Gbit/s", fmt.Sprintf("%.1f%%, without headers", 100*use), use >= targetLinkUse})
	}
	var ours []sample
	honest, timed, foreseen := 0, 0, 0
	for t, samples := range measured {
		if t.tool != drover {
			continue
		}
		ours = append(ours, samples...)
		for _, s := range samples {
			if predicted, frozen := float64(s.report.PredictedMilliseconds), frozenMillis(s); max(predicted, frozen) <= predictionFactor*min(predicted, frozen) {
				foreseen++
			}
			// A starved container has long gaps of its own.
			if t.variant == busyBestEffort {
				continue
			}
			if timed++; (s.frozen - s.gap).Abs() <= max(s.gap/5, frozenTolerance) {
				honest++
			}
		}
	}
	if len(ours) == 0 {
		return verdicts
	}
	heap := spreadOf(ours, heapMiB).most
	return append(verdicts, verdict{
		target:   "`frozenMilliseconds` is within 20% or 20 ms of the container's own gap",
		measured: fmt.Sprintf("in %d of %d moves", honest, timed),
		met:      honest == timed,
	}, verdict{
		target:   fmt.Sprintf("Nine pauses of ten are predicted within a factor of %.1f", predictionFactor),
		measured: fmt.Sprintf("%d of %d", foreseen, len(ours)),
		met:      10*foreseen >= 9*len(ours),
	}, verdict{
		target:   fmt.Sprintf("Neither agent's heap passes %d MiB", targetHeapMiB),
		measured: fmt.Sprintf("%.0f MiB at most", heap),
		met:      heap <= targetHeapMiB,
	})
}

func judgeStarts(s starts) []verdict {
	if len(s.drover) == 0 {
		return nil
	}
	return []verdict{
		compare("A pod that never moves starts at most 10% slower than on runc", spreadOf(s.drover, startMillis).median, spreadOf(s.runc, startMillis).median, "ms", targetStartCost),
		compare("Its shim has at most 10% more memory", spreadOf(s.drover, shimKiB).median, spreadOf(s.runc, shimKiB).median, "KiB", targetStartCost),
	}
}

func compare(target string, ours, other float64, unit string, atMost float64) verdict {
	ratio := fmt.Sprintf("%.2f times", ours/other)
	if atMost < 1 {
		ratio = fmt.Sprintf("1/%.1f", other/ours)
	}
	return verdict{target, fmt.Sprintf("%s: %.0f against %.0f %s", ratio, ours, other, unit), ours/other <= atMost}
}

func wholeMillis(s sample) float64     { return s.whole.Seconds() * 1000 }
func loadMillis(s sample) float64      { return s.load.Seconds() * 1000 }
func recoveryPercent(s sample) float64 { return s.recovery * 100 }
func pauseMillis(s sample) float64     { return s.pause.Seconds() * 1000 }
func frozenMillis(s sample) float64    { return s.frozen.Seconds() * 1000 }
func heapMiB(s sample) float64         { return s.heap / (1 << 20) }

type spread struct{ least, median, most float64 }

// spreadOf sums up one figure of at least one sample.
func spreadOf[S any](samples []S, figure func(S) float64) spread {
	var values []float64
	for _, s := range samples {
		values = append(values, figure(s))
	}
	return spreadOver(values)
}

func spreadOver(values []float64) spread {
	values = slices.Sorted(slices.Values(values))
	n := len(values)
	return spread{values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]}
}

func (s spread) String() string {
	return fmt.Sprintf("%.0f (%.0f to %.0f)", s.median, s.least, s.most)
}
