package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"drover.dev/drover/internal/cli"
)

// storeCommand completes a command that uses the snapshot store.
func storeCommand(kube *genericclioptions.ConfigFlags, command *cobra.Command, run func(context.Context, cli.StoredPod) error) *cobra.Command {
	timeout := command.Flags().Duration("timeout", 10*time.Minute, "time allowed until the pod is stored, its place is taken, or it has resumed")
	command.Args = arguments(1, 1)
	output := addOutput(command)
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		return output.following(c.API, func(progress *cli.Progress) error {
			return run(ctx, cli.StoredPod{API: c.API, Namespace: c.namespace, Name: args[0], Timeout: *timeout, Progress: progress})
		})
	})
	return command
}

func snapshotCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	return storeCommand(kube, &cobra.Command{
		Use:     "snapshot POD",
		Short:   "Store a pod's memory and files, and let it run",
		Example: "  kubectl drover snapshot redis-0\n  kubectl get podsnapshots",
	}, func(ctx context.Context, pod cli.StoredPod) error { return pod.Snapshot(ctx) })
}

func suspendCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	return storeCommand(kube, &cobra.Command{
		Use:     "suspend POD",
		Short:   "Store a pod's memory and files, and free its node",
		Example: "  kubectl drover suspend notebook",
	}, func(ctx context.Context, pod cli.StoredPod) error { return pod.Suspend(ctx) })
}

func resumeCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:     "resume POD",
		Short:   "Bring a suspended pod back, or restore a snapshot in a pod's place",
		Example: "  kubectl drover resume notebook\n  kubectl drover resume redis-0 --from snapshot-redis-0-5d41402abc",
	}
	from := command.Flags().String("from", "", "PodSnapshot to restore; the pod's present state is given up")
	return storeCommand(kube, command, func(ctx context.Context, pod cli.StoredPod) error {
		if command.Flags().Changed("from") {
			return pod.Restore(ctx, *from)
		}
		return pod.Resume(ctx)
	})
}
