package simulation

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/source"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

var errEnded = errors.New("a container has ended")

func (m machine) Find(ctx context.Context, migration *v1alpha1.PodMigration) (*corev1.Pod, journal.Pod, v1alpha1.Engine, error) {
	object := &corev1.Pod{}
	if err := m.API().Get(ctx, client.ObjectKey{Name: migration.Spec.PodName}, object); client.IgnoreNotFound(err) != nil {
		return nil, journal.Pod{}, "", err
	}
	if object.UID != migration.Status.SourcePodUID {
		return nil, journal.Pod{}, "", v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "the pod is gone")
	}
	pod := m.old().describe()
	if len(pod.Containers) < m.containers {
		return nil, pod, "", v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "a container is not running")
	}
	return object, pod, m.engine, nil
}

func (m machine) Preflight(ctx context.Context, handle attempt.Handle, migration *v1alpha1.PodMigration) v1alpha1.SourceReport {
	_, pod, engine, err := m.Find(ctx, migration)
	report := v1alpha1.SourceReport{Attempt: handle.Number, State: v1alpha1.SourceChecked, Engine: engine, Images: imagesOf(pod)}
	if err != nil {
		report.State, report.CleanedUp, report.Problems = v1alpha1.SourceRefused, true, []v1alpha1.Problem{*v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)}
	}
	return report
}

func (m machine) Leave(record journal.Record) source.Leaving {
	old := oldPod{m.agent, m.locate(record.Pod), record.Attempt.Number}
	return source.Leaving{Pod: old, Network: departure{old}, Disk: disk{m.agent, record.Attempt.Number}}
}

// oldPod implements source.Pod.
type oldPod struct {
	*agent
	it      located
	attempt int32
}

// touch is a step that needs the containers.
func (o oldPod) touch(ctx context.Context, action string, effect func()) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return o.do(action, fails, func() error {
		if o.it.missing() != nil {
			return errEnded
		}
		effect()
		return nil
	})
}

func (o oldPod) Fence() error {
	return o.do("fence the pod", fails, func() error { o.it.fenced = true; return nil })
}

func (o oldPod) Unfence() error { return o.change("lift the fence", func() { o.it.fenced = false }) }

func (o oldPod) Fenced() bool { return o.it.fenced }

func (o oldPod) Hold(ctx context.Context, _ *corev1.Pod, _ bool) error {
	return o.touch(ctx, "hold the pod", func() { o.it.mode = holding })
}

func (o oldPod) Release(context.Context) error {
	return o.change("release the pod", func() {
		if shim := o.it.shim(); shim.mode == holding {
			shim.mode = ordinary
		}
	})
}

func (oldPod) Announce(context.Context, *v1alpha1.PodMigration, *corev1.Pod) error { return nil }

func (o oldPod) Inspect(ctx context.Context, _ *corev1.Pod) (preflight.Findings, error) {
	return preflight.Findings{}, o.touch(ctx, "inspect the pod", func() {})
}

func (oldPod) EndSessions(context.Context, *corev1.Pod) (int32, error) { return 0, nil }

func (oldPod) NoteAttaches(context.Context) {}

func (o oldPod) Images(context.Context, *corev1.Pod) (map[string]string, error) {
	return imagesOf(o.it.as), nil
}

func (o oldPod) Capture(_ context.Context, _ *v1alpha1.PodMigration, _ *corev1.Pod, _ v1alpha1.SourceReport, to state.Sink) (source.Capture, error) {
	return capture{o, to}, o.change("make its folder", func() { o.node.folder(o.attempt) })
}

func (o oldPod) Redeliver(ctx context.Context, _ *corev1.Pod, to state.Sink) error {
	return capture{o, to}.Deliver(ctx)
}

func (o oldPod) Thaw(context.Context) error {
	return o.do("thaw the pod", fails, func() error {
		o.captured, o.it.original = false, o.it.original || !o.committed()
		if o.it.shim().turn(frozen, running) {
			o.thawed()
		}
		return nil
	})
}

func (o oldPod) Kill(context.Context) (int32, error) {
	return 0, o.change("kill the old pod", func() { o.it.shim().turn(frozen, exited) })
}

func (o oldPod) MissingContainer() string { return cmp.Or(o.it.missing()...) }

func (o oldPod) Gone() bool { return len(o.it.missing()) == o.containers }

func (o oldPod) SandboxEnded(context.Context) bool { return o.it.id == 0 }

