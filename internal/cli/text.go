package cli

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/dustin/go-humanize"
)

// printable keeps text that came from a pod, such as a hook's answer, from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r != '\n' && unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// clip cuts a line to the terminal's width, since one that wrapped could not be redrawn.
func clip(line string, width int) string {
	runes := []rune(line)
	return string(runes[:min(len(runes), width-1)])
}

// row joins a table's cells, with a dash for each that is empty.
func row(cells ...string) string {
	for i, cell := range cells {
		cells[i] = cmp.Or(cell, "-")
	}
	return strings.Join(cells, "\t")
}

// aligned lays rows out as a table.
func aligned(rows ...string) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(rows, "\n"))
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
