package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// plotFile lies beside the document.
const plotFile = "pause.svg"

// plot draws each tool's median pause and its range against size, with the pause on a logarithmic scale.
func plot(measured results) string {
	const left, right, top, bottom = 70.0, 560.0, 20.0, 280.0
	trials := slices.DeleteFunc(measured.trials(), func(t trial) bool { return t.variant != plain })
	largest, lowest, highest := 1.0, math.Inf(1), math.Inf(-1)
	for _, t := range trials {
		pause := spreadOf(measured[t], pauseMillis)
		largest = max(largest, float64(t.mebibytes))
		lowest, highest = min(lowest, math.Floor(math.Log10(pause.least))), max(highest, math.Floor(math.Log10(pause.most))+1)
	}
	x := func(t trial) float64 { return left + (right-left)*float64(t.mebibytes)/largest }
	y := func(millis float64) float64 {
		return bottom - (bottom-top)*(math.Log10(millis)-lowest)/(highest-lowest)
	}

	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" width="640" font-family="sans-serif" font-size="13">`)
	draw(`<rect width="640" height="330" fill="white"/>`)
	for decade := lowest; decade <= highest; decade++ {
		millis := math.Pow(10, decade)
		draw(`<path d="M%.0f %.1fH%.0f" stroke="#ddd"/>`, left, y(millis), right)
		draw(`<text x="%.0f" y="%.1f" text-anchor="end">%g s</text>`, left-8, y(millis)+4, millis/1000)
	}
	for i, name := range []tool{drover, podman} {
		colour := []string{"#0072b2", "#d55e00"}[i]
		var points []string
		var end float64
		for _, t := range trials {
			if t.tool != name {
				continue
			}
			pause := spreadOf(measured[t], pauseMillis)
			end, points = y(pause.median), append(points, fmt.Sprintf("%.1f,%.1f", x(t), y(pause.median)))
			draw(`<path d="M%.1f %.1fV%.1f" stroke="%s"/>`, x(t), y(pause.least), y(pause.most), colour)
			draw(`<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>`, x(t), end, colour)
			draw(`<text x="%.1f" y="%.0f" text-anchor="middle">%d</text>`, x(t), bottom+18, t.mebibytes)
		}
		if len(points) > 0 {
			draw(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(points, " "), colour)
			draw(`<text x="%.0f" y="%.1f" fill="%s">%s</text>`, right+10, end+4, colour, name)
		}
	}
	draw(`<text x="%.0f" y="%.0f" text-anchor="middle">The client's pause, by MiB of data in Redis</text>`, (left+right)/2, bottom+40)
	draw(`</svg>`)
	return svg.String()
}
