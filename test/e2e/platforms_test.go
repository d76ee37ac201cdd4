package e2e

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/layout"
	. "drover.dev/drover/test/harness"
)

func awaitNode(t *testing.T, machine *cluster.Machine, what string, condition func(*corev1.Node) bool) {
	t.Helper()
	Eventually(t, func() error {
		var node corev1.Node
		err := API.Get(context.Background(), client.ObjectKey{Name: machine.Name}, &node)
		return errors.Join(err, Expect(condition(&node), "%s is not %s", machine.Name, what))
	})
}

// agentSucceeds waits for a containerd that is starting, or for pods that are going.
func agentSucceeds(t *testing.T, node *cluster.Machine, command string) {
	t.Helper()
	Eventually(t, func() error {
		said, err := agentSays(node, command)
		return Expect(err == nil, "%s", said)
	})
}

// The file is written anew as on EKS, with a base spec, and has Azure Linux's version.
func TestTheRuntimeComesBackToAConfigurationThatWasWrittenAnew(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	labelled := func(node *corev1.Node) bool { return node.Labels[v1alpha1.LabelRuntime] == "true" }
	tainted := func(node *corev1.Node) bool { return slices.ContainsFunc(node.Spec.Taints, v1alpha1.IsNotReadyTaint) }
	On(t, Node2, "cp /etc/containerd/config.toml /etc/containerd/lab.toml")
	t.Cleanup(func() {
		On(t, Node2, "mv /etc/containerd/lab.toml /etc/containerd/config.toml")
		agentSucceeds(t, Node2, "install")
		On(t, Node2, "rm -f /etc/containerd/test-base.json")
		awaitNode(t, Node2, "as before", func(node *corev1.Node) bool { return labelled(node) && !tainted(node) })
	})
	On(t, Node2, `cd /etc/containerd
		rm conf.d/drover.toml
		ctr oci spec | sed 's/: 1024/: 999/' >test-base.json
		sed -e '/^imports/d' -e 's/^version = 3/version = 2/' \
			-e "/^runtime_type/a base_runtime_spec = '$PWD/test-base.json'" \
			-e "/^runtime_type/a options.BinaryName = '$(command -v runc)'" lab.toml >config.toml`)

	startAgent := Stop(t, Node2, cluster.Agent)
	Restart(t, Node2, cluster.Containerd)
	s.Kubectl("taint", "node", Node2.Name, v1alpha1.TaintNotReady+":NoSchedule")
	startAgent()
	awaitNode(t, Node2, "without its label", func(node *corev1.Node) bool { return !labelled(node) })
	said, err := agentSays(Node2, "doctor")
	require.Error(t, err)
	assert.Contains(t, said, "FAIL  Runtime: containerd has no runtime named drover")

	// The lab's supervisor reads no drop-ins, so this stands in for systemd.
	On(t, Node2, `$(sed -n 's/^ExecStartPre=-//p' /etc/systemd/system/containerd.service.d/drover.conf)`)
	assert.Contains(t, s.Kubectl("get", "node", Node2.Name, "-o", "jsonpath={.spec.taints}"), v1alpha1.TaintNotReady)
	Restart(t, Node2, cluster.Containerd)
	awaitNode(t, Node2, "ready for Drover pods", func(node *corev1.Node) bool { return labelled(node) && !tainted(node) })
	pids := servicePids(t, Node2)
	On(t, Node2, "drover-agent install")
	assert.Equal(t, pids[0], servicePids(t, Node2)[0], "install finds nothing to restart containerd for")

	pod := SubjectPod("subject")
	pod.Spec.NodeName = Node2.Name
	pod = s.Start(pod)
	assert.Equal(t, "999", strings.TrimSpace(s.Shell(pod, "main", "ulimit -n")))
	before := s.State(pod)
	s.RequireSame(AddressOf(s.Move(s.Move(pod, Node1.Name), Node2.Name), SubjectPort), before)
}

func TestInstallRestartsContainerdOnlyInItsNodesTurn(t *testing.T) {
	Long(t)
	turn := &corev1.ConfigMap{}
	give := func(data map[string]string) {
		require.NoError(t, API.Get(context.Background(), client.ObjectKey{Namespace: "drover-system", Name: "drover-installer-turn"}, turn))
		turn.Data = data
		require.NoError(t, API.Update(context.Background(), turn))
	}
	t.Cleanup(func() { give(nil); On(t, Node2, "rm -f /root/said; drover-agent install") })
	give(map[string]string{"node": Node3.Name})
	On(t, Node2, "drover-agent install") // It needs no turn if it has nothing to restart.

	pids := servicePids(t, Node2)
	On(t, Node2, "echo '# Of an earlier release.' >>/etc/containerd/conf.d/drover.toml; : >/root/said")
	install := Node2.Command(t.Context(), "sh", "-c", "drover-agent install >>/root/said 2>&1")
	require.NoError(t, install.Start())
	Eventually(t, func() error {
		said := On(t, Node2, "cat /root/said")
		return Expect(strings.Contains(said, "Waiting to restart containerd: it is the turn of node node3"), "install has said: %s", said)
	})
	assert.Equal(t, pids, servicePids(t, Node2))

	give(nil)
	freed := turn.ResourceVersion
	require.NoError(t, install.Wait(), On(t, Node2, "cat /root/said"))
	assert.NotEqual(t, pids[0], servicePids(t, Node2)[0])
	var after corev1.ConfigMap
	require.NoError(t, API.Get(t.Context(), client.ObjectKeyFromObject(turn), &after))
	assert.NotEqual(t, freed, after.ResourceVersion, "the node took the turn")
	assert.Empty(t, after.Data)
}

