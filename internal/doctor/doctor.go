// Package doctor is the report of `drover-agent doctor` and `kubectl drover doctor`.
package doctor

import (
	"fmt"
	"io"
	"strings"
	"unicode"
)

// Report prints each finding as it is made.
type Report struct {
	Out io.Writer `json:"-"`
	// Quiet leaves out the checks that passed.
	Quiet bool `json:"-"`
	// Findings has those that were printed.
	Findings []Finding `json:"findings"`
	failures int
}

// Finding is the result of one check.
type Finding struct {
	// Level is ok, warn or FAIL.
	Level   string `json:"level"`
	Subject string `json:"subject"`
	Finding string `json:"finding"`
	Fix     string `json:"fix,omitempty"`
}

// OK notes a check that passed.
func (r *Report) OK(subject, format string, args ...any) {
	if !r.Quiet {
		r.print("ok", subject, fmt.Sprintf(format, args...), "")
	}
}

// Warn notes something that narrows what Drover can do.
func (r *Report) Warn(subject, finding, fix string) { r.print("warn", subject, finding, fix) }

// Fail notes something that keeps Drover from working.
func (r *Report) Fail(subject, finding, fix string) {
	r.failures++
	r.print("FAIL", subject, finding, fix)
}

// Check fails with err, or else notes what is well. It reports whether the check passed.
func (r *Report) Check(subject string, err error, well, fix string) bool {
	if err != nil {
		r.Fail(subject, err.Error(), fix)
	} else {
		r.OK(subject, "%s", well)
	}
	return err == nil
}

// Err returns an error if any check failed.
func (r *Report) Err() error {
	if r.failures == 0 {
		return nil
	}
	return fmt.Errorf("%d of the checks failed", r.failures)
}

func (r *Report) print(level, subject, finding, fix string) {
	// A finding may quote what another machine published.
	finding = strings.Join(strings.FieldsFunc(finding, unicode.IsControl), " ")
	r.Findings = append(r.Findings, Finding{level, subject, finding, fix})
	_, _ = fmt.Fprintf(r.Out, "%-5s %s: %s\n", level, subject, finding)
	if fix != "" {
		_, _ = fmt.Fprintf(r.Out, "      Fix: %s\n", fix)
	}
}
