package cli

import (
	"fmt"
	"io"
	"strings"

	"drover.dev/drover/api/v1alpha1"
)

// Outcome is what a migration would come to.
type Outcome string

// The outcomes. Unknown means that the pod could not be checked.
const (
	OutcomeLive    Outcome = "Live"
	OutcomeHandoff Outcome = "Handoff"
	OutcomeFail    Outcome = "Fail"
	OutcomeUnknown Outcome = "Unknown"
)

// Report is the result of Check.
type Report struct {
	Pods []Forecast `json:"pods"`
}

// Forecast is what would be done with one pod.
type Forecast struct {
	Namespace string          `json:"namespace"`
	Pod       string          `json:"pod"`
	Node      string          `json:"node,omitempty"`
	Outcome   Outcome         `json:"outcome"`
	Engine    v1alpha1.Engine `json:"engine,omitempty"`
	Reason    v1alpha1.Reason `json:"reason,omitempty"`
	Message   string          `json:"message,omitempty"`
	Problems  []Finding       `json:"problems,omitempty"`
	// Connections is what a live move would do with the connections that the pod has now.
	Connections *v1alpha1.ConnectionReport `json:"connections,omitempty"`
	// Policy names the MigrationPolicy that selects the pod.
	Policy string `json:"policy,omitempty"`
	// PredictedMilliseconds is the least pause of a live move, and Bytes what it would send.
	PredictedMilliseconds int64 `json:"predictedMilliseconds,omitempty"`
	Bytes                 int64 `json:"bytes,omitempty"`
	// Sequential means that the pod would be deleted before its replacement is created.
	Sequential bool `json:"sequential,omitempty"`
	// OnEviction is what kubectl drain would do to the pod. It is left out if a target or a handoff was asked for.
	OnEviction v1alpha1.Outcome `json:"onEviction,omitempty"`
	// Autoscalers lists what keeps those from evicting the pod.
	Autoscalers []Obstacle `json:"autoscalers,omitempty"`

	// leaving is set if the pod could not be checked because it is being deleted.
	leaving bool
}

// Finding is a problem, and what would remove it.
type Finding struct {
	v1alpha1.Problem
	Advice string `json:"advice"`
}

func (f *Forecast) fill(status *v1alpha1.PodMigrationStatus) {
	f.Outcome, f.Engine, f.Reason, f.Message = Outcome(status.Strategy), status.Engine, status.Reason, status.Message
	f.Connections, f.Sequential, f.OnEviction = status.Connections, status.Sequential, status.OnEviction
	if status.Phase == v1alpha1.PhaseFailed {
		f.Outcome = OutcomeFail
	}
	f.PredictedMilliseconds, f.Bytes = status.Forecast()
	if status.Policy != nil {
		f.Policy = status.Policy.Name
	}
	for _, problem := range status.Problems {
		f.Problems = append(f.Problems, Finding{Problem: problem, Advice: problem.Reason.Info().Advice})
	}
}

// Err returns an error if some pod could not be checked.
func (r *Report) Err() error {
	for _, forecast := range r.Pods {
		if forecast.Outcome == OutcomeUnknown {
			return fmt.Errorf("could not check pod %s/%s: %s", forecast.Namespace, forecast.Pod, printable(forecast.Message))
		}
	}
	return nil
}

// WriteText prints a table, and then what stands in the way of each pod that would not move live,
// or not keep all its connections for good.
func (r *Report) WriteText(out io.Writer) error {
	rows := []string{"NAMESPACE\tPOD\tNODE\tOUTCOME\tENGINE\tREASON\tKUBECTL DRAIN"}
	var notes strings.Builder
	note := func(f Forecast, text string) { fmt.Fprintf(&notes, "\n%s/%s: %s\n", f.Namespace, f.Pod, text) }
	for _, f := range r.Pods {
		rows = append(rows, row(f.Namespace, f.Pod, f.Node, string(f.Outcome), string(f.Engine), string(f.Reason), string(f.OnEviction)))
		if f.Outcome != OutcomeLive {
			note(f, f.summary())
			for _, finding := range f.Problems {
				fmt.Fprintf(&notes, "  %s: %s\n    Fix: %s\n", finding.Reason, finding.Message, finding.Advice)
			}
			continue
		}
		switch f.OnEviction {
		case v1alpha1.OutcomeEvicted, v1alpha1.OutcomeLost, v1alpha1.OutcomeHandedOff:
			note(f, "kubectl drain would end it without its memory and files. To have it moved instead, label it "+v1alpha1.LabelOnEviction+"=migrate.")
		}
		if f.Sequential {
			note(f, f.Message)
		} else if c := f.Connections; c != nil && c.Reset+c.Relayed > 0 {
			note(f, c.Summary())
		}
	}
	for _, f := range r.Pods {
		if len(f.Autoscalers) > 0 {
			note(f, "An autoscaler may never evict it.")
		}
		for _, obstacle := range f.Autoscalers {
			fmt.Fprintf(&notes, "  %s\n    Fix: %s\n", obstacle.Message, obstacle.Advice)
		}
	}
	_, err := io.WriteString(out, aligned(rows...)+printable(notes.String()))
	return err
}

func (f *Forecast) summary() string {
	switch {
	case f.Outcome == OutcomeFail && len(f.Problems) > 0 && strings.HasPrefix(f.Message, f.Problems[0].Explain()+" The pod "):
		return "A migration would fail." + strings.TrimPrefix(f.Message, f.Problems[0].Explain())
	case f.Outcome == OutcomeFail:
		return "A migration would fail, and leave the pod as it is."
	case len(f.Problems) > 0:
		return strings.TrimPrefix(f.Message, f.Problems[0].Explain()+" ")
	}
	return f.Message
}
