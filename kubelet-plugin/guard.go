package agent

import (
	"context"
	"io"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/guard"
)

const guardPollInterval = 10 * time.Millisecond

// Guard waits for the end of the agent that started it. It then takes up the journal's
// attempts as a restarted agent would, and begins no others. It returns when they are
// over or an agent is back, and the process must then exit.
func Guard(ctx context.Context, config Config, pulses io.Reader) error {
	parent, err := os.FindProcess(os.Getppid())
	if err != nil {
		return err
	}
	guard.AwaitEnd(parent, pulses, guard.Silence)
	// Only a process that is quite gone has let go of its locks and ports.
	orphaned := func(context.Context) (bool, error) { return os.Getppid() != parent.Pid || parent.Pid == 1, nil }
	if err := wait.PollUntilContextCancel(ctx, guardPollInterval, true, orphaned); err != nil {
		return err
	}

	ended := make(chan error, 2)
	go func() { ended <- guard.AwaitSuccessor(ctx, config.StateDir) }()
	go func() { ended <- standIn(log.IntoContext(ctx, log.FromContext(ctx).WithName("guard")), config) }()
	return <-ended
}

func standIn(ctx context.Context, config Config) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	a, err := newAgent(ctx, config, nil)
	if err != nil {
		return err
	}
	if err := a.recover(ctx); err != nil || a.dispatcher.Idle() {
		return err
	}
	log.FromContext(ctx).Info("The agent has ended, and its guard takes up its migrations")
	a.serve(ctx, group, func(attempt.Role, *v1alpha1.PodMigration) {})
	group.Go(func() error {
		defer stop()
		return wait.PollUntilContextCancel(ctx, time.Second, false, func(context.Context) (bool, error) { return a.dispatcher.Idle(), nil })
	})
	return ignoreCancellation(group.Wait())
}
