package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/internal/cli"
	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/version"
)

// status is what that command is told.
type status struct {
	all, logs, watch bool
	output           *output
}

func statusCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:   "status [MIGRATION | POD | DRAIN | NODE]",
		Short: "List migrations and drains, or show one",
		Example: `  kubectl drover status -A --watch
  kubectl drover status redis-0
  kubectl drover status node/node1
  kubectl drover status move-redis-0-x7k2p --logs`,
		Args: arguments(0, 1),
	}
	s := status{output: addOutput(command)}
	command.Flags().BoolVarP(&s.all, "all-namespaces", "A", false, "list those of every namespace")
	command.Flags().BoolVar(&s.logs, "logs", false, "also show CRIU's logs of the attempts that failed")
	command.Flags().BoolVarP(&s.watch, "watch", "w", false, "print each change; with a name, until that has ended")
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		switch {
		case s.all && len(args) > 0:
			return cli.BadInputf("give a name or --all-namespaces, not both")
		case s.logs && (s.output.printer != nil || len(args) == 0):
			return cli.BadInputf("--logs takes the name of a migration, and no --output")
		case len(args) > 0:
			return s.showOne(ctx, c, args[0])
		case s.all:
			c.namespace = metav1.NamespaceAll
		}
		if s.watch {
			return s.follow(ctx, c, func(changed cli.Found) (shown, more bool) { return changed.Listed(), true })
		}
		return s.list(ctx, c)
	})
	return command
}

func (s status) list(ctx context.Context, c cluster) error {
	migrations, err := cli.Migrations(ctx, c.API, c.namespace)
	if err != nil {
		return err
	}
	drains, err := cli.Drains(ctx, c.API)
	if s.output.printer == nil {
		return cmp.Or(cli.WriteTables(os.Stdout, migrations, drains), err)
	}
	var objects []client.Object
	for i := range migrations {
		objects = append(objects, &migrations[i])
	}
	for i := range drains {
		objects = append(objects, &drains[i])
	}
	return cmp.Or(s.output.printList(c.API, objects), err)
}

func (s status) showOne(ctx context.Context, c cluster, argument string) error {
	found, err := cli.Find(ctx, c.API, c.namespace, argument)
	if err == nil && s.watch {
		err = s.follow(ctx, c, func(changed cli.Found) (shown, more bool) {
			if shown = changed.Object().GetUID() == found.Object().GetUID(); shown {
				found = changed
			}
			return shown, !shown || !found.Ended() && !found.Deleted
		})
	}
	switch {
	case found.Deleted:
		return fmt.Errorf("%s was deleted before its end", found.Object().GetName())
	case err != nil, s.output.printer != nil && s.watch:
		return err
	case s.output.printer != nil:
		return s.output.printObject(c.API, found.Object())
	}
	if err := found.Write(os.Stdout); err != nil || !s.logs || found.Migration == nil {
		return err
	}
	return cli.WriteCRIULogs(ctx, os.Stdout, c.Kube.CoreV1().RESTClient(), found.Migration)
}

func (s status) follow(ctx context.Context, c cluster, judge func(cli.Found) (shown, more bool)) (err error) {
	ticker := cli.Ticker{Out: os.Stdout}
	watchErr := cli.Watch(ctx, c.API, c.namespace, func(changed cli.Found) bool {
		shown, more := judge(changed)
		if shown && s.output.printer != nil {
			err = s.output.printObject(c.API, changed.Object())
		} else if shown {
			ticker.Show(changed)
		}
		return more && err == nil
	})
	return cmp.Or(watchErr, err)
}

func cancelCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:   "cancel MIGRATION | POD | DRAIN | NODE",
		Short: "Cancel a migration that has not committed, or a drain and its cordon, and keep the record",
		Example: `  kubectl drover cancel redis-0
  kubectl drover cancel node/node1`,
		Args: arguments(1, 1),
	}
	output := addOutput(command)
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		return output.following(c.API, func(progress *cli.Progress) error { return cli.Cancel(ctx, c.API, c.namespace, args[0], progress) })
	})
	return command
}

func doctorCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:     "doctor",
		Short:   "Check the cluster, and say how to mend what is wrong",
		Example: "  kubectl drover doctor\n  kubectl drover doctor -o json",
		Args:    arguments(0, 0),
	}
	output := addOutput(command)
	command.RunE = connected(kube, func(ctx context.Context, c cluster, _ []string) error {
		report := &doctor.Report{Out: os.Stdout}
		if output.printer != nil {
			report.Out = io.Discard
		}
		c.Examine(ctx, report)
		return cmp.Or(printReport(output, "DoctorReport", report, func(io.Writer) error { return nil }), report.Err())
	})
	return command
}

func versionCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:     "version",
		Short:   "Print the versions of this plugin, the controller and the agents",
		Example: "  kubectl drover version\n  kubectl drover version --client -o yaml",
		Args:    arguments(0, 0),
	}
	output, clientOnly := addOutput(command), command.Flags().Bool("client", false, "do not ask the cluster")
	command.RunE = func(command *cobra.Command, args []string) (err error) {
		var versions cli.Versions
		if !*clientOnly {
			err = connected(kube, func(ctx context.Context, c cluster, _ []string) (err error) {
				versions, err = c.Versions(ctx)
				return err
			})(command, args)
		}
		versions.Plugin = version.Version
		return cmp.Or(printReport(output, "Versions", &versions, versions.Write), err)
	}
	return command
}
