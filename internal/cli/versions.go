package cli

import (
	"context"
	"io"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// Versions are those of Drover's parts.
type Versions struct {
	Plugin string `json:"plugin"`
	// Controller is its image.
	Controller string `json:"controller,omitempty"`
	// Agents has the nodes of each version.
	Agents map[string][]string `json:"agents,omitempty"`
}

func versionsOf(agents v1alpha1.MigrationNodeList) Versions {
	versions := Versions{Agents: map[string][]string{}}
	for _, agent := range agents.Items {
		versions.Agents[agent.Status.AgentVersion] = append(versions.Agents[agent.Status.AgentVersion], agent.Name)
	}
	return versions
}

// Versions returns what it could read of those in the cluster.
func (in Installation) Versions(ctx context.Context) (Versions, error) {
	var agents v1alpha1.MigrationNodeList
	if err := in.API.List(ctx, &agents); err != nil {
		return Versions{}, orNotInstalled(err)
	}
	versions := versionsOf(agents)
	deployment, err := in.Kube.AppsV1().Deployments(systemNamespace).Get(ctx, controllerName, metav1.GetOptions{})
	if err == nil {
		versions.Controller = deployment.Spec.Template.Spec.Containers[0].Image
	}
	return versions, err
}

func (v Versions) agentLines() (lines []string) {
	for _, release := range slices.Sorted(maps.Keys(v.Agents)) {
		lines = append(lines, printable(release)+" on "+named(v.Agents[release]))
	}
	return lines
}

// Write prints a line for each.
func (v Versions) Write(out io.Writer) error {
	var text fieldList
	text.add("Plugin", v.Plugin)
	text.add("Controller", v.Controller)
	for _, line := range v.agentLines() {
		text.add("Agent", line)
	}
	_, err := io.WriteString(out, text.String())
	return err
}
