// Command kubectl-drover is the kubectl plugin that moves pods between nodes.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"golang.org/x/term"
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
		Use:           "kubectl-drover",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl drover"},
		Short:         "Move running pods between nodes",
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	kube := genericclioptions.NewConfigFlags(true)
	kube.AddFlags(root.PersistentFlags())
	root.AddCommand(statusCommand(kube), cancelCommand(kube), doctorCommand(kube), versionCommand(kube))
	root.AddCommand(migrateCommand(kube), checkCommand(kube), drainCommand(kube))
	root.AddCommand(snapshotCommand(kube), suspendCommand(kube), resumeCommand(kube))
	addCompletion(root, kube)
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func migrateCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var request cli.Request
	command := &cobra.Command{
		Use:   "migrate POD",
		Short: "Move a pod to another node, live if it can be",
		Args:  cobra.ExactArgs(1),
		RunE: connected(kube, func(ctx context.Context, c cluster, args []string) error {
			width, _, _ := term.GetSize(int(os.Stdout.Fd())) // 0 unless it is a terminal.
			return cli.Migrate(ctx, c.API, c.namespace, args[0], request, &cli.Progress{Out: os.Stdout, Width: width})
		}),
	}
	addRequestFlags(command, &request)
	command.Flags().DurationVar(&request.Timeout, "timeout", 10*time.Minute, "time allowed to reach the commit, and again for a handoff after that")
	return command
}

func checkCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var (
		request   cli.Request
		selection cli.Selection
		output    string
	)
	command := &cobra.Command{
		Use:   "check POD | --node NODE | -A",
		Short: "Say what a migration would do, and what would make it live, without touching any pod",
		Args:  cobra.MaximumNArgs(1),
		RunE: connected(kube, func(ctx context.Context, c cluster, args []string) error {
			write := (*cli.Report).WriteText
			if output == "json" {
				write = (*cli.Report).WriteJSON
			} else if output != "" {
				return fmt.Errorf("--output must be json, not %q", output)
			}
			if selection.Namespace = c.namespace; len(args) == 1 {
				selection.Pod = args[0]
			}
			report, err := cli.Check(ctx, c.API, selection, request)
			if err != nil {
				return err
			}
			if err := write(report, os.Stdout); err != nil {
				return err
			}
			return report.Err()
		}),
	}
	addRequestFlags(command, &request)
	flags := command.Flags()
	flags.StringVar(&selection.Node, "node", "", "check the pods on this node, in all namespaces")
	flags.BoolVarP(&selection.All, "all-namespaces", "A", false, "check every pod")
	flags.StringVarP(&output, "output", "o", "", "json, for programs")
	flags.DurationVar(&request.Timeout, "timeout", 30*time.Second, "time allowed for each pod")
	return command
}

func addRequestFlags(command *cobra.Command, request *cli.Request) {
	command.Flags().StringVar(&request.TargetNode, "to", "", "node to move to; otherwise the scheduler picks")
	command.Flags().BoolVar(&request.ResetConnections, "reset-connections", false, "reset the pod's connections instead of keeping them")
	command.Flags().BoolFunc("keep-name", "give the replacement the pod's own name, at the price of a second pause (default for a pod without a controller)",
		func(text string) error {
			keep, err := strconv.ParseBool(text)
			request.KeepName = &keep
			return err
		})
	command.Flags().StringVar(&request.Strategy, "strategy", "Auto", "Auto (live, else handoff), Live (live or fail) or Handoff")
}

func drainCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var request cli.DrainRequest
	command := &cobra.Command{
		Use:   "drain NODE",
		Short: "Cordon a node and move its pods away",
		Args:  cobra.ExactArgs(1),
		RunE: connected(kube, func(ctx context.Context, c cluster, args []string) error {
			request.Spec.NodeName = args[0]
			width, height, _ := term.GetSize(int(os.Stdout.Fd())) // 0 unless it is a terminal.
			return cli.Drain(ctx, c.API, request, &cli.DrainTable{Out: os.Stdout, Width: width, Height: height})
		}),
	}
	flags, spec := command.Flags(), &request.Spec
	flags.Int32Var(&spec.Concurrency, "concurrency", 4, "how many pods move at once")
	flags.StringVar(&request.Fallback, "fallback", "Auto", "for pods that cannot move live: Auto (Handoff, but bare pods and those of Jobs stay), Handoff (else evict), Evict or None")
	flags.BoolVar(&spec.Force, "force", false, "evict even a pod that no controller will recreate")
	flags.StringVar(&request.Start, "start", "", "when to begin: a time in RFC 3339, or a duration from now")
	flags.DurationVar(&request.Window, "window", 0, "how long after the start a move or an eviction may still begin")
	flags.StringVar(&request.Deadline, "deadline", "", "when the node will be lost, like --start; what has not moved is evicted in time")
	flags.StringVarP(&request.Selector, "selector", "l", "", "take only the pods that match this label selector")
	flags.StringVar((*string)(&spec.ResourceName), "resource", "", "take only the pods that request this resource, such as example.com/gpu, or a device of this DeviceClass")
	flags.StringVar(&spec.Reason, "reason", "", "why, for the events and the Node's condition")
	flags.BoolVar(&spec.DryRun, "dry-run", false, "print what would become of each pod, and change nothing")
	flags.BoolVar(&request.Wait, "wait", true, "follow the drain until it ends")
	return command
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