// capture implements source.Capture.
type capture struct {
	oldPod
	to state.Sink
}

func (capture) Pace(context.Context, bool) (memory.Tracking, time.Duration) {
	return memory.Hashing, time.Second
}

// pass sends the memory and the files as they are now.
func (c capture) pass(ctx context.Context) error {
	if c.it.missing() != nil {
		return errEnded
	}
	return send(ctx, c.to, c.it.ranUntil, append(c.partsOf(state.KindMemory), filesPart)...)
}

func (c capture) Precopy(ctx context.Context) error { return c.pass(ctx) }

func (capture) Census() checkpoint.Census { return checkpoint.Census{} }

func (capture) Tally() memory.Tally { return memory.Tally{} }

func (capture) SlowDown(int64) error { return nil }

func (c capture) Flush(ctx context.Context) error {
	return c.touch(ctx, "flush the volumes", func() { c.flushed = c.it.ranUntil })
}

func (capture) Prepare(context.Context) error { return nil }

func (capture) Launchable() map[string][]byte { return map[string][]byte{} }

func (c capture) Freeze(ctx context.Context) error {
	return c.touch(ctx, "freeze the pod", func() { c.it.turn(running, frozen); c.captured = true })
}

// Dump misses what a pod's kernel goes on acknowledging without the lock.
func (c capture) Dump(ctx context.Context) error {
	return c.touch(ctx, "dump the pod", func() {
		if c.it.locked {
			c.node.folder(c.attempt).dumped = c.it.ranUntil
		}
	})
}

func (capture) InspectFrozen() (preflight.Findings, error) { return preflight.Findings{}, nil }

func (c capture) Deliver(ctx context.Context) error {
	if err := send(ctx, c.to, c.node.folders[c.attempt].dumped, c.partsOf(state.KindImages)...); err != nil {
		return err
	}
	return c.pass(ctx)
}

func (c capture) Settle() error { return c.touch(c.lifetime, "settle", func() {}) }

func (c capture) Rewind(ctx context.Context) error { return c.Thaw(ctx) }

func (capture) Restart(context.Context) error { return nil }

func (capture) VerifyMemory() {}

func (capture) Close() {}

// departure implements source.Network, for a pod without connections.
type departure struct{ oldPod }

func (departure) Reserve(context.Context, v1alpha1.AddressPlan) error { return nil }

func (departure) PlanAddresses(context.Context, *v1alpha1.PodMigration, *corev1.Pod) (v1alpha1.AddressPlan, error) {
	return v1alpha1.AddressPlan{}, nil
}

func (departure) CallsAPI() (bool, error) { return false, nil }

func (departure) Describe(context.Context, *corev1.Pod) (*agentv1.BeginRequest, error) {
	return &agentv1.BeginRequest{}, nil
}

func (departure) Outdated(*corev1.Pod, *agentv1.BeginRequest) (bool, error) { return false, nil }

func (d departure) Divert() error {
	return d.touch(d.lifetime, "divert the probes", func() { d.it.diverted = true })
}

func (d departure) Undivert() error {
	return d.change("let the probes through", func() { d.it.shim().diverted = false })
}

func (departure) PrepareLock() error { return nil }

func (departure) Rehearse(context.Context, v1alpha1.ConnectionPolicy, grpc.ClientConnInterface) error {
	return nil
}

func (departure) Drain(context.Context) error { return nil }

func (d departure) Lock(ctx context.Context) error {
	return d.touch(ctx, "lock the network", func() { d.it.locked = true })
}

func (departure) AwaitOffer() (*v1alpha1.ConnectionReport, error) { return nil, nil }

func (departure) Offered() (attempt.Connections, error) { return attempt.Connections{}, nil }

func (departure) Connections() (attempt.Connections, error) { return attempt.Connections{}, nil }

func (d departure) Unlock() error {
	return d.change("unlock the network", func() { d.it.shim().locked = false })
}

func (departure) Forward(context.Context, []netip.Addr) (*v1alpha1.ConnectionReport, error) {
	return nil, nil
}

func (departure) Abandon([]netip.Addr) error { return nil }

func (departure) ForgetClosed() error { return nil }

func (departure) Opened() int64 { return 0 }

func (departure) ResetForwarded() error { return nil }

func (departure) Close() {}

// WatchDisks has nothing to do, since the model has no attachments.
func (oldPod) WatchDisks([]v1alpha1.Disk) func(context.Context) error {
	return func(context.Context) error { return nil }
}