// The mounts are those of GKE's Container-Optimized OS.
func TestANodeWithAReadOnlyOptIsRefusedUnlessItHasGKEsFolder(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	t.Cleanup(func() {
		s.DeleteWorkloads()
		s.AwaitNoPods()
		agentSucceeds(t, Node2, "uninstall")
		On(t, Node2, "for dir in /opt /var/lib/drover; do ! mountpoint -q $dir || umount -l $dir; done; rm -rf /home/kubernetes")
		On(t, Node2, unpackedAgent+" install")
		s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	})
	agentSucceeds(t, Node2, "uninstall")
	On(t, Node2, `mkdir -p /var/lib/drover
		mount --bind /opt /opt; mount -o remount,bind,ro /opt
		mount --bind /var/lib/drover /var/lib/drover; mount -o remount,bind,noexec /var/lib/drover`)

	const listing = "find /etc /usr/local/bin /var/lib/drover -xdev -type f -exec cksum {} + | sort"
	files, pids := On(t, Node2, listing), servicePids(t, Node2)
	for _, command := range []string{"doctor", "install"} {
		said, err := agentSays(Node2, command)
		require.Error(t, err)
		assert.Contains(t, said, "FAIL  Programs: /opt is mounted read-only\n      Fix: ")
	}
	assert.Equal(t, files, On(t, Node2, listing))
	assert.Equal(t, pids, servicePids(t, Node2))

	On(t, Node2, "umask 022; mkdir -p /home/kubernetes/bin; "+unpackedAgent+" install")
	assert.Contains(t, On(t, Node2, "drover-agent doctor"), "ok    Programs: "+layout.SpareRoot)
	s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	pod := s.Start(SubjectPod("subject"))
	before := s.State(pod)
	s.RequireSame(AddressOf(s.Move(s.Move(pod, Node2.Name), Node1.Name), SubjectPort), before)
}

// AKS gives its kubelets such a certificate.
func TestAStockPodMovesFromAKubeletWithACertificateOfItsOwn(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	certificate, key, err := cert.GenerateSelfSignedCertKey(Node1.Name, nil, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(
		Node1.Install(t.Context(), "/etc/kubernetes/certs/own.crt", certificate, 0o644),
		Node1.Install(t.Context(), "/etc/kubernetes/certs/own.key", key, 0o600),
	))
	usual, err := Node1.Services.Status(cluster.Kubelet)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, Node1.Services.Apply(usual.Spec))
		On(t, Node1, "rm -r /etc/kubernetes/certs")
		Eventually(t, func() error {
			return Lab.Kubectl(context.Background(), "get", "--raw", "/api/v1/nodes/"+Node1.Name+"/proxy/healthz").Run()
		})
	})
	changed := usual.Spec
	changed.Command = slices.Concat(changed.Command, []string{"--tls-cert-file=/etc/kubernetes/certs/own.crt", "--tls-private-key-file=/etc/kubernetes/certs/own.key"})
	require.NoError(t, Node1.Services.Apply(changed))

	pod := s.Start(ForEngine(v1alpha1.EngineKubelet, SubjectPod("subject")))
	before := s.State(pod)
	s.RequireSame(AddressOf(s.Move(pod, Node2.Name), SubjectPort), before)
}

// GKE admits a pod of a system priority class only if a quota counts it.
func TestAQuotaCountsDroversCriticalPods(t *testing.T) {
	t.Parallel()
	var quota corev1.ResourceQuota
	Eventually(t, func() error {
		err := API.Get(t.Context(), client.ObjectKey{Namespace: "drover-system", Name: "drover-critical-pods"}, &quota)
		return errors.Join(err, Expect(!quota.Status.Used.Pods().IsZero(), "the controller's pod is not counted"))
	})
	assert.Contains(t, quota.Spec.ScopeSelector.MatchExpressions[0].Values, "system-node-critical", "the installer's")
}

func TestDoctorNamesACNIThatKeepsNoAddress(t *testing.T) {
	assert.Contains(t, On(t, Node2, "drover-agent doctor"), "ok    CNI: ")
	awaitSaid := func(want string) {
		Eventually(t, func() error {
			said, _ := agentSays(Node2, "doctor")
			return Expect(strings.Contains(said, want), "%s", said)
		})
	}
	t.Cleanup(func() { On(t, Node2, "rm /etc/cni/net.d/05-dhcp.conflist"); awaitSaid("ok    CNI: ") })
	On(t, Node2, "cd /etc/cni/net.d; sed s/host-local/dhcp/ 10-lab.conflist >05-dhcp.conflist")
	awaitSaid("warn  CNI: its addresses come from neither host-local nor Calico's IPAM, so a pod that knows its own is refused\n      Fix: ")
}
