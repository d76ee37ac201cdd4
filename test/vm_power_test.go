//go:build vm

package test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

func requireVMs(t *testing.T) {
	t.Helper()
	require.NotNil(t, lab.VM, "this test needs `bin/lab up --vm`")
}

func uptime(t *testing.T, node *cluster.Machine) time.Duration {
	t.Helper()
	uptime, err := time.ParseDuration(on(t, node, `read seconds _ </proc/uptime; echo ${seconds}s`))
	require.NoError(t, err)
	return uptime
}

// powerOff cuts a node's power until boot is called or the test ends. boot returns when the node can take pods again.
func powerOff(t *testing.T, node *cluster.Machine) (boot func()) {
	t.Helper()
	require.NoError(t, node.PowerOff())
	off := time.Now()
	boot = sync.OnceFunc(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		require.NoError(t, node.PowerOn(ctx))
		// What atCRIUStage set up is half gone with /run.
		on(t, node, "rm -f /etc/criu/default.conf")
		eventually(t, func() error {
			var lease coordinationv1.Lease
			if err := api.Get(ctx, client.ObjectKey{Namespace: corev1.NamespaceNodeLease, Name: node.Name}, &lease); err != nil {
				return err
			}
			return expect(lease.Spec.RenewTime.After(off.Add(5*time.Second)), "the kubelet of %s has not come back", node.Name)
		})
		for _, kind := range []string{"node", "migrationnode"} {
			_, err := cluster.Output(lab.Kubectl(ctx, "wait", "--for=condition=Ready", "--timeout="+patience.String(), kind, node.Name))
			require.NoError(t, err)
		}
	})
	t.Cleanup(boot)
	return boot
}

func TestVMNodesAreWhatUsersRun(t *testing.T) {
	requireVMs(t)
	assert.Regexp(t, `\+deb13.*-cloud-`, on(t, node1, "uname -r"))
	assert.Equal(t, "cgroup2fs", on(t, node1, "stat -fc %T /sys/fs/cgroup"))
	assert.Equal(t, "active", on(t, node1, "systemctl is-active kubepods.slice"), "the kubelet's cgroup driver is systemd")
	assert.Equal(t, "/opt/drover/bin/drover-agent", on(t, node1, "readlink /proc/$(systemctl show --value -p MainPID drover-agent)/exe"))
	assert.NotContains(t, on(t, node1, "cat /etc/systemd/system/drover-agent.service.d/*"), "ExecStart")
}

// Both nodes lose power with the pod frozen on one and restored on the other: first the target, then the source.
func TestVMPowerCutInThePause(t *testing.T) {
	requireVMs(t)
	s := newSpace(t)
	pod := subjectPod("subject")
	w := s.witness(pod)
	pod = s.start(pod)
	before := s.state(pod)

	stall := stallAt(t, node2, afterRestore)
	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	// Without it, the reboot would clean up much of what Drover must.
	require.NoError(t, node2.Sync(t.Context()))
	boot := powerOff(t, node2)
	s.requireSame(addressOf(pod, subjectPort), before) // The source thaws by itself.
	boot()
	m = w.checkOwnGuarantees(m)
	t.Logf("with the target off: %s after %d attempts: %s: %s", m.Status.Phase, m.Status.Attempt, m.Status.Reason, m.Status.Message)
	source, target := node1, node2
	if movedLive(m) {
		// The node came back in time for another attempt.
		assert.Greater(t, m.Status.Attempt, int32(1))
		pod, source, target = s.pod(m.Status.TargetPod), node2, node1
	} else {
		assert.Contains(t, []v1alpha1.Reason{v1alpha1.ReasonTargetUnschedulable, v1alpha1.ReasonTransferFailed, v1alpha1.ReasonNodeNotCapable}, m.Status.Reason)
	}
	s.requireSame(addressOf(pod, subjectPort), before)

	stall = stallAt(t, target, afterRestore)
	m = s.begin(live(pod, target.Name))
	stall.awaitReached()
	require.NoError(t, source.Sync(t.Context()))
	boot = powerOff(t, source)
	stall.lift()
	boot()
	m = w.checkGuarantees(m)
	t.Logf("with the source off: %s: %s", m.Status.Reason, m.Status.Message)
	// The source finds its copy gone and fenced, and says go.
	require.True(t, movedLive(m), m.Status.Message)
	s.requireSame(addressOf(s.pod(m.Status.TargetPod), subjectPort), before)
}
