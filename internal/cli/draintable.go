package cli

import (
	"fmt"
	"io"
	"strings"

	"drover.dev/drover/api/v1alpha1"
)

// drainTable prints a drain's pods. On a terminal that has room for it the table is redrawn
// in place. Elsewhere each new outcome has a line, and the table comes at the end.
type drainTable struct {
	*Progress

	drawn   int
	printed map[string]string
}

func (t *drainTable) show(status *v1alpha1.NodeDrainStatus, dryRun bool) {
	var text strings.Builder
	if t.drawn > 0 {
		fmt.Fprintf(&text, "\x1b[%dA\x1b[J", t.drawn)
	}
	t.drawn = 0
	switch lines := tableOf(status, dryRun); {
	case status.Phase.Final():
		text.WriteString(strings.Join(lines, "\n") + "\n")
		for _, pod := range status.Pods {
			if pod.Message != "" && (pod.Reason != "" || pod.Outcome == v1alpha1.OutcomeBlocked) {
				fmt.Fprintf(&text, "\n%s/%s: %s\n", pod.Namespace, pod.Name, printable(pod.Message))
			}
		}
	case len(lines) < t.Height:
		for _, line := range lines {
			text.WriteString(clip(line, t.Width) + "\n")
		}
		t.drawn = len(lines)
	case !dryRun:
		t.writeChanges(&text, status)
	}
	_, _ = io.WriteString(t.Out, text.String()) // A closed pipe is no reason to stop following.
}

func (t *drainTable) writeChanges(text *strings.Builder, status *v1alpha1.NodeDrainStatus) {
	if t.printed == nil {
		t.printed = map[string]string{}
	}
	write := func(key, line string) {
		if t.printed[key] != line {
			t.printed[key] = line
			text.WriteString(printable(line) + "\n")
		}
	}
	if status.Phase != "" && status.Remaining == 0 {
		write("", status.Message)
	}
	for _, pod := range status.Pods {
		line := strings.TrimSpace(fmt.Sprintf("%s/%s: %s %s", pod.Namespace, pod.Name, pod.Outcome, pod.Reason))
		if pod.Outcome == v1alpha1.OutcomeBlocked {
			line += ": " + pod.Message
		}
		if pod.Outcome != v1alpha1.OutcomeWaiting {
			write(string(pod.UID), line)
		}
	}
}

func tableOf(status *v1alpha1.NodeDrainStatus, dryRun bool) []string {
	rows := "NAMESPACE\tPOD\tOUTCOME\tNODE\tPAUSE\tREASON"
	if dryRun {
		rows += "\tKUBECTL DRAIN"
	}
	for _, pod := range status.Pods {
		rows += "\n" + row(pod.Namespace, pod.Name, string(pod.Outcome), pod.TargetNode, pause(pod.FrozenMilliseconds), string(pod.Reason))
		if dryRun {
			rows += "\t" + row(string(pod.OnEviction))
		}
	}
	return strings.Split(printable(aligned(rows)+status.Message), "\n")
}
