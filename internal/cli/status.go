package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/layout"
)

// Migrations returns those of a namespace, or of all if it is empty, the oldest first. Dry runs are left out, and
// so are those that do the work of another.
func Migrations(ctx context.Context, api client.Reader, namespace string) ([]v1alpha1.PodMigration, error) {
	var list v1alpha1.PodMigrationList
	if err := api.List(ctx, &list, client.InNamespace(namespace)); err != nil {
		return nil, orNotInstalled(err)
	}
	slices.SortStableFunc(list.Items, func(a, b v1alpha1.PodMigration) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return slices.DeleteFunc(list.Items, func(m v1alpha1.PodMigration) bool { return !m.Counts() }), nil
}

// Drains returns the real ones, the oldest first, or none to a user who may not see them.
func Drains(ctx context.Context, api client.Reader) ([]v1alpha1.NodeDrain, error) {
	var list v1alpha1.NodeDrainList
	if err := api.List(ctx, &list); err != nil && !apierrors.IsForbidden(err) {
		return nil, orNotInstalled(err)
	}
	slices.SortStableFunc(list.Items, func(a, b v1alpha1.NodeDrain) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return slices.DeleteFunc(list.Items, func(d v1alpha1.NodeDrain) bool { return d.Spec.DryRun }), nil
}

// Found is a migration, or else a drain.
type Found struct {
	Migration *v1alpha1.PodMigration
	// History has all the migrations of its pod, if that was what was named.
	History []v1alpha1.PodMigration
	Drain   *v1alpha1.NodeDrain
	// Deleted means that a watch has seen it go.
	Deleted bool
}

// Object returns whichever it is.
func (f Found) Object() client.Object {
	if f.Drain != nil {
		return f.Drain
	}
	return f.Migration
}

// Find takes the name of a migration, a pod, a drain or a node, in that order unless it comes as TYPE/NAME. For a pod, under
// any name that it has had, it returns the move that is under way or else the last; for a node, likewise its drain.
func Find(ctx context.Context, api client.Reader, namespace, argument string) (Found, error) {
	kind, name, typed := strings.Cut(argument, "/")
	if kind, _, _ = strings.Cut(strings.ToLower(kind), "."); !typed {
		name = argument
	}
	mayBe := func(kinds ...string) bool { return !typed || slices.Contains(kinds, strings.TrimSuffix(kind, "s")) }
	all, err := Migrations(ctx, api, namespace)
	if err != nil {
		return Found{}, err
	}
	if i := slices.IndexFunc(all, func(m v1alpha1.PodMigration) bool { return m.Name == name }); i >= 0 && mayBe("podmigration", "migration", "pm") {
		return Found{Migration: &all[i]}, nil
	}
	if history := v1alpha1.History(all, name); history != nil && mayBe("pod", "po") {
		return Found{Migration: mostTelling(history), History: history}, nil
	}
	drains, err := Drains(ctx, api)
	var found *v1alpha1.NodeDrain
	for i, drain := range drains {
		if drain.Name == name && mayBe("nodedrain", "drain", "nd") {
			return Found{Drain: &drains[i]}, nil
		} else if drain.Spec.NodeName == name && mayBe("node", "no", "drain") && (found == nil || found.Status.Phase.Final()) {
			found = &drains[i]
		}
	}
	if found == nil && err == nil {
		err = BadInputf("%q names no migration or moved pod in namespace %s, and no drain or drained node; finished ones expire", argument, namespace)
	}
	return Found{Drain: found}, err
}

// mostTelling returns a standby only if the pod has nothing else.
func mostTelling(history []v1alpha1.PodMigration) *v1alpha1.PodMigration {
	found := &history[0]
	for i := range history {
		if m := &history[i]; found.StandsBy() || !m.StandsBy() && found.Status.Phase.Final() {
			found = m
		}
	}
	return found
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
