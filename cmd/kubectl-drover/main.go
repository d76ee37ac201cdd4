// Command kubectl-drover is the kubectl plugin that moves pods between nodes.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // kubectl's own credential providers.
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/internal/cli"
	"drover.dev/drover/internal/version"
)

func main() {
	log.SetLogger(logr.Discard())
	klog.SetLogger(logr.Discard())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()

	root := &cobra.Command{
		Use:           "kubectl-drover COMMAND",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl drover"},
		Short:         "Move running pods between nodes",
		Version:       version.Version,
		Example:       "  kubectl drover check redis-0\n  kubectl drover migrate redis-0 --to node2\n  kubectl drover plan\n  kubectl drover drain node1",
		SilenceUsage:  true,
		SilenceErrors: true,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return cli.BadInputf("%q is none of the commands that --help lists", args[0])
			}
			return nil
		},
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	kube := genericclioptions.NewConfigFlags(true)
	kube.AddFlags(root.PersistentFlags())
	root.AddCommand(statusCommand(kube), cancelCommand(kube), doctorCommand(kube), versionCommand(kube))
	root.AddCommand(migrateCommand(kube), checkCommand(kube), planCommand(kube), drainCommand(kube))
	root.AddCommand(snapshotCommand(kube), suspendCommand(kube), resumeCommand(kube))
	addCompletion(root, kube)
	root.InitDefaultHelpFlag() // Or it would take the next flag for its value.
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return cli.BadInputf("%w", err) })
	if command, err := root.ExecuteContextC(ctx); err != nil {
		if _, bad := errors.AsType[cli.BadInput](err); bad {
			err = fmt.Errorf("%s; usage: %s", strings.Join(strings.Fields(err.Error()), " "), command.UseLine())
		}
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

// arguments accepts from least to most, or any number above that if most is negative.
func arguments(least, most int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) < least {
			return cli.BadInputf("%s is missing", strings.Fields(command.Use)[1])
		} else if most >= 0 && len(args) > most {
			return cli.BadInputf("the argument %q is one too many", args[most])
		}
		return nil
	}
}

// cluster is what kubectl's flags name. Making one sends no request.
type cluster struct {
	cli.Installation
	namespace string
}

func connect(kube *genericclioptions.ConfigFlags) (c cluster, err error) {
	if c.namespace, _, err = kube.ToRawKubeConfigLoader().Namespace(); err != nil {
		return c, err
	}
	config, err := kube.ToRESTConfig()
	if err != nil {
		return c, err
	}
	if c.API, err = cli.NewClient(config); err != nil {
		return c, err
	}
	c.Kube, err = kubernetes.NewForConfig(config)
	return c, err
}

// connected makes a command of a function that needs the cluster.
func connected(kube *genericclioptions.ConfigFlags, run func(ctx context.Context, c cluster, args []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		c, err := connect(kube)
		if err != nil {
			return err
		}
		return run(command.Context(), c, args)
	}
}
