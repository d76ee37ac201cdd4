package v1alpha1

import (
	"strings"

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
	return strings.TrimSpace(strings.TrimRight(p.Message, ". \n") + ". " + p.Reason.Info().Advice)
}
