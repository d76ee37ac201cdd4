package vm

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func requireVMs(t *testing.T) {
	t.Helper()
	require.NotNil(t, Lab.VM, "this test needs `bin/lab up --vm`")
}

func uptime(t *testing.T, node *cluster.Machine) time.Duration {
	t.Helper()
	uptime, err := time.ParseDuration(On(t, node, `read seconds _ </proc/uptime; echo ${seconds}s`))
	require.NoError(t, err)
	return uptime
}

// powerOff cuts a node's power until boot is called or the test ends. boot returns when the node can take pods again.
func powerOff(t *testing.T, node *cluster.Machine) (boot func()) {
	t.Helper()
	require.NoError(t, node.PowerOff())
	off := time.Now()
	boot = sync.OnceFunc(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		require.NoError(t, node.PowerOn(ctx))
		// What atCRIUStage set up is half gone with /run.
		On(t, node, "rm -f /etc/criu/default.conf")
		Eventually(t, func() error {
			var lease coordinationv1.Lease
			if err := API.Get(ctx, client.ObjectKey{Namespace: corev1.NamespaceNodeLease, Name: node.Name}, &lease); err != nil {
				return err
			}
			return Expect(lease.Spec.RenewTime.After(off.Add(5*time.Second)), "the kubelet of %s has not come back", node.Name)
		})
		for _, kind := range []string{"node", "migrationnode"} {
			_, err := cluster.Output(Lab.Kubectl(ctx, "wait", "--for=condition=Ready", "--timeout="+Patience.String(), kind, node.Name))
			require.NoError(t, err)
		}
	})
	t.Cleanup(boot)
	return boot
}

func TestVMNodesAreWhatUsersRun(t *testing.T) {
	requireVMs(t)
	assert.Regexp(t, `\+deb13.*-cloud-`, On(t, Node1, "uname -r"))
	assert.Equal(t, "cgroup2fs", On(t, Node1, "stat -fc %T /sys/fs/cgroup"))
	assert.Equal(t, "active", On(t, Node1, "systemctl is-active kubepods.slice"), "the kubelet's cgroup driver is systemd")
	assert.Equal(t, "/opt/drover/bin/drover-agent", On(t, Node1, "readlink /proc/$(systemctl show --value -p MainPID drover-agent)/exe"))
	assert.NotContains(t, On(t, Node1, "cat /etc/systemd/system/drover-agent.service.d/*"), "ExecStart")
}

// Both nodes lose power with the pod frozen on one and restored on the other: first the target, then the source.
func TestVMPowerCutInThePause(t *testing.T) {
	requireVMs(t)
	s := NewSpace(t)
	pod := SubjectPod("subject")
	w := s.Witness(pod)
	pod = s.Start(pod)
	before := s.State(pod)

	stall := StallAt(t, Node2, AfterRestore)
	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	// Without it, the reboot would clean up much of what Drover must.
	require.NoError(t, Node2.Sync(t.Context()))
	boot := powerOff(t, Node2)
	s.RequireSame(AddressOf(pod, SubjectPort), before) // The source thaws by itself.
	boot()
	m = w.CheckOwnGuarantees(m)
	t.Logf("with the target off: %s after %d attempts: %s: %s", m.Status.Phase, m.Status.Attempt, m.Status.Reason, m.Status.Message)
	source, target := Node1, Node2
	if MovedLive(m) {
		// The node came back in time for another attempt.
		assert.Greater(t, m.Status.Attempt, int32(1))
		pod, source, target = s.Pod(m.Status.TargetPod), Node2, Node1
	} else {
		assert.Contains(t, []v1alpha1.Reason{v1alpha1.ReasonTargetUnschedulable, v1alpha1.ReasonTransferFailed, v1alpha1.ReasonNodeNotCapable}, m.Status.Reason)
	}
	s.RequireSame(AddressOf(pod, SubjectPort), before)

	stall = StallAt(t, target, AfterRestore)
	m = s.Begin(Live(pod, target.Name))
	stall.AwaitReached()
	require.NoError(t, source.Sync(t.Context()))
	boot = powerOff(t, source)
	stall.Lift()
	boot()
	m = w.CheckGuarantees(m)
	t.Logf("with the source off: %s: %s", m.Status.Reason, m.Status.Message)
	// The source finds its copy gone and fenced, and says go.
	require.True(t, MovedLive(m), m.Status.Message)
	s.RequireSame(AddressOf(s.Pod(m.Status.TargetPod), SubjectPort), before)
}

func TestVMAKeptAddressOutlastsReboots(t *testing.T) {
	requireVMs(t)
	s := NewSpace(t)
	pod := SubjectPod("subject")
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationKeepAddress, "true")
	pod = s.Start(pod)
	known, before := AddressOf(pod, SubjectPort), s.State(pod)
	lease := "/var/lib/cni/networks/lab/" + pod.Status.PodIP
	s.Move(pod, Node2.Name)
	// Some clusters keep the leases in /run.
	On(t, Node1, `rm "$1"; sync`, lease)

	powerOff(t, Node1)()

	fromNode1 := &http.Client{Timeout: Patience, Transport: &http.Transport{DialContext: Node1.DialContext, DisableKeepAlives: true}}
	Eventually(t, func() error {
		_, dialErr := RequestWith(t.Context(), fromNode1, http.MethodGet, known, "/self")
		_, leaseErr := Node1.Run(t.Context(), "grep", "-q", "^drover", lease)
		return errors.Join(dialErr, leaseErr)
	})
	s.RequireSame(known, before)
}
