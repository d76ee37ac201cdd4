package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	migrationHeader = "NAMESPACE\tNAME\tPOD\tPHASE\tSTRATEGY\tFROM\tTO\tPAUSE\tREASON\tDURATION\tREQUESTER\tAGE"
	drainHeader     = "DRAIN\tNODE\tPHASE\tREMAINING\tREASON\tDURATION\tREQUESTER\tAGE"
)

func migrationRow(m *v1alpha1.PodMigration) string {
	s := &m.Status
	return row(m.Namespace, m.Name, m.Spec.PodName, string(s.Phase), string(s.Strategy), s.SourceNode, s.TargetNode,
		pause(s.FrozenMilliseconds), printable(string(s.Reason)), lasted(s.StartTime, s.CompletionTime), requester(m), age(m.CreationTimestamp))
}

func drainRow(d *v1alpha1.NodeDrain) string {
	s := &d.Status
	return row(d.Name, d.Spec.NodeName, string(s.Phase), fmt.Sprint(s.Remaining), string(s.Reason), lasted(s.StartTime, s.CompletionTime), requester(d), age(d.CreationTimestamp))
}

// WriteTables prints one of migrations, and one of drains if there are any.
func WriteTables(out io.Writer, migrations []v1alpha1.PodMigration, drains []v1alpha1.NodeDrain) error {
	rows, drainRows := []string{migrationHeader}, []string{drainHeader}
	for i := range migrations {
		rows = append(rows, migrationRow(&migrations[i]))
	}
	for i := range drains {
		drainRows = append(drainRows, drainRow(&drains[i]))
	}
	text := aligned(rows...)
	if len(drains) > 0 {
		text += "\n" + aligned(drainRows...)
	}
	_, err := io.WriteString(out, text)
	return err
}

func requester(object client.Object) string {
	return printable(object.GetAnnotations()[v1alpha1.AnnotationRequestedBy])
}

func age(since metav1.Time) string { return duration.HumanDuration(time.Since(since.Time)) }

func lasted(start, end *metav1.Time) string {
	if start == nil {
		return ""
	}
	return duration.HumanDuration(ptr.Deref(end, metav1.Now()).Sub(start.Time))
}

// fieldList is a description, of which empty fields are left out.
type fieldList struct{ strings.Builder }

func (l *fieldList) add(name, value string) {
	if value != "" {
		fmt.Fprintf(l, "%-12s%s\n", name+":", value)
	}
}

func (l *fieldList) addTime(name string, at *metav1.Time) {
	if at != nil {
		l.add(name, at.UTC().Format(time.RFC3339)+" ("+age(*at)+" ago)")
	}
}

func (l *fieldList) addTimes(object client.Object, start, end *metav1.Time) {
	l.add("Requester", requester(object))
	l.addTime("Started", start)
	l.addTime("Ended", end)
	l.add("Duration", lasted(start, end))
}

// Write prints what is known of it.
func (f Found) Write(out io.Writer) error {
	var text fieldList
	if d := f.Drain; d != nil {
		text.add("Name", d.Name)
		text.add("Node", d.Spec.NodeName)
		text.add("Phase", string(d.Status.Phase))
		text.addTimes(d, d.Status.StartTime, d.Status.CompletionTime)
		text.add("Reason", string(d.Status.Reason))
		text.WriteString("\n" + strings.Join(tableOf(&d.Status, false), "\n") + "\n")
	} else {
		describe(&text, f.Migration)
	}
	if _, err := io.WriteString(out, printable(text.String())); err != nil || len(f.History) < 2 {
		return err
	}
	_, _ = io.WriteString(out, "\nAll of this pod's migrations:\n")
	return WriteTables(out, f.History, nil)
}

func pause(milliseconds int64) string {
	if milliseconds == 0 {
		return ""
	}
	return fmt.Sprintf("%d ms", milliseconds)
}

func describe(text *fieldList, m *v1alpha1.PodMigration) {
	field := text.add
	s := &m.Status
	field("Name", m.Namespace+"/"+m.Name)
	field("Phase", cmp.Or(string(s.Phase), "not yet taken up by the controller"))
	field("Strategy", string(s.Strategy))
	field("Engine", string(s.Engine))
	field("Pod", m.Spec.PodName)
	field("From", s.SourceNode)
	field("Snapshot", s.Snapshot)
	field("New pod", s.TargetPod)
	field("To", s.TargetNode)
	if s.Policy != nil {
		field("Policy", s.Policy.Name)
	}
	field("Standby", s.Standby)
	text.addTimes(m, s.StartTime, s.CompletionTime)
	if m.StandsBy() {
		text.addTime("Fed", s.CurrentSource().Standby.FedAt)
		text.addTime("Checkpoint", s.CurrentSource().Standby.CheckpointAt)
	}
	// A sequential move counts its restore as an attempt, which is no retry.
	if retries := s.Ledger.Faults + max(s.Ledger.Sequence.Tries-1, 0); retries > 0 {
		field("Retries", fmt.Sprint(retries))
	}
	if s.Source != nil && s.Source.SentBytes > 0 {
		field("Sent", fmt.Sprintf("%s; pre-copy rounds: %d", humanize.IBytes(uint64(s.Source.SentBytes)), s.Source.Rounds))
	}
	field("Pause", pause(s.FrozenMilliseconds))
	field("Reason", string(s.Reason))
	field("Message", s.Message)
	for _, problem := range s.Problems[min(1, len(s.Problems)):] {
		field("Also", string(problem.Reason)+": "+problem.Explain())
	}
	if s.Reason == v1alpha1.ReasonDumpFailed || s.Reason == v1alpha1.ReasonRestoreFailed {
		field("Logs", fmt.Sprintf("kubectl drover status -n %s %s --logs", m.Namespace, m.Name))
	}
}
