package e2e

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"text/template"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
	. "drover.dev/drover/test/harness"
)

// unpackedAgent is where the lab has unpacked the tarball.
const unpackedAgent = "/root/drover/bin/drover-agent"

// agentSays runs a command of drover-agent, and returns both its streams.
func agentSays(node *cluster.Machine, args ...string) (string, error) {
	output, err := node.Command(context.Background(), unpackedAgent, args...).CombinedOutput()
	return string(output), err
}

func servicePids(t *testing.T, node *cluster.Machine) (pids []int) {
	t.Helper()
	for _, service := range []string{cluster.Containerd, cluster.Agent} {
		status, err := node.Services.Status(service)
		require.NoError(t, err)
		pids = append(pids, status.PID)
	}
	return pids
}

const (
	crunV2 = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.crun]\n  runtime_type = \"io.containerd.runc.v2\"\n"
	crunV3 = "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.crun]\n  runtime_type = 'io.containerd.runc.v2'\n"
	ownV2  = "[plugins.\"io.containerd.grpc.v1.cri\"]\n\tsandbox_image = \"own/pause:1\" # imports = []\n\tenable_selinux = true\n" + crunV2
)

// platformSamples returns configurations in the shape of those that clouds and distributions write.
func platformSamples(t *testing.T, pattern string) map[string]string {
	files, err := filepath.Glob("../../internal/nodesetup/containerdconf/testdata/" + pattern)
	require.NoError(t, err)
	require.NotEmpty(t, files)
	samples := map[string]string{}
	for _, file := range files {
		samples[filepath.Base(file)], err = layout.Read(file)
		require.NoError(t, err)
	}
	return samples
}

// meaningOf returns what containerd makes of the config.toml in a folder of node1.
func meaningOf(t *testing.T, dir string) (config map[string]any) {
	// Newer releases import the node's own folder by default.
	dump := On(t, Node1, `unshare --mount sh -ec 'mount -t tmpfs none /etc/containerd; containerd --config "$0" config dump' "$1"`, dir+"/config.toml")
	require.NoError(t, toml.Unmarshal([]byte(dump), &config))
	delete(config, "imports")
	return config
}

// requireOnlyTheRuntimeAdded also requires that it has the default runtime's base spec and binary.
func requireOnlyTheRuntimeAdded(t *testing.T, before, after map[string]any) {
	table, _, err := unstructured.NestedFieldNoCopy(after, "plugins", "io.containerd.cri.v1.runtime", "containerd")
	require.NoError(t, err)
	usual, runtimes := table.(map[string]any)["default_runtime_name"].(string), table.(map[string]any)["runtimes"].(map[string]any)
	require.Contains(t, runtimes, "drover")
	assert.Subset(t, runtimes["drover"], map[string]any{"runtime_type": "io.containerd.drover.v2", "pod_annotations": []any{"drover.dev/*"}})
	for _, setting := range [][]string{{"base_runtime_spec"}, {"options", "BinaryName"}} {
		want, _, _ := unstructured.NestedString(runtimes[usual].(map[string]any), setting...)
		got, _, _ := unstructured.NestedString(runtimes["drover"].(map[string]any), setting...)
		assert.Equal(t, want, got, setting)
	}
	delete(runtimes, "drover")
	assert.Equal(t, before, after)
}

