package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/dustin/go-humanize"

	"drover.dev/drover/api/v1alpha1"
)

// Progress prints how a migration goes. On a terminal each phase has one line,
// redrawn in place; elsewhere each change has its own.
type Progress struct {
	Out io.Writer
	// Width is the terminal's, or 0 if Out is none.
	Width int

	phase v1alpha1.Phase
	last  string
	// open means that the cursor is at the end of a line that may be redrawn.
	open bool
}

func (p *Progress) show(status *v1alpha1.PodMigrationStatus) {
	text := fmt.Sprintf("%-11s%s", status.Phase, detail(status))
	if text == p.last {
		return
	}
	p.last = text
	if p.Width == 0 {
		p.line(text)
		return
	}
	if status.Phase != p.phase {
		p.settle()
	}
	_, _ = fmt.Fprintf(p.Out, "\r\x1b[K%s", clip(strings.ReplaceAll(text, "\n", " "), p.Width))
	p.phase, p.open = status.Phase, true
}

func detail(status *v1alpha1.PodMigrationStatus) string {
	if report := status.CurrentSource(); status.Phase == v1alpha1.PhaseCopying && report.SentBytes > 0 && status.Snapshot != "" {
		return fmt.Sprintf("%s read and %s uploaded, of about %s", humanize.IBytes(uint64(report.SentBytes-report.UploadedBytes)),
			humanize.IBytes(uint64(report.UploadedBytes)), humanize.IBytes(uint64(report.StagedBytes())))
	} else if status.Phase == v1alpha1.PhaseCopying && report.SentBytes > 0 {
		text := fmt.Sprintf("%s sent to %s, of about %s; pre-copy rounds done: %d",
			humanize.IBytes(uint64(report.SentBytes)), status.TargetNode, humanize.IBytes(uint64(report.MemoryBytes+report.FileBytes)), report.Rounds)
		if report.Resumptions > 0 {
			text += fmt.Sprintf("; resumptions: %d", report.Resumptions)
		}
		return text
	}
	// Why the move is not live is printed once, at the end.
	if len(status.Problems) > 0 {
		return printable(strings.TrimPrefix(status.Message, status.Problems[0].Explain()+" "))
	}
	return printable(status.Message)
}

// settle ends the line that is being redrawn.
func (p *Progress) settle() {
	if p.open {
		p.open = false
		p.line("")
	}
}

// line drops a write error: a closed pipe is no reason to stop following.
func (p *Progress) line(text string) { _, _ = fmt.Fprintln(p.Out, text) }
