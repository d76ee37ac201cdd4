// Command demo moves a Redis pod between two nodes of the running lab while a client writes to it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const mebibytes = 256

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal("Error: ", err)
	}
}

func run(ctx context.Context) (err error) {
	lab, err := cluster.Open()
	if err != nil {
		return err
	}
	route := workload.RouteIn(lab)
	fmt.Printf("\nStarting Redis on %s, and filling it with %d MiB.\n", route.Source.Name, mebibytes)
	pod, err := workload.StartPod(ctx, lab, cluster.RedisImage)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pod.Remove(ctx)) }()
	kubectl := func(ctx context.Context, args ...string) error {
		fmt.Printf("\n$ kubectl %s\n", strings.Join(args, " "))
		cmd := lab.Kubectl(ctx, append(args, "--namespace", pod.Namespace)...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		return cmd.Run()
	}
	if err := pod.Redis.Fill(ctx, mebibytes); err != nil {
		return err
	}
	if err := kubectl(ctx, "get", "pods", "-o", "wide"); err != nil {
		return err
	}

	fmt.Printf("\nA client on %s now writes to its Service without a break.\n", route.Client.Name)
	seen, err := pod.Redis.Watch(ctx, func(ctx context.Context) error {
		return kubectl(ctx, "drover", "migrate", workload.PodName, "--to", route.Target.Name, "--strategy", "Live", "--keep-name=false")
	})
	if err != nil {
		return fmt.Errorf("move the pod: %w", err)
	}
	if err := errors.Join(kubectl(ctx, "get", "pods", "-o", "wide"), kubectl(ctx, "get", "podmigrations")); err != nil {
		return err
	}
	fmt.Printf(`
run_id before        %s
run_id after         %s
keys                 %d before, %d after
acknowledged writes  %d, of which %d lost
the client's pause   %d ms

The lab is still up. Try "bin/lab kubectl get nodes", and remove it with "bin/lab down".
`, seen.Before.RunID, seen.After.RunID, seen.Before.Keys, seen.After.Keys,
		seen.Acknowledged, seen.Acknowledged-seen.After.Writes, seen.Pause.Milliseconds())
	return seen.Check()
}
