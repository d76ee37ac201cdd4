package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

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
	APIVersion string     `json:"apiVersion"`
	Kind       string     `json:"kind"`
	Pods       []Forecast `json:"pods"`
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

// WriteJSON prints the report for programs.
func (r *Report) WriteJSON(out io.Writer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// WriteText prints a table, and then what stands in the way of each pod that would not move live,
// or not keep all its connections for good.
func (r *Report) WriteText(out io.Writer) error {
	var rows, notes strings.Builder
	rows.WriteString("NAMESPACE\tPOD\tNODE\tOUTCOME\tENGINE\tREASON\tKUBECTL DRAIN\n")
	for _, forecast := range r.Pods {
		fmt.Fprintf(&rows, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", forecast.Namespace, forecast.Pod, cmp.Or(forecast.Node, "-"),
			forecast.Outcome, cmp.Or(forecast.Engine, "-"), cmp.Or(forecast.Reason, "-"), cmp.Or(forecast.OnEviction, "-"))
		if warning := evictionWarning(forecast.OnEviction); forecast.Outcome == OutcomeLive && warning != "" {
			fmt.Fprintf(&notes, "\n%s/%s: %s\n", forecast.Namespace, forecast.Pod, warning)
		}
		if forecast.Outcome == OutcomeLive {
			if forecast.Sequential {
				fmt.Fprintf(&notes, "\n%s/%s: %s\n", forecast.Namespace, forecast.Pod, forecast.Message)
			} else if c := forecast.Connections; c != nil && c.Reset+c.Relayed > 0 {
				fmt.Fprintf(&notes, "\n%s/%s: %s\n", forecast.Namespace, forecast.Pod, c.Summary())
			}
			continue
		}
		fmt.Fprintf(&notes, "\n%s/%s: %s\n", forecast.Namespace, forecast.Pod, forecast.summary())
		for _, finding := range forecast.Problems {
			fmt.Fprintf(&notes, "  %s: %s\n    Fix: %s\n", finding.Reason, finding.Message, finding.Advice)
		}
	}
	for _, forecast := range r.Pods {
		if len(forecast.Autoscalers) > 0 {
			fmt.Fprintf(&notes, "\n%s/%s: An autoscaler may never evict it.\n", forecast.Namespace, forecast.Pod)
		}
		for _, obstacle := range forecast.Autoscalers {
			fmt.Fprintf(&notes, "  %s\n    Fix: %s\n", obstacle.Message, obstacle.Advice)
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if _, err := io.WriteString(table, rows.String()); err != nil {
		return err
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err := io.WriteString(out, printable(notes.String()))
	return err
}

// evictionWarning is for a pod that could move live.
func evictionWarning(outcome v1alpha1.Outcome) string {
	if outcome != v1alpha1.OutcomeEvicted && outcome != v1alpha1.OutcomeLost && outcome != v1alpha1.OutcomeHandedOff {
		return ""
	}
	return "kubectl drain would end it without its memory and files. To have it moved instead, label it " + v1alpha1.LabelOnEviction + "=migrate."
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
