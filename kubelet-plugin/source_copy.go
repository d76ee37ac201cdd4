package agent

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/controller/replica"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/orders"
	"drover.dev/drover/network"
	agentv1 "drover.dev/drover/proto/agent/v1"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

const progressInterval = 250 * time.Millisecond

var partKinds = map[checkpoint.PartKind]agentv1.Part_Kind{
	checkpoint.PartMemory: agentv1.Part_KIND_MEMORY,
	checkpoint.PartImages: agentv1.Part_KIND_IMAGES,
	checkpoint.PartFiles:  agentv1.Part_KIND_FILES,
}

// copy returns nil when both copies are whole and frozen.
func (s *source) copy(ctx context.Context, m *v1alpha1.PodMigration, object *corev1.Pod) error {
	ctx, cancel := s.untilObjection(ctx, m)
	defer cancel(nil)

	share, err := s.claimSpace(ctx, m)
	if err != nil {
		return err
	}
	defer share.Release()

	pod := sourcePod(object, s.record.Pod)
	trees, err := pod.Trees()
	if err != nil {
		return err
	}
	capture := checkpoint.NewCapture(s.capturingEngine(m.Spec, object), pod, trees, s.stagingDir(s.record.Attempt), s.sink())
	defer func() {
		defer s.steps.Watch(guard.Step{Name: "close", Limit: stepPatience})()
		s.flusher.Close()
		capture.Close()
	}()

	if err = s.precopy(ctx, m, capture, object); err == nil {
		err = s.pause(ctx, capture, pod)
	}
	if err != nil {
		if name := s.endedContainer(); name != "" {
			stopped := v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "a container ended during the move: %v", err)
			// Inside the pause it cannot have ended by itself.
			if err = stopped; s.record.FrozenAt.IsZero() {
				err = containerEnd(object, name, s.record.Pod, stopped)
			}
		}
		// An objection comes first, since it is what made the step fail.
		cancel(err)
		return context.Cause(ctx)
	}
	return nil
}

// untilObjection ends a context when the attempt should be given up. The deadline
// holds even while the API server is away.
func (s *source) untilObjection(ctx context.Context, m *v1alpha1.PodMigration) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.stopping, func() { cancel(s.restarted()) })
	go func() {
		defer stop()
		for deadline := m.Status.Deadline; ; {
			problem := s.awaitObjection(ctx, deadline)
			// That of an evacuation is put off while it makes progress.
			if latest := s.attempt.Latest(); problem == nil && ctx.Err() == nil && latest != nil && deadline.Before(latest.Status.Deadline) {
				deadline = latest.Status.Deadline
				continue
			}
			cancel(cmp.Or(problem, v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "the pod was still being copied")))
			return
		}
	}()
	return ctx, cancel
}

// awaitObjection returns nil at the deadline, if there is one.
func (s *source) awaitObjection(ctx context.Context, deadline *metav1.Time) (problem *v1alpha1.Problem) {
	if deadline != nil {
		var release context.CancelFunc
		ctx, release = context.WithDeadline(ctx, deadline.Time)
		defer release()
	}
	_ = s.cluster.Await(ctx, func() bool { problem = s.objection(); return problem != nil })
	return problem
}

func (s *source) objection() *v1alpha1.Problem {
	m := s.attempt.Latest()
	var pod *corev1.Pod
	if m != nil {
		pod = s.cluster.Pod(m.Namespace, m.Spec.PodName, m.Status.SourcePodUID)
	}
	return orders.SourceObjection(m, s.attempt.Number, pod)
}

func (s *source) endedContainer() string {
	for _, c := range s.record.Pod.Checkpoint().Containers {
		if _, err := c.Cgroup(); err != nil {
			return c.Name
		}
	}
	return ""
}

