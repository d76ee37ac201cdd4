package main

import (
	"context"
	"io"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"drover.dev/drover/internal/cli"
)

func planCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var nodes cli.Nodes
	command := &cobra.Command{
		Use:   "plan [NODE]... | --node-selector SELECTOR",
		Short: "Say which nodes can be emptied into the others, and how, without changing anything",
		Example: `  kubectl drover plan
  kubectl drover plan --node-selector pool=batch -o yaml`,
	}
	output := addOutput(command)
	command.Flags().StringVar(&nodes.Selector, "node-selector", "", "empty only nodes that match this label selector; any node may take their pods")
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		nodes.Names = args
		plan, err := cli.Plan(ctx, c.API, nodes)
		if err != nil {
			return err
		}
		return printReport(output, "Plan", plan, func(out io.Writer) error { return cli.WritePlan(out, plan) })
	})
	return command
}

func drainCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	var request cli.DrainRequest
	command := &cobra.Command{
		Use:   "drain NODE... | --node-selector SELECTOR",
		Short: "Cordon nodes and move their pods away",
		Example: `  kubectl drover drain node1 --dry-run
  kubectl drover drain node1 node2 --reason "kernel update"
  kubectl drover drain --node-selector pool=old --nodes-at-once 2
  kubectl drover drain spot-7 --deadline 90s`,
	}
	output, flags, spec := addOutput(command), command.Flags(), &request.Spec
	flags.StringVar(&request.Nodes.Selector, "node-selector", "", "drain the nodes that match this label selector")
	flags.IntVar(&request.NodesAtOnce, "nodes-at-once", 1, "how many nodes are drained at once, or 0 for all, which is the default with --deadline")
	flags.Int32Var(&spec.Concurrency, "concurrency", 4, "how many pods of a node move at once")
	flags.StringVar(&request.Fallback, "fallback", "Auto", "for pods that cannot move live: Auto (Handoff, but bare pods and those of Jobs stay), Handoff (else evict), Evict or None")
	flags.BoolVar(&spec.Force, "force", false, "evict even a pod that no controller will recreate")
	flags.StringVar(&request.Start, "start", "", "when to begin: a time in RFC 3339, or a duration from now")
	flags.DurationVar(&request.Window, "window", 0, "how long after the start a move or an eviction may still begin")
	flags.StringVar(&request.Deadline, "deadline", "", "when the node will be lost, like --start; what has not moved is evicted in time")
	flags.StringVarP(&request.Selector, "selector", "l", "", "take only the pods that match this label selector")
	flags.StringVar((*string)(&spec.ResourceName), "resource", "", "take only the pods that request this resource, such as example.com/gpu, or a device of this DeviceClass")
	flags.StringVar(&spec.Reason, "reason", "", "why, for the events and the Node's condition")
	dryRunFlag(flags, &spec.DryRun, "print what would become of each pod, and change nothing")
	flags.BoolVar(&request.Wait, "wait", true, "follow the drains until they end")
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		if request.Nodes.Names = args; request.Deadline != "" && !flags.Changed("nodes-at-once") {
			request.NodesAtOnce = 0
		}
		return output.following(c.API, func(progress *cli.Progress) error { return cli.Drain(ctx, c.API, request, progress) })
	})
	return command
}
