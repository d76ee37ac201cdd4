// Package guard keeps a second process ready for the agent's end. A pod that is
// frozen at that moment must not depend on the agent ever being started again.
//
// The agent calls Keep. The guard, which is the same program with another command,
// calls AwaitEnd, and then works from the journal until AwaitSuccessor returns.
package guard

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	pulseInterval = time.Second
	// Silence is how long an agent may hang before its guard kills it.
	Silence = 10 * time.Second

	successorPoll = 50 * time.Millisecond
	presenceFile  = "agent.lock"
)

// Keep runs this program with args as a guard, and another if that one ends.
// The guard outlives the caller, and gets no pulse while the watchdog has a step that is stuck.
func Keep(ctx context.Context, args []string, watchdog *Watchdog) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := pulse(ctx, args, watchdog); err != nil {
			log.FromContext(ctx).Error(err, "The agent's guard has ended")
		}
	}, pulseInterval)
}

func pulse(ctx context.Context, args []string, watchdog *Watchdog) error {
	// The name keeps a `pkill drover-agent` from hitting both.
	guard := &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{"drover-guard"}, args...), Stderr: os.Stderr}
	guard.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	pulses, err := guard.StdinPipe()
	if err != nil {
		return err
	}
	if err := guard.Start(); err != nil {
		return err
	}
	for tick := time.Tick(pulseInterval); ; <-tick {
		if step := watchdog.Stuck(); step != "" {
			log.FromContext(ctx).Error(nil, "A frozen pod waits for a step that is stuck; the guard will kill this agent", "step", step)
		} else if _, err := pulses.Write([]byte{0}); err != nil {
			return errors.Join(err, guard.Wait())
		}
	}
}

// AwaitEnd returns once the agent has closed its pulses, as its exit does. An agent
// that sends none for so long is killed, since it may hang with a pod in its hands.
func AwaitEnd(agent *os.Process, pulses io.Reader, silence time.Duration) {
	hung := time.AfterFunc(silence, func() { _ = agent.Kill() })
	defer hung.Stop()
	for buffer := make([]byte, 64); ; hung.Reset(silence) {
		if _, err := pulses.Read(buffer); err != nil {
			return
		}
	}
}

// Announce asks any guard at work in stateDir to make way. It holds until the result
// is closed, and fails if another agent runs.
func Announce(stateDir string) (io.Closer, error) {
	file, err := openPresence(stateDir)
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return nil, errors.Join(fmt.Errorf("another drover-agent uses %s: %w", stateDir, err), file.Close())
	}
	return file, nil
}

// AwaitSuccessor returns nil once an agent has announced itself. The guard must then
// exit at once: the journal makes that safe at any moment.
func AwaitSuccessor(ctx context.Context, stateDir string) error {
	file, err := openPresence(stateDir)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return wait.PollUntilContextCancel(ctx, successorPoll, false, func(context.Context) (bool, error) {
		holder := unix.Flock_t{Type: unix.F_WRLCK}
		err := unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &holder)
		return holder.Type != unix.F_UNLCK, err
	})
}

func openPresence(stateDir string) (*os.File, error) {
	return os.OpenFile(filepath.Join(stateDir, presenceFile), os.O_CREATE|os.O_RDWR, 0o600)
}
