package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/printers"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/version"
)

func statusCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var all, logs bool
	output := genericclioptions.NewPrintFlags("")
	command := &cobra.Command{
		Use:   "status [MIGRATION | POD]",
		Short: "List migrations, or show one",
		Args:  cobra.MaximumNArgs(1),
		RunE: connected(kube, func(ctx context.Context, c cluster, args []string) error {
			printer, err := output.ToPrinter()
			formatted := output.OutputFlagSpecified() || *output.TemplatePrinterFlags.TemplateArgument != ""
			switch {
			case formatted && err != nil:
				return err
			case all && len(args) > 0:
				return errors.New("give a name or --all-namespaces, not both")
			case logs && (formatted || len(args) == 0):
				return errors.New("--logs takes the name of a migration, and no --output")
			}
			if len(args) == 0 {
				if all {
					c.namespace = metav1.NamespaceAll
				}
				migrations, err := cli.Migrations(ctx, c.API, c.namespace)
				if err != nil {
					return err
				}
				if formatted {
					return printAs(printer, c.API, migrations...)
				}
				return cli.WriteMigrations(os.Stdout, migrations)
			}
			migration, err := cli.FindMigration(ctx, c.API, c.namespace, args[0])
			if err != nil {
				return err
			}
			if formatted {
				return printAs(printer, c.API, *migration)
			}
			if err := cli.WriteMigration(os.Stdout, migration); err != nil || !logs {
				return err
			}
			return cli.WriteCRIULogs(ctx, os.Stdout, c.Kube.CoreV1().RESTClient(), migration)
		}),
	}
	output.AddFlags(command)
	command.Flags().BoolVarP(&all, "all-namespaces", "A", false, "list those of every namespace")
	command.Flags().BoolVar(&logs, "logs", false, "also show CRIU's logs of the attempts that failed")
	return command
}

// printAs prints one object after another.
func printAs(printer printers.ResourcePrinter, api client.Client, migrations ...v1alpha1.PodMigration) error {
	typed := printers.NewTypeSetter(api.Scheme()).ToPrinter(printer)
	for _, migration := range migrations {
		if err := typed.PrintObj(&migration, os.Stdout); err != nil {
			return err
		}
	}
	return nil
}

func cancelCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{
		Use:   "cancel MIGRATION | POD",
		Short: "Cancel a migration that has not committed",
		Args:  cobra.ExactArgs(1),
		RunE: connected(kube, func(ctx context.Context, c cluster, args []string) error {
			migration, err := cli.FindMigration(ctx, c.API, c.namespace, args[0])
			if err != nil {
				return err
			}
			width, _, _ := term.GetSize(int(os.Stdout.Fd())) // 0 unless it is a terminal.
			return cli.Cancel(ctx, c.API, migration, &cli.Progress{Out: os.Stdout, Width: width})
		}),
	}
}

func doctorCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check the cluster, and say how to mend what is wrong",
		Args:  cobra.NoArgs,
		RunE: connected(kube, func(ctx context.Context, c cluster, _ []string) error {
			report := &doctor.Report{Out: os.Stdout}
			c.Examine(ctx, report)
			return report.Err()
		}),
	}
}

func versionCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var clientOnly bool
	command := &cobra.Command{
		Use:   "version",
		Short: "Print the versions of this plugin, the controller and the agents",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if _, err := fmt.Println("Plugin:    ", version.Version); err != nil || clientOnly {
				return err
			}
			c, err := connect(kube)
			if err != nil {
				return err
			}
			return c.WriteVersions(command.Context(), os.Stdout)
		},
	}
	command.Flags().BoolVar(&clientOnly, "client", false, "do not ask the cluster")
	return command
}