// containerd itself says what each configuration means, before and after.
func TestAddingTheRuntimeChangesNothingElseForContainerd(t *testing.T) {
	t.Parallel()
	dropIn, err := layout.Read("../../deploy/node/drover.toml")
	require.NoError(t, err)
	cases := map[string]containerdconf.Files{
		"empty":                   {"config.toml": "\n"},
		"only comments":           {"config.toml": "# version = 2\n#imports = [\"/x\"]"},
		"no version":              {"config.toml": "oom_score = -5\n[plugins.cri]\nenable_selinux = true\n"},
		"its own default":         {"config.toml": strings.ReplaceAll(On(t, Node1, "containerd config default"), "/etc/containerd/conf.d", "conf.d")},
		"2":                       {"config.toml": "version = 2\n" + ownV2},
		"2 from Windows":          {"config.toml": strings.ReplaceAll("# Ours.\nversion=2\n"+ownV2+"# The end.", "\n", "\r\n")},
		"2 with imports":          {"config.toml": "version = 2\n\"imports\" = [ # [Ours.]\n  \"own.toml\",\n]\n", "own.toml": "version = 2\n" + ownV2},
		"2 with a folder":         {"config.toml": "imports = [\"config.d/*.toml\"]\nversion = 2\n" + ownV2, "config.d/zz.toml": "version = 2\noom_score = 7\n"},
		"3":                       {"config.toml": "  version = 3\n" + crunV3, "conf.d/dormant.toml": "version = 3\noom_score = 7\n"},
		"3 with empty imports":    {"config.toml": "version = 3\nimports = []\n" + crunV3},
		"3 with inline tables":    {"config.toml": "version = 3\n[plugins.'io.containerd.cri.v1.runtime']\ncontainerd = {runtimes = {crun = {runtime_type = 'io.containerd.runc.v2'}}}\n"},
		"3 with a missing folder": {"config.toml": "version = 3\nimports = ['conf.d/*']\n"},
	}
	if Lab.Versions.Containerd >= "2.3" {
		cases["4"] = containerdconf.Files{"config.toml": "version = 4\n" + crunV3}
		cases["4 with older imports"] = containerdconf.Files{"config.toml": "version = 4\nimports = ['conf.d/*.toml']\n", "conf.d/zz.toml": "version = 2\n" + ownV2}
	}
	for name, text := range platformSamples(t, "*.toml") {
		cases[name] = containerdconf.Files{"config.toml": text}
	}
	for name, files := range cases {
		t.Run(name, func(t *testing.T) {
			dir := On(t, Node1, "mktemp -d")
			t.Cleanup(func() { On(t, Node1, `rm -r "$1"`, dir) })
			path := Node1.Path(dir + "/config.toml")
			write := func(files containerdconf.Files, err error) {
				require.NoError(t, err)
				for file, text := range files {
					require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
					require.NoError(t, os.WriteFile(file, []byte(text), 0o644))
				}
			}
			for file, text := range files {
				write(containerdconf.Files{Node1.Path(dir + "/" + file): text}, nil)
			}
			before := meaningOf(t, dir)

			added, err := containerdconf.Add(path, dropIn)
			write(added, err)
			requireOnlyTheRuntimeAdded(t, before, meaningOf(t, dir))

			again, err := containerdconf.Add(path, dropIn)
			require.NoError(t, err)
			assert.Subset(t, added, again)

			removed, err := containerdconf.Remove(path)
			write(removed, err)
			maps.DeleteFunc(added, func(file, _ string) bool { return file == path })
			for file := range added {
				assert.Empty(t, removed[file])
				assert.Contains(t, removed, file)
			}
			text, err := layout.Read(path)
			require.NoError(t, err)
			assert.Equal(t, files["config.toml"], text)
		})
	}
}

// The test renders the template as k3s and RKE2 do, with the sample for their base.
func TestAddingTheRuntimeToATemplateChangesNothingElseForContainerd(t *testing.T) {
	t.Parallel()
	dropIn, err := layout.Read("../../deploy/node/drover.toml")
	require.NoError(t, err)
	for name, base := range platformSamples(t, "*.rendered") {
		t.Run(name, func(t *testing.T) {
			dir := On(t, Node1, "mktemp -d")
			t.Cleanup(func() { On(t, Node1, `rm -r "$1"`, dir) })
			path := Node1.Path(dir + "/config.toml")
			require.NoError(t, os.WriteFile(path, []byte(base), 0o644))
			before := meaningOf(t, dir)

			added, err := containerdconf.AddToTemplate(path, dropIn)
			require.NoError(t, err)
			require.Len(t, added, 1)
			for file, text := range added {
				var rendered strings.Builder
				require.NoError(t, template.Must(template.New(name).Parse(text+`{{define "base"}}`+base+`{{end}}`)).Execute(&rendered, nil))
				require.NoError(t, errors.Join(os.WriteFile(file, []byte(text), 0o644), os.WriteFile(path, []byte(rendered.String()), 0o644)))
			}
			requireOnlyTheRuntimeAdded(t, before, meaningOf(t, dir))

			again, err := containerdconf.AddToTemplate(path, dropIn)
			require.NoError(t, err)
			assert.Equal(t, added, again)
		})
	}
}

