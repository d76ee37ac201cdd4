package dist

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
	"drover.dev/drover/test/manual"
)

// follow runs commands of the manual as an administrator who has installed the plugin as it says.
func follow(t *testing.T, script string) string {
	t.Helper()
	helm, err := cache.Helm(t.Context())
	require.NoError(t, err)
	shell := Lab.Admin(t.Context(), "bash", "-euo", "pipefail", "-c", manual.Script(t, "install.md", "The plugin")+`PATH=$PATH:$0; `+script, filepath.Dir(helm))
	shell.Dir, shell.Env = "../..", append(shell.Env, "HOME="+t.TempDir())
	said, err := shell.CombinedOutput()
	t.Logf("%s%s", script, said)
	require.NoError(t, err)
	return string(said)
}

func TestTheManualTakesBareNodesToAMigrationAndBack(t *testing.T) {
	sums := exec.Command("sha256sum", "--check", "SHA256SUMS")
	sums.Dir = "../../dist"
	_, err := cluster.Output(sums)
	require.NoError(t, err)
	for _, archive := range []string{pack.ControllerImage, pack.InstallerImage} {
		require.NoError(t, Lab.Load(t.Context(), "../../dist/"+archive))
	}
	const listing = `find /etc/containerd /etc/criu /etc/drover /etc/systemd/system /opt/drover /opt/containerd /usr/local/bin /var/lib/drover \
		! -type d -exec cksum {} + 2>/dev/null | sort || :`
	bare := map[string]string{}
	for _, node := range Lab.Nodes {
		require.Empty(t, On(t, node, "ls -d /opt/drover 2>/dev/null || :"), "this test needs a new lab, from `bin/lab up --no-drover`")
		On(t, node, "rm /usr/sbin/criu /usr/lib/*/libnet.so* /usr/lib/*/libprotobuf-c.so*; ! command -v criu")
		bare[node.Name] = On(t, node, listing)
	}
	s := NewSpace(t)
	bystander := s.Start(StockPodOn("bystander", Node1))
	before := s.State(bystander)

	// node3 joins later.
	s.Kubectl("label", "node", Node3.Name, "drover.dev/installer=off")
	assert.Contains(t, follow(t, manual.Script(t, "install.md", "With Helm")), "no agent on node3")
	said := follow(t, manual.Script(t, "first-migration.md", ""))
	assert.Contains(t, said, "redis moved live to pod")
	assert.Contains(t, said, "\nhello\n")
	s.RequireRunsOn(bystander, before)

	s.Kubectl("label", "node", Node3.Name, "drover.dev/installer-")
	s.AwaitSelfTest(Node3, "True")
	assert.Contains(t, follow(t, manual.Script(t, "install.md", "Upgrade")), "on node1, node2, node3")
	// It was started before there was any CRIU on its node.
	moved := s.Move(bystander, Node3.Name)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	s.Kubectl("delete", "pod", moved.Name, "--grace-period=1")

	follow(t, manual.Script(t, "install.md", "Uninstall"))
	for _, node := range Lab.Nodes {
		On(t, node, "drover-agent uninstall")
		assert.Equal(t, bare[node.Name], On(t, node, listing))
	}
	assert.Empty(t, s.Kubectl("get", "nodes", "-o", "name", "-l", v1alpha1.LabelRuntime))

	follow(t, manual.Script(t, "install.md", "Without Helm"))
	script := manual.Script(t, "operating.md", "") + manual.Script(t, "first-migration.md", "")
	assert.Contains(t, follow(t, script), "\nhello\n")
}
