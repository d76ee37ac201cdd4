package v1alpha1

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"drover.dev/drover/internal/errclass"
)

// Problem is a named cause. As an error it travels from where it was found to
// the status.
type Problem struct {
	Reason Reason `json:"reason"`
	// Message gives the particulars; the reason's Advice says what to do.
	// +optional
	Message string `json:"message,omitempty"`
}

// Problemf returns a Problem with a formatted message, cut to 4 KiB.
func Problemf(reason Reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: errclass.Class(reason).Errorf(format, args...).Message}
}

// ProblemOf returns the Problem or the classed error that err wraps, or else err under the given reason.
func ProblemOf(err error, otherwise Reason) *Problem {
	classed := errclass.Of(err, errclass.Class(otherwise))
	return Problemf(Reason(classed.Class), "%s", classed.Message)
}

// Classed returns the problem as the layers below the API know it.
func (p *Problem) Classed() *errclass.Error {
	return &errclass.Error{Class: errclass.Class(p.Reason), Message: p.Message}
}

func (p *Problem) Unwrap() error { return p.Classed() }

func (p *Problem) Error() string { return string(p.Reason) + ": " + p.Message }

// Explain returns the cause followed by what to do about it.
func (p *Problem) Explain() string {
	return strings.TrimSpace(p.Sentence() + " " + p.Reason.Info().Advice)
}

// Sentence returns the message as one. A first word that is no plain one, such as a path or a field, keeps its case.
func (p *Problem) Sentence() string {
	text := strings.TrimRight(cmp.Or(p.Message, p.Reason.Info().Meaning), ". \n")
	if word, _, _ := strings.Cut(text, " "); word != "" && strings.Trim(word, "abcdefghijklmnopqrstuvwxyz',") == "" && !slices.Contains(lowerCaseNames, word) {
		text = strings.ToUpper(text[:1]) + text[1:]
	}
	return text + "."
}

var lowerCaseNames = []string{"containerd", "runc"}

// ContainerEnd says how a container ended, from the exit code and the reason that its runtime gives.
func ContainerEnd(name string, exitCode int32, reason string) string {
	const signalled, lastSignal = 128, 64
	switch signal := exitCode - signalled; {
	case reason == "OOMKilled":
		return fmt.Sprintf("container %s ran out of memory (OOMKilled, exit code %d)", name, exitCode)
	case signal > 0 && signal <= lastSignal:
		return fmt.Sprintf("container %s ended with exit code %d, that of signal %d (%s)", name, exitCode, signal, syscall.Signal(signal))
	}
	return fmt.Sprintf("container %s ended with exit code %d", name, exitCode)
}