func TestUninstallUndoesInstallAndNeitherRestartsAPod(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	On(t, Node2, "rm /etc/criu/runc.conf; drover-agent install")
	bystander := s.Start(StockPodOn("bystander", Node2))
	undisturbed := s.State(bystander)
	resident := SubjectPod("resident")
	resident.Spec.NodeName = Node2.Name
	resident = s.Start(resident)
	before := s.State(resident)

	said, err := agentSays(Node2, "uninstall")
	require.Error(t, err)
	assert.Contains(t, said, s.Namespace+"/resident")
	resident = s.Move(resident, Node1.Name)

	t.Cleanup(func() {
		On(t, Node2, `cd /etc/containerd; [ ! -e lab.toml ] || { "$1" uninstall; mv lab.toml config.toml; }; rm -f /etc/criu/runc.conf; "$1" install`, unpackedAgent)
		s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	})
	Eventually(t, func() error { // The pods of earlier tests may still be going.
		said, err := agentSays(Node2, "uninstall")
		return Expect(err == nil, "%s", said)
	})
	assert.Empty(t, On(t, Node2, `ls -d /opt/drover /etc/drover /var/lib/drover /run/drover /etc/criu/runc.conf /etc/containerd/conf.d/* \
		/opt/containerd/bin/* /usr/local/bin/drover-agent /etc/systemd/system/drover-agent.service /etc/systemd/system/*/drover.conf 2>/dev/null || :`))
	assert.NotContains(t, s.Kubectl("get", "nodes", "-l", v1alpha1.LabelRuntime), Node2.Name)
	assert.Contains(t, s.Kubectl("drover", "doctor"), "no agent on node2")
	said, err = agentSays(Node2, "doctor")
	require.Error(t, err)
	assert.Contains(t, said, "FAIL  Runtime: containerd has no runtime named drover\n      Fix: Run `drover-agent install`.")

	turnedAway := SubjectPod("turned-away")
	turnedAway.Spec.NodeName, turnedAway.Spec.NodeSelector = "", map[string]string{corev1.LabelHostname: Node2.Name}
	s.Create(turnedAway)
	Await(s, turnedAway, "unschedulable", func(pod *corev1.Pod) bool {
		return len(pod.Status.Conditions) > 0 && pod.Status.Conditions[0].Reason == corev1.PodReasonUnschedulable
	})
	require.NoError(t, API.Delete(t.Context(), turnedAway))

	// An operator's own files: version 2, with no imports, saved on Windows.
	const own = "# Ours.\r\nversion = 2\r\n[plugins.'io.containerd.grpc.v1.cri']\r\nsandbox_image = '" + cluster.PauseImage + "'\r\n" +
		"restrict_oom_score_adj = true\r\ncni.bin_dir = '/usr/lib/cni'"
	On(t, Node2, `cd /etc/containerd; mv config.toml lab.toml; printf %s "$1" >config.toml; mkdir -p /etc/criu; echo '# Ours.' >/etc/criu/runc.conf`, own)
	assert.Contains(t, On(t, Node2, unpackedAgent+" install"), "restarted containerd.service")
	pids := servicePids(t, Node2)
	On(t, Node2, "drover-agent install")
	assert.Equal(t, pids, servicePids(t, Node2), "a second run restarts nothing")
	s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	resident = s.Move(s.Move(resident, Node2.Name), Node1.Name)
	s.RequireSame(AddressOf(resident, SubjectPort), before)

	Eventually(t, func() error { // As after `kubeadm reset`.
		said, err := agentSays(Node2, "uninstall", "--kubeconfig=/etc/kubernetes/gone.conf")
		return Expect(err == nil, "%s", said)
	})
	assert.Equal(t, own+"# Ours.", On(t, Node2, "cat /etc/containerd/config.toml /etc/criu/runc.conf"))
	s.RequireRunsOn(bystander, undisturbed)
}

func TestUninstallServesANodeThatWasDeleted(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	join := s.RemoveNode(Node2, func() { On(t, Node2, `"$1" install`, unpackedAgent) })
	On(t, Lab.ControlPlane, `ip link set "$1" up`, Node2.Name)

	Eventually(t, func() error { // The pods of earlier tests may still be going.
		said, err := agentSays(Node2, "uninstall")
		return Expect(err == nil && strings.Contains(said, "There is no Node node2"), "%s", said)
	})

	assert.Empty(t, On(t, Node2, "ls -d /opt/drover 2>/dev/null || :"))
	join()
}

func TestInstallWithResetForgetsWhatItKnewOfContainerd(t *testing.T) {
	Long(t)
	const receipt = "/etc/drover/installed.json"
	known := On(t, Node2, `cat "$1"`, receipt)
	t.Cleanup(func() { On(t, Node2, `printf '%s\n' "$2" >"$1"`, receipt, known) })
	On(t, Node2, `sed -i 's/containerd.service/former.service/' "$1"`, receipt)

	On(t, Node2, "drover-agent install --reset --kubeconfig /etc/kubernetes/kubelet.conf")

	assert.Contains(t, On(t, Node2, `cat "$1"`, receipt), "containerd.service")
}

func TestABadSettingIsNamedByItsLineAndChangesNothing(t *testing.T) {
	On(t, Node1, `printf 'max-outgoing: 3\r\n\r\nband-width: 100Mi\r\n' >/etc/drover/agent.yaml`)
	t.Cleanup(func() { On(t, Node1, "rm /etc/drover/agent.yaml") })
	pids := servicePids(t, Node1)
	for _, args := range [][]string{{"install"}, {"doctor"}, nil} {
		said, err := agentSays(Node1, args...)
		assert.Error(t, err)
		assert.Contains(t, said, `/etc/drover/agent.yaml:3: unknown setting "band-width"`)
	}
	assert.Equal(t, pids, servicePids(t, Node1))
}

