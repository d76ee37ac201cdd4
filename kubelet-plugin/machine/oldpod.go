package machine

import (
	"context"
	"errors"
	"os"
	"slices"

	"k8s.io/utils/ptr"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/checkpoint/state/spool"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/hooks"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/source"
	"drover.dev/drover/kubelet-plugin/target"

	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

// oldPod implements source.Pod.
type oldPod struct {
	pod     journal.Pod
	engine  v1alpha1.Engine
	engines func(v1alpha1.Engine, memory.Options) checkpoint.Engine
	dir     folder
	// arriving is the target's folder, in a move within this node.
	arriving folder
	runtime  *node.Runtime
	kubelet  node.Kubelet
	api      client.Client
	prover   *Prover
	space    space
	haste    haste
	// streams are the node's from before the pause.
	streams node.Streams
}

func (p *oldPod) Fence() error { return fence.Node.Set(string(p.pod.UID)) }

func (p *oldPod) Unfence() error { return fence.Node.Clear(string(p.pod.UID)) }

func (p *oldPod) Fenced() bool { return fence.Node.IsSet(string(p.pod.UID)) }

func (p *oldPod) Hold(ctx context.Context, object *corev1.Pod, brief bool) error {
	return callShim(ctx, p.pod, shimv1.PodService.Hold, &shimv1.HoldRequest{Commands: target.ExecCommands(object), Brief: brief})
}

func (p *oldPod) Release(ctx context.Context) error {
	return tellShim(ctx, p.pod, shimv1.PodService.Release)
}

func (p *oldPod) WatchDisks(disks []v1alpha1.Disk) func(context.Context) error {
	return p.kubelet.WatchDisks(p.api, p.pod.UID, disks)
}

func (*oldPod) Announce(ctx context.Context, m *v1alpha1.PodMigration, object *corev1.Pod) error {
	return hooks.BeforeMove(ctx, m, object)
}

func (p *oldPod) Inspect(ctx context.Context, object *corev1.Pod) (preflight.Findings, error) {
	return inspectRunning(ctx, object, p.pod)
}

func (p *oldPod) Images(ctx context.Context, object *corev1.Pod) (map[string]string, error) {
	return p.runtime.Images(ctx, object, p.pod)
}

func (p *oldPod) Capture(ctx context.Context, m *v1alpha1.PodMigration, object *corev1.Pod, measured v1alpha1.SourceReport, to state.Sink) (source.Capture, error) {
	c := &capture{pod: sourcePod(object, p.pod), shared: replacement.SharedMounts(object), prover: p.prover}
	p.haste.yield(ctx)
	c.hasten, c.relax = func() { p.haste.begin(ctx) }, func() { p.haste.end(ctx) }
	trees, err := c.pod.Trees()
	if err := errors.Join(err, p.dir.logInFullIf(m.Status.Ledger.Faults > 0)); err != nil {
		return nil, err
	}
	var need budget.Need
	// The Runc engine stores its checkpoint only if the target aborts, and must have the room then.
	if m.Status.Sequential || p.engine == v1alpha1.EngineRunc {
		need.Staged = measured.StagedBytes()
	}
	if p.engine == v1alpha1.EngineKubelet {
		// containerd writes the checkpoint, and then an archive of it.
		need.Placed = 2 * measured.MemoryBytes
	}
	if need != (budget.Need{}) {
		need.Lasting = m.Spec.Standby != ""
		waiting := func() { log.FromContext(ctx).Info("Waiting for room for the checkpoint") }
		if c.share, err = p.space.now(ctx).Reserve(ctx, string(p.dir), 0, need, waiting); err != nil {
			return nil, err
		}
	}
	verify := ptr.Deref(m.Terms().VerifyMemory, false) || object.Annotations[v1alpha1.AnnotationVerifyMemory] == "true"
	engine := p.engines(p.engine, memory.Options{Tracking: p.prover.proven().Tracking, Verify: verify})
	c.Capture = checkpoint.NewCapture(engine, c.pod, trees, string(p.dir), to)
	if !reusesMemory(m) {
		return c, nil
	}
	// The target has parked, so the spare is in its folder or never will be.
	if err := c.Reuse(ctx, string(p.arriving)); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (p *oldPod) Redeliver(ctx context.Context, object *corev1.Pod, to state.Sink) error {
	if !p.engine.OnStockRuntime() {
		return errors.ErrUnsupported
	}
	return checkpoint.Redeliver(ctx, p.engines(p.engine, memory.Options{}), sourcePod(object, p.pod), string(p.dir), to)
}

func (p *oldPod) Thaw(ctx context.Context) error {
	return checkpoint.Thaw(ctx, p.engines(p.engine, memory.Options{}), p.pod.Checkpoint(), string(p.dir))
}

func (p *oldPod) MissingContainer() string {
	for _, c := range p.pod.Checkpoint().Containers {
		if _, err := c.Cgroup(); err != nil {
			return c.Name
		}
	}
	return ""
}

func (p *oldPod) Gone() bool {
	return !slices.ContainsFunc(p.pod.Checkpoint().Containers, func(c checkpoint.Container) bool { return !c.Ended() })
}

func (p *oldPod) SandboxEnded(ctx context.Context) bool {
	_, err := p.runtime.SandboxID(ctx, p.pod.UID)
	return errors.Is(err, node.ErrNoSandbox)
}

// oldDisk implements source.Disk.
type oldDisk struct {
	pod journal.Pod
	dir folder
	// toStore means that nothing is ever restored from the spool itself.
	toStore bool
}

func (d oldDisk) NewSpool() (source.Spool, error) {
	if err := d.RemoveSpool(); err != nil {
		return nil, err
	} else if d.toStore {
		return spool.NewFleeting(d.dir.spool())
	}
	return spool.New(d.dir.spool())
}

func (d oldDisk) Sealed() bool {
	_, err := spool.Open(d.dir.spool())
	return err == nil
}

func (d oldDisk) RemoveSpool() error { return os.RemoveAll(d.dir.spool()) }

func (d oldDisk) RemoveArchives() error {
	return checkpoint.RemoveArchives(d.pod.Checkpoint(), string(d.dir))
}

func (d oldDisk) Remove() error { return checkpoint.RemoveWorkDir(string(d.dir)) }
