package e2e

import (
	"context"
	"encoding/json"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestMigrateTakesWorkloadsSelectorsAndTheSpecsFields(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web", "--memory=1"), 2))
	s.Create(DeploymentOf(SubjectPod("other", "--memory=1"), 1))
	s.AwaitPods(3)
	other := s.PodOf("other")
	instances := func() (all []string) {
		for _, pod := range s.AwaitPods(3) {
			all = append(all, s.State(&pod).Instance)
		}
		return all
	}
	before := instances()

	assert.Len(t, s.Check(), 3, "check covers the namespace")
	dry := s.Kubectl("drover", "migrate", "deploy/web", "--dry-run")
	assert.Len(t, regexp.MustCompile(`web-\S+ +node\d +Live`).FindAllString(dry, -1), 2, dry)
	assert.NotContains(t, dry, other.Name)

	said := s.Kubectl("drover", "migrate", "deployment/web", "--max-pause", "1h", "--allow-slowdown", "--strategy", "live")
	assert.Equal(t, 2, strings.Count(said, "moved live"), said)
	assert.NotContains(t, said, "\x1b")
	for _, m := range s.Migrations() {
		if !m.Spec.DryRun {
			assert.Equal(t, Terms{Strategy: v1alpha1.StrategyLive, MaxPause: &metav1.Duration{Duration: time.Hour}, AllowSlowdown: new(true)}, m.Spec.Terms)
		}
	}
	assert.Equal(t, other.UID, s.PodOf("other").UID)

	s.Kubectl("drover", "migrate", "-l", "app=other", "--wait=false", "--verify-memory", "--reset-connections", "--deadline", "1h", "--cool-down", "1m",
		"--evacuate", "--suspend-if-no-room", "--step-down", "--allow-restart")
	spec := migrationOf(s, other).Spec
	assert.WithinDuration(t, time.Now().Add(time.Hour), spec.Deadline.Time, time.Minute)
	assert.Equal(t, Spec{
		PodName: other.Name, Terms: Terms{VerifyMemory: new(true), Connections: v1alpha1.ConnectionsReset}, Deadline: spec.Deadline, TimeoutSeconds: 600,
		CoolDownSeconds: 60, Evacuate: true, Store: v1alpha1.StoreSuspendIfNoRoom, StepDown: true, AllowRestart: true,
	}, spec)
	assert.Regexp(t, `(?s)\d\d:\d\d:\d\d .* Copying .* Succeeded .*Pause: +\d+ ms`, s.Kubectl("drover", "status", other.Name, "--watch"))
	assert.NotEqual(t, other.Spec.NodeName, s.PodOf("other").Spec.NodeName)
	assert.ElementsMatch(t, before, instances())
	assert.Equal(t, "Succeeded Succeeded Succeeded", s.Kubectl("drover", "status", "-o", `jsonpath={.items[?(@.kind=="PodMigration")].status.phase}`))
}

func TestMigrateReturnsOnceItHasSuspendedAPod(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	pod := s.Start(pinned(SubjectPod("app", "--memory=1")))
	before := s.State(pod)
	Cordon(t, Node1)

	assert.Contains(t, s.Kubectl("drover", "migrate", pod.Name, "--suspend-if-no-room", "--timeout", "15s"), "found no room, and was suspended")

	reported := controllerMetrics(t)
	assert.Equal(t, 1., sample(reported, "drover_snapshots"))
	assert.Greater(t, sample(reported, "drover_snapshot_bytes"), float64(1<<20))
	s.Kubectl("uncordon", Node1.Name)
	s.RequireSame(AddressOf(requireResumed(s, migrationOf(s, pod)), SubjectPort), before)
}

func TestEveryCommandHasExamplesAndPrintsJSONAndYAML(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	s.Start(SubjectPod("app", "--memory=1"))
	type use struct{ words, kind string }
	uses := []use{
		{"version", "Versions"}, {"doctor", "DoctorReport"}, {"check app", "CheckReport"}, {"plan node1", "Plan"},
		{"snapshot app", "PodMigration"}, {"suspend app", "PodMigration"}, {"resume app", "PodMigration"}, {"migrate app", "PodMigration"},
		{"status app", "PodMigration"}, {"drain node1 -l app=none", "NodeDrain"}, {"cancel node1", "NodeDrain"},
	}
	for _, format := range []string{"json", "yaml"} {
		for _, u := range uses {
			printed, err := cluster.Output(Lab.Kubectl(t.Context(), append(strings.Fields("drover "+u.words), "-n", s.Namespace, "-o", format)...))
			require.NoError(t, err)
			var object metav1.TypeMeta
			require.NoError(t, yaml.Unmarshal([]byte(printed), &object), printed)
			assert.Equal(t, u.kind, object.Kind, u.words)
			assert.Equal(t, format == "json", json.Valid([]byte(printed)), u.words)
		}
	}
	for _, command := range regexp.MustCompile(`(?m)^  ([a-z]+)  `).FindAllStringSubmatch(s.Kubectl("drover", "--help"), -1) {
		if name := command[1]; name != "help" && name != "completion" {
			assert.Contains(t, s.Kubectl("drover", name, "--help"), "Examples:\n  kubectl drover "+name)
			assert.True(t, slices.ContainsFunc(uses, func(u use) bool { return strings.HasPrefix(u.words, name) }), "%s is not tried", name)
		}
	}
}

func TestBadInputGetsOneLineAndCreatesNothing(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Create(SubjectPod("app", "--memory=1"))
	for words, named := range map[string]string{
		"migrate": "POD", "migrate app nobody": "nobody", "migrate deployment/nobody": "nobody", "migrate widget/app": "widget/app",
		"migrate app --max-pause soon": "--max-pause", "migrate app --max-pause 0s": "--max-pause", "migrate app --strategy fast": "--strategy",
		"migrate -l a=b=c": "--selector", "migrate -l app=nobody": "--selector", "migrate app -l app=app": "--selector", "migrate app -o xml": "--output",
		"migrate app --quickly": "--quickly", "check --node nowhere": "nowhere", "plan nowhere": "nowhere", "suspend": "POD", "resume a b": `"b"`,
		"drain": "NODE", "drain node1 nowhere": "nowhere", "drain node1 --nodes-at-once -1": "--nodes-at-once", "drain --node-selector a=b": "--node-selector",
		"status nothing": "nothing", "cancel": "MIGRATION", "migrate app --to nowhere": "--to", "check app --to nowhere": "--to", "resume app --from nothing": "--from",
		"drain node1 --concurrency 101": "--concurrency", "drain node1 --reason " + strings.Repeat("x", 257): "--reason", "drain node1 --start 2h --deadline 1h": "--start",
	} {
		said := pluginRefusal(s, strings.Fields(words)...)
		assert.Regexp(t, `^error: [^\n]*`+named+`[^\n]*; usage: kubectl drover `+strings.Fields(words)[0]+`[^\n]*$`, said)
	}
	assert.Regexp(t, `^error: "migrat"[^\n]*; usage: kubectl drover COMMAND[^\n]*$`, pluginRefusal(s, "migrat", "app"))
	assert.Empty(t, s.Kubectl("get", "podmigrations,nodedrains", "-o", "name"))
}

func TestALongCopyHasABarOnATerminal(t *testing.T) {
	Long(t)
	WithAgentFlags(t, Node1, "--bandwidth=16Mi")
	s := NewSpace(t)
	s.Start(SubjectPod("app", "--memory=128"))
	assert.Regexp(t, `\r\x1b\[KCopying +\[=+ +\] .*MiB/s, \d+s left`,
		s.Type(`script --quiet --return --command 'stty cols 200 rows 50; kubectl drover migrate app --keep-name=false' /dev/null`))

	s.Start(Preferring(Node1, SubjectPod("piped", "--memory=256")))
	assert.Regexp(t, `(?m)^[^\r\x1b]*Copying[^\r\x1b]*MiB/s, \d+s left`, s.Kubectl("drover", "migrate", "piped", "--keep-name=false"))
}

func TestTheChartsServiceLeadsToTheMetrics(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	helm, err := cache.Helm(t.Context())
	require.NoError(t, err)
	release := pack.Release{Checkout: Lab.Checkout, Out: t.TempDir(), Version: "v1.0.0", Registry: pack.DefaultRegistry}
	require.NoError(t, release.WriteChart())
	render := helm + " template " + filepath.Join(release.Out, pack.Chart) + " --show-only templates/metrics.yaml "
	assert.Regexp(t, `kind: ServiceMonitor(?s:.*)"release":"prometheus"`, s.Type(render+"--set metrics.serviceMonitor=true,metrics.labels.release=prometheus"))

	address := s.Type(render + "--set metrics.service=true | kubectl create -n drover-system -f - -o jsonpath={.spec.clusterIP}")
	t.Cleanup(func() {
		assert.NoError(t, Lab.Kubectl(context.Background(), "delete", "-n", "drover-system", "service/drover-metrics").Run())
	})
	s.AwaitListener(net.JoinHostPort(address, "8080"))
	assert.Contains(t, s.Get(net.JoinHostPort(address, "8080"), "/metrics"), "\ndrover_snapshots ")
}
