package main

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// reportConnections returns Markdown like report's, and the verdicts that it ends with.
func reportConnections(measured map[int][]carried) (string, []verdict) {
	var rows [][]string
	var verdicts []verdict
	for _, count := range slices.Sorted(maps.Keys(measured)) {
		var stalls, frozen, excess []float64
		var rates throughput
		lost := 0
		for _, c := range measured[count] {
			lost += c.lost
			stalls, frozen, excess = append(stalls, millis(c.stall)), append(frozen, millis(c.frozen)), append(excess, millis(c.stall-c.frozen))
			rates.kept, rates.fresh = append(rates.kept, c.rates.kept...), append(rates.fresh, c.rates.fresh...)
		}
		rows = append(rows, []string{fmt.Sprint(count), fmt.Sprint(len(stalls)), fmt.Sprint(lost), spreadOver(stalls).String(), spreadOver(frozen).String(), spreadOver(excess).String()})
		verdicts = append(verdicts, verdict{fmt.Sprintf("None of %d is lost", count), fmt.Sprintf("%d lost", lost), lost == 0})
		if count != 1 {
			continue
		}
		worst := spreadOver(excess).most
		verdicts = append(verdicts, verdict{
			target:   fmt.Sprintf("One connection stalls at most %d ms longer than `frozenMilliseconds`", stallTolerance.Milliseconds()),
			measured: fmt.Sprintf("%.0f ms at worst", worst),
			met:      worst <= millis(stallTolerance),
		}, rates.verdict(fmt.Sprintf("A kept connection has at least %.0f%% of a fresh one's throughput", 100*targetRateShare)))
	}
	text := table([]string{"Connections", "Moves", "Lost", "Worst stall, ms", "`frozenMilliseconds`", "Difference, ms"}, rows)
	return text, verdicts
}

func millis(d time.Duration) float64 { return d.Seconds() * 1000 }
