package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"
)

// The results replace what a document has between these two lines.
const (
	beginMarker = "<!-- begin results: written by make bench -->\n"
	endMarker   = "<!-- end results -->\n"
)

// report returns Markdown that also reads well in a terminal.
func report(measured results) string {
	var rows [][]string
	for _, t := range measured.trials() {
		samples, frozen, load, heap := measured[t], "", "", ""
		if t.tool == drover {
			frozen, load, heap = spreadOf(samples, frozenMillis).String(), spreadOf(samples, loadMillis).String(), spreadOf(samples, heapMiB).String()
		}
		rows = append(rows, []string{t.String(), string(t.tool), fmt.Sprint(len(samples)), spreadOf(samples, pauseMillis).String(), frozen,
			spreadOf(samples, wholeMillis).String(), spreadOf(samples, recoveryPercent).String(), load, heap})
	}
	text := "Each figure is the median, with the range in brackets.\n\n" + table([]string{"Redis", "Tool", "Moves", "Client's pause, ms",
		"`frozenMilliseconds`", "Whole move, ms", "Write rate after, %", "Memory loaded in, ms", "Agent heap, MiB"}, rows)
	return text + "\n![The pause against size](" + plotFile + ")\n" + stepTable(measured)
}

// stepTable gives the median of each step that the PodMigrations reported.
func stepTable(measured results) string {
	var header []string
	var rows [][]string
	for _, t := range measured.trials() {
		first := measured[t][0].report
		if len(first.Steps) == 0 {
			continue
		}
		predicted := spreadOf(measured[t], func(s sample) float64 { return float64(s.report.PredictedMilliseconds) })
		names := []string{"Drover's pause, ms", "Tracking", "Predicted"}
		row := []string{t.String(), string(first.Tracking), fmt.Sprintf("%.0f", predicted.median)}
		for i, step := range first.Steps {
			took := spreadOf(measured[t], func(s sample) float64 { return float64(s.report.Steps[i].Microseconds) / 1000 })
			names, row = append(names, step.Name), append(row, fmt.Sprintf("%.0f", took.median))
		}
		// A sequential move reports no commit.
		if len(names) > len(header) {
			header = names
		}
		rows = append(rows, append(row, make([]string, len(header)-len(row))...))
	}
	if len(rows) == 0 {
		return ""
	}
	return "\n" + table(header, rows)
}

// verdictTable is for the terminal. The manual has the figures alone.
func verdictTable(verdicts []verdict) string {
	var rows [][]string
	for _, v := range verdicts {
		outcome := "MISSED"
		if v.met {
			outcome = "met"
		}
		rows = append(rows, []string{v.target, v.measured, outcome})
	}
	return table([]string{"Target", "Measured", "Outcome"}, rows)
}

func table(header []string, rows [][]string) string {
	var text strings.Builder
	out := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	for _, row := range slices.Concat([][]string{header, slices.Repeat([]string{"---"}, len(header))}, rows) {
		fmt.Fprintf(out, "| %s\t|\n", strings.Join(row, "\t| "))
	}
	_ = out.Flush() // A strings.Builder never fails.
	return text.String()
}

func describeMachine() string {
	// Neither call fails when given a valid pointer.
	var kernel unix.Utsname
	var system unix.Sysinfo_t
	_, _ = unix.Uname(&kernel), unix.Sysinfo(&system)
	release, _, _ := strings.Cut(unix.ByteSliceToString(kernel.Release[:]), "-")
	return fmt.Sprintf("Measured on %s with %d %s cores, %.0f GiB of memory and Linux %s.\n", time.Now().Format(time.DateOnly),
		runtime.NumCPU(), runtime.GOARCH, float64(system.Totalram)*float64(system.Unit)/(1<<30), release)
}

func updateDocument(path, results string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(content), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return fmt.Errorf("%s has no place for results: it needs the lines %q and %q", path, beginMarker, endMarker)
	}
	return os.WriteFile(path, []byte(before+beginMarker+results+endMarker+after), 0o644)
}