func TestInstallTakesOnlyANodesCredentials(t *testing.T) {
	t.Parallel()
	said, err := agentSays(Node1, "install", "--kubeconfig", "/etc/kubernetes/kube-proxy.conf")
	require.Error(t, err)
	assert.Contains(t, said, "is the kubeconfig of system:kube-proxy")
	assert.NotContains(t, On(t, Node1, "cat /etc/drover/node.yaml"), "kube-proxy")
}

func TestInstallPutsBackAConfigurationThatContainerdDoesNotFollow(t *testing.T) {
	Long(t)
	On(t, Node2, `mkdir /tmp/other; echo 'version = 3' >/tmp/other/config.toml; rm /etc/containerd/conf.d/drover.toml`)
	t.Cleanup(func() { On(t, Node2, `rm -r /tmp/other; drover-agent install`) })
	said, err := agentSays(Node2, "install", "--containerd-config", "/tmp/other/config.toml")
	require.Error(t, err)
	assert.Contains(t, said, "containerd did not follow the change to /tmp/other/config.toml")
	assert.Equal(t, "version = 3", On(t, Node2, "find /tmp/other -type f -exec cat {} +"))

	pids := servicePids(t, Node2)
	said, err = agentSays(Node2, "install", "--containerd-config", "/tmp/other/config.toml")
	require.Error(t, err)
	assert.Contains(t, said, "containerd is not restarted again, since the same change failed before: containerd did not follow")
	assert.Equal(t, pids, servicePids(t, Node2))
	said, _ = agentSays(Node2, "doctor")
	assert.Contains(t, said, "FAIL  Last restart: containerd did not follow")

	assert.Contains(t, On(t, Node2, "drover-agent install"), "restarted containerd.service", "other inputs are tried")
	assert.NotContains(t, On(t, Node2, "drover-agent doctor"), "Last restart")
}

func TestAnUpgradeOfBothAgentsAndTheControllerWaitsForAMove(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := SubjectPod("subject")
	w := s.Witness(pod)
	pod = s.Start(pod)
	before := s.State(pod)
	stall := StallAt(t, Node2, AfterRestore)
	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()

	controller := func(args ...string) {
		_, err := cluster.Output(Lab.Kubectl(t.Context(), append([]string{"-n", "drover-system", "rollout"}, args...)...))
		require.NoError(t, err)
	}
	controller("restart", "deployment/drover-controller")
	var upgrades []func()
	for _, node := range []*cluster.Machine{Node1, Node2} {
		pids := servicePids(t, node)
		t.Cleanup(func() { On(t, node, `rm -r /root/next; "$1" install`, unpackedAgent) })
		On(t, node, `cp -r /root/drover /root/next; for program in /root/next/bin/*; do echo next >>"$program"; done; : >/root/next/said`)
		install := node.Command(t.Context(), "sh", "-c", "/root/next/bin/drover-agent install >>/root/next/said 2>&1")
		require.NoError(t, install.Start())
		Eventually(t, func() error {
			said := On(t, node, "cat /root/next/said")
			return Expect(strings.Contains(said, "Waiting for the moves under way: "+s.Namespace+"/"+m.Name), "install has said: %s", said)
		})
		assert.Equal(t, pids, servicePids(t, node))
		upgrades = append(upgrades, func() {
			require.NoError(t, install.Wait(), On(t, node, "cat /root/next/said"))
			assert.Equal(t, pids[0], servicePids(t, node)[0], "containerd runs on")
			assert.NotEqual(t, pids[1], servicePids(t, node)[1], "the agent was replaced")
		})
	}
	stall.Lift()
	controller("status", "deployment/drover-controller")

	m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(t, 1, m.Status.Attempt)
	for _, finish := range upgrades {
		finish()
	}
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	w.CheckOwnGuarantees(m)
}

func TestAgentsThatCannotTalkAreRefusedInPreflight(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(SubjectPod("subject"))
	before := s.State(pod)
	t.Cleanup(func() {
		Eventually(t, func() error {
			var published v1alpha1.MigrationNode
			err := API.Get(context.Background(), client.ObjectKey{Name: Node2.Name}, &published)
			return errors.Join(err, Expect(published.Status.Protocol == v1alpha1.OwnProtocol(), "node2 has not published its protocol"))
		})
	})
	Stop(t, Node2, cluster.Agent)
	for published, want := range map[string]string{`null`: "upgrade node2", `{"version": 99}`: "upgrade node1"} {
		s.Kubectl("patch", "migrationnode", Node2.Name, "--type=merge", "-p", `{"status": {"protocol": `+published+`}}`)
		m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonIncompatibleNode)
		assert.Contains(t, m.Status.Message, want)
		assert.Empty(t, m.Status.TargetPod)
	}
	s.RequireRunsOn(pod, before)
}
