package cli

import (
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	barWidth = 20
	// lineInterval is the least time between two plain lines about one copy.
	lineInterval = 2 * time.Second
)

// Progress prints how a migration or a drain goes. On a terminal each phase has one line,
// redrawn in place; elsewhere each change has its own.
type Progress struct {
	Out io.Writer
	// Width and Height are the terminal's, or 0 if Out is none.
	Width, Height int
	// Seen has each resource that was created or followed, as it was last seen.
	Seen []client.Object

	phase v1alpha1.Phase
	last  string
	// open means that the cursor is at the end of a line that may be redrawn.
	open bool
	// The rate counts from the first report of a copy, which had firstSent.
	copyBegan, printedAt time.Time
	firstSent            int64
}

func (p *Progress) created(resource string, object client.Object) {
	p.Seen = append(p.Seen, object)
	p.line(resource + ".drover.dev/" + object.GetName() + " created")
}

func (p *Progress) show(status *v1alpha1.PodMigrationStatus) {
	text := detail(status)
	if report := status.CurrentSource(); status.Phase != v1alpha1.PhaseCopying || report.SentBytes == 0 {
		p.copyBegan = time.Time{}
	} else if p.Width == 0 && !p.copyBegan.IsZero() && time.Since(p.printedAt) < lineInterval {
		return
	} else {
		text = p.copying(status)
	}
	text = fmt.Sprintf("%-11s%s", status.Phase, text)
	if text == p.last {
		return
	}
	p.last, p.printedAt = text, time.Now()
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

// copying has a bar on a terminal. Once all has been sent, rounds follow what the pod changes meanwhile.
func (p *Progress) copying(status *v1alpha1.PodMigrationStatus) string {
	report := status.CurrentSource()
	sent, total, where := report.SentBytes-report.UploadedBytes, max(report.StagedBytes(), 1), "sent to "+status.TargetNode
	if status.Snapshot != "" {
		where = "read and " + size(report.UploadedBytes) + " uploaded,"
	}
	if p.copyBegan.IsZero() {
		p.copyBegan, p.firstSent = time.Now(), sent
	}
	text := fmt.Sprintf("%s %s of about %s", size(sent), where, size(total))
	if elapsed := time.Since(p.copyBegan).Seconds(); sent > p.firstSent {
		rate := float64(sent-p.firstSent) / elapsed
		if text += fmt.Sprintf(", %s/s", size(int64(rate))); report.Rounds == 0 && sent < total {
			text += fmt.Sprintf(", %s left", time.Duration(math.Ceil(float64(total-sent)/rate))*time.Second)
		}
	}
	if report.Rounds > 0 {
		sent, text = total, text+fmt.Sprintf("; pre-copy rounds done: %d", report.Rounds)
	}
	if report.Resumptions > 0 {
		text += fmt.Sprintf("; resumptions: %d", report.Resumptions)
	}
	if p.Width > 0 {
		cells := int64(min(barWidth, p.Width/8))
		text = fmt.Sprintf("[%-*s] %s", cells, strings.Repeat("=", int(min(max(sent, 0), total)*cells/total)), text)
	}
	return text
}

func detail(status *v1alpha1.PodMigrationStatus) string {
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
