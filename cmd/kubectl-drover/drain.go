package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"drover.dev/drover/internal/cli"
)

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
	flags.StringVar((*string)(&spec.ResourceName), "resource", "", "take only the pods that request this resource, such as example.com/gpu")
	flags.StringVar(&spec.Reason, "reason", "", "why, for the events and the Node's condition")
	flags.BoolVar(&spec.DryRun, "dry-run", false, "print what would become of each pod, and change nothing")
	flags.BoolVar(&request.Wait, "wait", true, "follow the drain until it ends")
	return command
}
