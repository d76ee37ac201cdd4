package agent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/checkpoint/selftest"
	"drover.dev/drover/internal/version"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/machine"
	"drover.dev/drover/kubelet-plugin/node"
)

// publishInterval is how often the free room is measured, a failed self-test is
// repeated, and a deleted MigrationNode comes back.
const publishInterval = 30 * time.Second

// taintedInterval is how often the agent looks whether a Node with TaintNotReady can be prepared.
const taintedInterval = time.Second

// runtimeInterval is how often the agent asks whether containerd has the Drover runtime.
const runtimeInterval = 5 * time.Second

// publish keeps the node's MigrationNode and its LabelRuntime true. It writes only on change.
func publish(ctx context.Context, m *machine.Machine, port uint16) error {
	facts := v1alpha1.MigrationNodeStatus{PublicKey: m.Identity.Public, SealingKey: m.Identity.SealingKey(), AgentVersion: version.Version, Limits: m.Limits}
	if err := facade.Check(); err != nil {
		log.FromContext(ctx).Error(err, "This node cannot keep inode numbers and start times; pods that rely on them will not move here")
	} else {
		facts.Features = append(facts.Features, v1alpha1.FeatureFacade)
	}
	facts.Protocol = v1alpha1.OwnProtocol()
	var ready metav1.Condition
	var hasRuntime *bool // Nil until containerd has answered.
	runtimeChanges := m.Runtime.FollowDrover(ctx, runtimeInterval)
	for due, tick := true, time.Tick(publishInterval); ; {
		if due && ready.Status != metav1.ConditionTrue {
			// A test that the agent's own stop cut short says nothing of the node, and
			// `drover-agent install` would take its result for the next agent's.
			if ready = prove(ctx, m.Prover, &facts); ctx.Err() != nil {
				return ctx.Err()
			}
			noteSelfTest(ctx, ready)
		}
		var soon <-chan time.Time
		err := attempt.Retry(ctx, "publish the MigrationNode", func() error {
			own, address, err := node.Own(ctx, m.API, m.Name)
			if err != nil {
				return err
			}
			// A Node that was deleted comes back with the kubelet's labels alone.
			if hasRuntime != nil && *hasRuntime != (own.Labels[v1alpha1.LabelRuntime] == "true") {
				if err := node.Label(ctx, m.API, own.Name, *hasRuntime); err != nil {
					return err
				}
			}
			m.Addresses.Follow(own)
			// A containerd that is down must not hold up the rest.
			if name, err := m.Addresses.Network(ctx); err == nil {
				facts.HostLocalNetwork = name
			}
			if facts.Prepared = false; ptr.Deref(hasRuntime, false) && slices.ContainsFunc(own.Spec.Taints, v1alpha1.IsNotReadyTaint) {
				soon = time.After(taintedInterval)
				if facts.Prepared, err = prepare(ctx, m, own); err != nil {
					return err
				}
			}
			facts.Address = netip.AddrPortFrom(address, port).String()
			return publishOnce(ctx, m, own, facts, ready)
		})
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-m.Keeper.NetworksChanged():
			due = false
		case has := <-runtimeChanges:
			if hasRuntime, due = &has, false; !has {
				log.FromContext(ctx).Info("containerd has no runtime named drover, so no Drover pod is scheduled here; run `drover-agent install`")
			}
		case <-soon:
			due = false
		case <-tick:
			due = true
		}
	}
}

func prove(ctx context.Context, prover *machine.Prover, facts *v1alpha1.MigrationNodeStatus) metav1.Condition {
	var proof selftest.Result
	err := node.Describe(facts)
	if err == nil {
		proof, err = prover.Prove(ctx)
	}
	if err != nil {
		if ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "The self-test failed; no pod will move live from or to this node")
		}
		return metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: "SelfTestFailed",
			Message: v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeNotCapable).Message,
		}
	}
	facts.Tracking = v1alpha1.Tracking(proof.Tracking)
	log.FromContext(ctx).Info("The self-test passed", "criu", facts.CRIUVersion, "tracking", proof.Tracking, "pause", proof.Pause)
	return metav1.Condition{
		Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: "SelfTestPassed",
		Message: "A test program was dumped and restored on this node.",
	}
}

// prepare reports false until the Node is ready, since its CNI has no configuration before.
func prepare(ctx context.Context, m *machine.Machine, own *corev1.Node) (bool, error) {
	if !slices.ContainsFunc(own.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	}) {
		return false, nil
	}
	return true, m.Addresses.Pass(ctx)
}

func publishOnce(ctx context.Context, m *machine.Machine, own *corev1.Node, facts v1alpha1.MigrationNodeStatus, ready metav1.Condition) error {
	disk, memory, err := m.Room(ctx)
	if err != nil {
		return err
	}
	if facts.Networks, err = m.Keeper.Networks(ctx, own.Spec.PodCIDRs); err != nil {
		return err
	}
	published := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: own.Name}}
	_, err = controllerutil.CreateOrUpdate(ctx, m.API, published, func() error {
		published.OwnerReferences = []metav1.OwnerReference{{APIVersion: corev1.SchemeGroupVersion.String(), Kind: "Node", Name: own.Name, UID: own.UID}}
		facts.FreeDiskBytes = unlessClose(published.Status.FreeDiskBytes, disk)
		facts.FreeMemoryBytes = unlessClose(published.Status.FreeMemoryBytes, memory)
		facts.Conditions = published.Status.Conditions
		meta.SetStatusCondition(&facts.Conditions, ready)
		published.Status = facts
		return nil
	})
	return err
}

// unlessClose keeps the old figure while the new one is within a tenth of it.
func unlessClose(old, now int64) int64 {
	if max(old-now, now-old) <= old/10 {
		return old
	}
	return now
}
