package source

import (
	"cmp"
	"context"
	"io"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/attempt"

	agentv1 "drover.dev/drover/proto/agent/v1"
)

// copier captures a pod into its sink: the target, and in a sequential move this node's disk too.
type copier struct {
	*books
	Leaving
	peer    Peer
	storing storing
	object  *corev1.Pod
	// target is as it was when the attempt began. For a pod that is stored, it is this node.
	target *v1alpha1.MigrationNode

	// introduction is what the target was last told.
	introduction *agentv1.BeginRequest
	// spool is nil unless the move is sequential.
	spool Spool
}

// copy returns nil when both copies are whole and frozen.
func (c *copier) copy(ctx context.Context, m *v1alpha1.PodMigration) (err error) {
	ctx, giveUp := untilObjection(ctx, c.Handle, m.Status.Deadline)
	defer giveUp(nil)
	defer context.AfterFunc(c.host.Stopping, func() { giveUp(c.host.Restarted()) })()
	if m.Status.Sequential {
		if c.spool, err = c.Disk.NewSpool(); err != nil {
			return err
		}
		c.storing.spool = c.spool
	}
	capture, err := c.Pod.Capture(ctx, m, c.object, c.report, c.sink())
	if err != nil {
		return err
	}
	defer func() {
		defer c.watch("close")()
		capture.Close()
	}()

	if m.Status.Phase == v1alpha1.PhaseStandby {
		if m, err = c.standBy(ctx, m, capture); err == nil {
			timed, release := untilObjection(ctx, c.Handle, m.Status.Deadline)
			defer release(nil)
			defer context.AfterFunc(timed, func() { giveUp(context.Cause(timed)) })()
		}
	}
	var lastRound time.Duration
	if err == nil {
		lastRound, err = c.precopy(ctx, m, capture)
	}
	if err == nil {
		err = c.pause(ctx, capture, lastRound, pauseWork{capture.Deliver, c.store, c.peer.Restore})
	}
	if err == nil {
		log.FromContext(ctx).Info("Both copies are frozen", "steps", c.report.Pause.Steps)
		return nil
	}
	// An objection comes first, since it is what made the step fail.
	giveUp(c.explain(err))
	return context.Cause(ctx)
}

// explain blames a failure on a container that has ended, if one has.
func (c *copier) explain(err error) error {
	name := c.Pod.MissingContainer()
	if name == "" {
		return err
	}
	stopped := v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "a container ended during the move: %v", err)
	// Inside the pause it cannot have ended by itself.
	if c.record.FrozenAt.IsZero() {
		return ContainerEnd(c.object, name, c.record.Pod, stopped)
	}
	return stopped
}

func (c *copier) sink() state.Sink {
	send := func(ctx context.Context, part state.Part, write func(io.Writer) error) error {
		return c.peer.Send(ctx, attempt.EncodePart(part), write)
	}
	if c.spool == nil {
		return send
	}
	return c.spool.Tee(send)
}

// precopy does all that can be done while the pod runs. It returns how long its last pass over the pod took.
func (c *copier) precopy(ctx context.Context, m *v1alpha1.PodMigration, capture Capture) (time.Duration, error) {
	c.report.State = v1alpha1.SourceCopying
	defer c.showProgress(ctx, c.peer)()

	if err := c.Network.Reserve(ctx, c.report.Addresses); err != nil {
		return 0, err
	}
	if err := c.introduce(ctx); err != nil {
		return 0, err
	}
	pacer := newPacer(ctx, c.books, c.peer, capture, m, c.object)
	err := inOrder(ctx,
		pacer.converge,
		c.storing.beforePause,
		c.awaitHerald,
		func(ctx context.Context) error { return c.Pod.Announce(ctx, cmp.Or(c.Current(), m), c.object) },
		// This leaves little for the flush in the pause.
		capture.Flush,
		c.hold,
		capture.Prepare,
		func(ctx context.Context) error { return c.launch(ctx, capture.Launchable()) },
		func(ctx context.Context) error { return c.Network.Rehearse(ctx, m.ConnectionPolicy(), c.peer.Conn()) },
		// Further rounds take what changed during all that.
		pacer.converge,
		c.Network.Drain,
	)
	return pacer.lastRound, err
}

// awaitHerald does not count on the controller to end the wait.
func (c *copier) awaitHerald(ctx context.Context) error {
	patience, cancel := context.WithTimeout(ctx, v1alpha1.HeraldPatience)
	defer cancel()
	c.Await(patience, func(m *v1alpha1.PodMigration) bool { return !m.Status.Ledger.Herald.Awaited })
	return ctx.Err()
}

// inOrder stops at the first step that fails.
func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) launch(ctx context.Context, stdio map[string][]byte) error {
	if stdio == nil {
		return nil
	}
	return c.peer.Launch(ctx, stdio)
}

// introduce tells the target what the pod's network needs, and learns its addresses.
func (c *copier) introduce(ctx context.Context) (err error) {
	if c.introduction, err = c.Network.Describe(ctx, c.object); err != nil {
		return err
	}
	response, err := c.peer.Begin(ctx, c.introduction)
	if err != nil {
		return err
	}
	c.record.ForwardTo, err = attempt.DecodeAddresses(response.GetAddresses())
	return err
}

// hold shields the pod from its kubelet, and looks at it once more: it has run on since preflight.
func (c *copier) hold(ctx context.Context) error {
	pod := c.Pod
	if c.record.Engine == v1alpha1.EngineCRIU {
		if err := pod.Fence(); err != nil {
			return err
		}
		if err := pod.Hold(ctx, c.object, false); err != nil {
			return err
		}
	}
	if err := c.Network.Divert(); err != nil {
		return err
	}
	findings, err := pod.Inspect(ctx, c.object)
	// Sessions are ended only for a pod that can move. What they leave behind is inspected too.
	if err == nil && objectionTo(findings, c.target) == nil {
		latest := cmp.Or(c.Cached(c.record.Pod), c.object)
		if c.report.EndedSessions, err = pod.EndSessions(ctx, latest); err == nil && c.report.EndedSessions > 0 {
			findings, err = pod.Inspect(ctx, c.object)
		}
	}
	if err := cmp.Or(err, objectionTo(findings, c.target)); err != nil {
		return err
	}
	pod.NoteAttaches(ctx)
	if c.report.APIClient, err = c.Network.CallsAPI(); err != nil {
		return err
	}
	if err := c.introduce(ctx); err != nil {
		return err
	}
	return c.Network.PrepareLock()
}
