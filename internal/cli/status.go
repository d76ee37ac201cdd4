package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/layout"
)

// Migrations returns those of a namespace, or of all if it is empty, the oldest first. Dry runs and second moves are left out.
func Migrations(ctx context.Context, api client.Reader, namespace string) ([]v1alpha1.PodMigration, error) {
	var list v1alpha1.PodMigrationList
	if err := api.List(ctx, &list, client.InNamespace(namespace)); err != nil {
		return nil, orNotInstalled(err)
	}
	slices.SortStableFunc(list.Items, func(a, b v1alpha1.PodMigration) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return slices.DeleteFunc(list.Items, func(m v1alpha1.PodMigration) bool { return m.Spec.DryRun || m.Renames() }), nil
}

// FindMigration returns the migration of that name. Failing that, or given pod/NAME, it returns the one that is moving
// that pod or else the last that moved it or made it.
func FindMigration(ctx context.Context, api client.Reader, namespace, argument string) (*v1alpha1.PodMigration, error) {
	all, err := Migrations(ctx, api, namespace)
	if err != nil {
		return nil, err
	}
	kind, name, qualified := strings.Cut(argument, "/")
	if !qualified {
		kind, name = "", argument
	}
	var found *v1alpha1.PodMigration
	for i, m := range all {
		if kind != "pod" && m.Name == name {
			return &all[i], nil
		}
		ofPod := (kind == "" || kind == "pod") && name != "" && (m.Spec.PodName == name || m.Status.TargetPod == name)
		if ofPod && (found == nil || found.Status.Phase.Final()) {
			found = &all[i]
		}
	}
	if found == nil {
		return nil, fmt.Errorf("namespace %s has no migration named %q, and none of such a pod; finished ones expire", namespace, name)
	}
	return found, nil
}

// WriteMigrations prints a table.
func WriteMigrations(out io.Writer, migrations []v1alpha1.PodMigration) error {
	rows := []string{"NAMESPACE\tNAME\tPOD\tPHASE\tSTRATEGY\tFROM\tTO\tPAUSE\tREASON\tAGE"}
	for _, m := range migrations {
		s := m.Status
		rows = append(rows, row(m.Namespace, m.Name, m.Spec.PodName, string(s.Phase), string(s.Strategy), s.SourceNode, s.TargetNode,
			pause(s.FrozenMilliseconds), printable(string(s.Reason)), duration.HumanDuration(time.Since(m.CreationTimestamp.Time))))
	}
	_, err := io.WriteString(out, aligned(rows...))
	return err
}

func pause(milliseconds int64) string {
	if milliseconds == 0 {
		return ""
	}
	return fmt.Sprintf("%d ms", milliseconds)
}

// WriteMigration prints what is known of one migration.
func WriteMigration(out io.Writer, m *v1alpha1.PodMigration) error {
	var text strings.Builder
	field := func(name, value string) {
		if value != "" {
			fmt.Fprintf(&text, "%-10s%s\n", name+":", value)
		}
	}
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
	if s.Attempt > 1 {
		field("Attempt", fmt.Sprint(s.Attempt))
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
	_, err := io.WriteString(out, printable(text.String()))
	return err
}

// WriteCRIULogs prints the logs that the nodes kept of a migration's failed attempts. core is a client of the core API
// group, through which their kubelets are asked.
func WriteCRIULogs(ctx context.Context, out io.Writer, core rest.Interface, m *v1alpha1.PodMigration) error {
	var errs []error
	shown := false
	for _, node := range []string{m.Status.SourceNode, m.Status.TargetNode} {
		if node == "" {
			continue
		}
		logs, err := core.Get().Resource("nodes").Name(node).SubResource("proxy").Suffix("logs", layout.CRIULogs, string(m.UID)).DoRaw(ctx)
		if err == nil {
			shown = true
			_, err = fmt.Fprintf(out, "\nCRIU's logs on %s:\n%s", node, printable(string(logs)))
		} else if !apierrors.IsNotFound(err) {
			err = fmt.Errorf("read %s on %s, which takes the right to get nodes/proxy: %w", keptLogs(m), node, err)
		}
		errs = append(errs, client.IgnoreNotFound(err))
	}
	if err := errors.Join(errs...); err != nil || shown {
		return err
	}
	_, err := fmt.Fprintf(out, "\nNeither node serves logs of CRIU for it. They are kept, as %s, of attempts that failed once CRIU had run.\n", keptLogs(m))
	return err
}

func keptLogs(m *v1alpha1.PodMigration) string {
	return "/var/log/" + layout.CRIULogs + "/" + string(m.UID)
}