// precopy does all that can be done while the pod runs.
func (s *source) precopy(ctx context.Context, m *v1alpha1.PodMigration, capture *checkpoint.Capture, object *corev1.Pod) error {
	s.report.State = v1alpha1.SourceCopying
	s.client.Limit(s.bandwidth)
	defer s.showProgress(ctx)()

	s.setup.object = object
	if err := s.introduce(ctx); err != nil {
		return err
	}
	pacer := s.newPacer(ctx, m.Spec, capture)
	if err := pacer.converge(ctx); err != nil {
		return err
	}
	var err error
	if s.flusher, err = s.record.Pod.Checkpoint().NewFlusher(replica.SharedMounts(object)); err != nil {
		return err
	}
	// This leaves little for the flush in the pause.
	if err := s.flusher.Flush(ctx); err != nil {
		return err
	}
	if err := s.hold(ctx, object); err != nil {
		return err
	}
	if err := capture.Prepare(ctx); err != nil {
		return err
	}
	if stdio := capture.Launchable(); stdio != nil {
		if err := s.client.Launch(ctx, stdio); err != nil {
			return err
		}
	}
	s.departure = s.keeper.Depart(connectionsKey(m), m.Spec.Connections, s.record.Pod.Network(), s.lock, s.client.Conn())
	if err := s.departure.Rehearse(ctx); err != nil {
		return err
	}
	// Further rounds take what changed during all that.
	if err := pacer.converge(ctx); err != nil {
		return err
	}
	return s.departure.Drain(ctx)
}

// showProgress publishes the bytes sent until stop is called. It is silent in the
// pause, which the API server's work would lengthen on a small cluster.
func (s *source) showProgress(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	report := s.report
	running.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			report.SentBytes, report.Rounds, report.Resumptions = s.client.SentBytes(), s.rounds.Load(), s.client.Resumptions()
			_ = cluster.PublishOnce(ctx, s.attempt, report)
		}, progressInterval)
	})
	return func() { cancel(); running.Wait() }
}

// introduce tells the target what the pod's network needs, and learns its addresses.
func (s *source) introduce(ctx context.Context) error {
	pod := s.record.Pod.Network()
	setup, err := s.encodeSetup()
	if err != nil {
		return err
	}
	s.setup.encoded = setup
	if s.setup.bound, err = boundAddresses(pod); err != nil {
		return err
	}
	response, err := s.client.Begin(ctx, &agentv1.BeginRequest{NetworkSetup: setup, BoundAddresses: s.setup.bound})
	if err != nil {
		return err
	}
	s.record.ForwardTo, err = parseAddresses(response.GetAddresses())
	return err
}

func boundAddresses(pod network.Pod) (texts []string, err error) {
	used, err := network.UsedAddresses(pod)
	for _, address := range used {
		texts = append(texts, address.String())
	}
	return texts, err
}

func parseAddresses(texts []string) ([]netip.Addr, error) {
	addresses := make([]netip.Addr, len(texts))
	for i, text := range texts {
		if err := addresses[i].UnmarshalText([]byte(text)); err != nil {
			return nil, err
		}
	}
	return addresses, nil
}

// hold shields the pod from its kubelet, and looks at it once more: it has run on
// since preflight.
func (s *source) hold(ctx context.Context, object *corev1.Pod) error {
	pod := s.record.Pod
	if s.record.Engine == v1alpha1.EngineCRIU {
		if err := fence.Node.Set(string(pod.UID)); err != nil {
			return err
		}
		if err := callShim(ctx, pod, shimv1.PodService.Hold, &shimv1.HoldRequest{Commands: execCommands(object)}); err != nil {
			return err
		}
	}
	if err := s.responder.Divert(pod.Network()); err != nil {
		return err
	}
	findings, err := inspectRunning(ctx, object, pod)
	// Sessions are ended only for a pod that can move. What they leave behind is inspected too.
	if err == nil && objectionTo(findings, s.target) == nil {
		latest := cmp.Or(s.cluster.Pod(pod.Namespace, pod.Name, pod.UID), object)
		if s.report.EndedSessions, err = endSessions(ctx, s.runtime, latest); err == nil && s.report.EndedSessions > 0 {
			findings, err = inspectRunning(ctx, object, pod)
		}
	}
	if err != nil {
		return err
	}
	if err := objectionTo(findings, s.target); err != nil {
		return err
	}
	s.noteStreams(ctx)
	if err := s.introduce(ctx); err != nil {
		return err
	}
	s.lock, err = network.PrepareLock(pod.Network())
	return err
}
