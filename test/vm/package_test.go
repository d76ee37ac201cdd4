package vm

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// nextPackage builds the checkout as a later release.
func nextPackage(t *testing.T, version string) string {
	t.Helper()
	dir := t.TempDir()
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s -w -X drover.dev/drover/internal/version.Version="+version,
		"-o", dir, "../../cmd/drover-agent", "../../cmd/containerd-shim-drover-v2", "../../cmd/drover-helper", "../../cmd/drover-tar")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	_, err := cluster.Output(build)
	require.NoError(t, err)
	criu, err := cache.CRIURoot(t.Context(), runtime.GOARCH)
	require.NoError(t, err)
	release := pack.Release{Checkout: Lab.Checkout, Out: dir, Version: version, Fast: true}
	require.NoError(t, release.WriteDebian(t.Context(), pack.Build{Architecture: runtime.GOARCH, Programs: dir, CRIU: criu}))
	return filepath.Join(dir, pack.Debian(runtime.GOARCH))
}

func TestVMThePackageUpgradesUnderARunningPod(t *testing.T) {
	requireVMs(t)
	s := NewSpace(t)
	pod := SubjectPod("subject")
	s.Create(pod)
	next, err := os.Open(nextPackage(t, "v999.0.0"))
	require.NoError(t, err)
	defer next.Close()
	pod = s.Pod(pod.Name)
	before := s.State(pod)
	const containerdPid = "systemctl show --value -p MainPID containerd"
	containerd := On(t, Node1, containerdPid)

	// Without its stamp, the next `lab up` puts its own package back.
	upgrade := Node1.Command(t.Context(), "sh", "-ec", "rm -f /root/drover.stamp; cat >/tmp/next.deb; dpkg -i /tmp/next.deb; rm /tmp/next.deb")
	upgrade.Stdin = next
	said, err := cluster.Output(upgrade)
	require.NoError(t, err, said)
	assert.Contains(t, said, "Drover v999.0.0 is ready on node node1")
	assert.Equal(t, containerd, On(t, Node1, containerdPid))
	Eventually(t, func() error {
		return Expect(s.AwaitSelfTest(Node1, metav1.ConditionTrue).Status.AgentVersion == "v999.0.0", "the old agent's version is published")
	})
	s.RequireRunsOn(pod, before)

	_, err = Node1.Run(t.Context(), "dpkg", "--remove", "drover-node")
	require.ErrorContains(t, err, s.Namespace+"/subject")

	// The pod still has the old shim, and the target the old agent.
	s.RequireSame(AddressOf(s.Move(pod, Node2.Name), SubjectPort), before)

	// node2's agent has run for longer than its watchdog allows between two notifications.
	unit := On(t, Node2, "systemctl show -p Type -p WatchdogUSec -p NRestarts -p ActiveState drover-agent")
	for _, property := range []string{"Type=notify", "WatchdogUSec=1min", "NRestarts=0", "ActiveState=active"} {
		assert.Contains(t, unit, property)
	}
	Eventually(t, func() error {
		_, err := Node2.Run(t.Context(), "sh", "-ec", `at() { systemctl show --value -p "$1"TimestampMonotonic drover-agent; }
			[ $(($(at Watchdog) - $(at ActiveEnter))) -gt 60000000 ]`)
		return err
	})
}

func TestVMSystemdHasTheRuntimePutBackBeforeContainerdStarts(t *testing.T) {
	requireVMs(t)
	const dropIn = "/etc/containerd/conf.d/drover.toml"
	before := On(t, Node2, "cat "+dropIn)
	t.Cleanup(func() { On(t, Node2, "drover-agent install") })
	assert.Equal(t, before, On(t, Node2, `rm "$1"; systemctl restart containerd; cat "$1"`, dropIn))
	assert.NotContains(t, On(t, Node2, "drover-agent install"), "restarted containerd")
}
