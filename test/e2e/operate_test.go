package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// controllerMetrics returns what all the controller's replicas report.
func controllerMetrics(t *testing.T) (text string) {
	t.Helper()
	var pods corev1.PodList
	require.NoError(t, API.List(t.Context(), &pods, client.InNamespace("drover-system"), client.MatchingLabels{"app.kubernetes.io/name": "drover-controller"}))
	for _, pod := range pods.Items {
		if Ready(&pod) {
			reported, err := Request(t.Context(), http.MethodGet, AddressOf(&pod, 8080), "/metrics")
			require.NoError(t, err)
			text += reported + "\n"
		}
	}
	return text
}

func agentReports(t *testing.T, node *cluster.Machine) string {
	t.Helper()
	text, err := RequestWith(t.Context(), &http.Client{Transport: &http.Transport{DialContext: node.DialContext}}, http.MethodGet, "127.0.0.1:9477", "/metrics")
	require.NoError(t, err)
	return text
}

// sample returns a series' value, or 0 if there is none.
func sample(metrics, series string) float64 {
	_, rest, _ := strings.Cut(metrics, "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, _ := strconv.ParseFloat(text, 64)
	return value
}

func TestAFailedMoveShowsItsLogsIsCountedAndExpires(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("subject"))
	const failures, aborts = `drover_migrations_total{outcome="Failed",reason="RestoreFailed"}`, `drover_agent_attempts_total{reason="RestoreFailed",role="target",state="Aborted"}`
	failed, aborted := sample(controllerMetrics(t), failures), sample(agentReports(t, Node2), aborts)
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonRestoreFailed)

	assert.Regexp(t, m.Name+` +subject +Failed +Live +node1 +node2 +- +RestoreFailed`, s.Kubectl("drover", "status", "-A"))
	assert.Equal(t, "RestoreFailed", s.Kubectl("drover", "status", m.Name, "-o", "jsonpath={.status.reason}"))
	assert.Contains(t, s.Kubectl("drover", "status", "pod/subject"), m.Name+" --logs")
	logs := s.Kubectl("drover", "status", "subject", "--logs")
	for _, want := range []string{"on node1:\n", "==> attempt 2, container main, dump.log", "on node2:\n==> attempt 1, container main, restore.log"} {
		assert.True(t, strings.Contains(logs, want), want)
	}
	_, restores, _ := strings.Cut(logs, "on node2:")
	first, later, _ := strings.Cut(restores, "==> attempt 2")
	assert.Contains(t, first, "Error (")
	assert.False(t, strings.Contains(first, "Running post-restore scripts"), "the first attempt logs each step")
	assert.True(t, strings.Contains(later, "Running post-restore scripts"), "a retry does not log each step")
	s.Kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer")
	Eventually(t, func() error {
		said, err := s.Try("drover", "status", "subject", "--logs", "--as=viewer")
		return Expect(err != nil && strings.Contains(said, "nodes/proxy") && !strings.Contains(said, "==>"), "a viewer got: %.500s", said)
	})
	said, err := s.Try("drover", "cancel", m.Name)
	require.Error(t, err)
	assert.Contains(t, said, "already ended as Failed")

	assert.Equal(t, failed+1, sample(controllerMetrics(t), failures))
	assert.Equal(t, aborted+float64(m.Status.Attempt), sample(agentReports(t, Node2), aborts))

	almost := time.Now().Add(2*time.Second - 24*time.Hour).UTC().Truncate(time.Second)
	s.Kubectl("patch", "podmigration", m.Name, "--subresource=status", "--type=merge", "-p", fmt.Sprintf(`{"status":{"completionTime":%q}}`, almost.Format(time.RFC3339)))
	Eventually(t, func() error {
		return Expect(apierrors.IsNotFound(API.Get(t.Context(), client.ObjectKeyFromObject(m), m)), "it has not expired")
	})
	assert.GreaterOrEqual(t, time.Since(almost), 24*time.Hour)
	assert.Equal(t, pod.UID, s.Pod(pod.Name).UID)
}

func TestCancelLeavesThePodAndAMoveIsMeasured(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(SubjectPod("subject"))
	before := s.State(pod)
	startKubelet := Stop(t, Node2, cluster.Kubelet)
	m := s.AwaitPhase(s.Begin(Live(pod, Node2.Name)), v1alpha1.PhaseParking)
	Eventually(t, func() error {
		return Expect(sample(controllerMetrics(t), `drover_migrations_active{phase="Parking"}`) == 1, "the migration is not counted as active")
	})
	answer := make(chan string)
	go func() {
		said, err := s.Try("drover", "cancel", "subject")
		answer <- fmt.Sprint(said, " ", err)
	}()
	s.AwaitPhase(m, v1alpha1.PhaseUndoing)
	startKubelet()
	assert.Contains(t, <-answer, m.Name+" is cancelled, and pod subject was not moved <nil>")
	s.RequireRunsOn(pod, before)
	assert.Regexp(t, `Reason: +Cancelled\nMessage: +[A-Z][^\n]*\.$`, s.Kubectl("drover", "status", m.Name))
	awaitEventOf(s, "pod/subject", "MigrationCancelled .*"+m.Name)

	earlier := controllerMetrics(t)
	m, _ = s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)
	later := controllerMetrics(t)
	for series, want := range map[string]float64{
		`drover_migrations_total{outcome="Live",reason=""}`: 1,
		"drover_migration_pause_seconds_sum":                float64(m.Status.FrozenMilliseconds) / 1000,
		"drover_migration_sent_bytes_total":                 float64(m.Status.Source.SentBytes),
	} {
		assert.InDelta(t, want, sample(later, series)-sample(earlier, series), 1e-6, series)
	}
}

func TestOnlyTheWorkloadsThatMovedLastHaveMetrics(t *testing.T) {
	Long(t)
	const bound, surplus = 500, 20
	s := NewSpace(t)
	fail := func(prefix string, count int) {
		var moves []*Migration
		for i := range count {
			moves = append(moves, s.BeginAsGiven(Spec{PodName: fmt.Sprint(prefix, i)}))
		}
		for _, m := range moves {
			s.AwaitPhase(m, v1alpha1.PhaseFailed)
		}
	}
	fail("early-", surplus)
	fail("late-", bound)

	Eventually(t, func() error {
		const series = "\ndrover_workload_sent_bytes_total{"
		metrics := controllerMetrics(t)
		all, late := strings.Count(metrics, series), strings.Count(metrics, fmt.Sprintf(`%snamespace=%q,workload="Pod/late-`, series, s.Namespace))
		return Expect(all == bound && late == bound, "%d workloads have series, of which %d moved last", all, late)
	})
}

func TestThePluginChecksTheClusterAndCompletes(t *testing.T) {
	s := NewSpace(t)
	assert.Contains(t, s.Kubectl("drover", "doctor"), "ok    Nodes: 3 of 3 are ready")
	assert.NotRegexp(t, `FAIL|warn`, On(t, Node1, "drover-agent doctor"))
	assert.Regexp(t, `^Plugin: +(\S+)\nController: \S+/drover-controller:\S+\nAgent: +\S+ on node1, node2, node3$`, s.Kubectl("drover", "version"))

	s.Kubectl("label", "node", Node3.Name, "--overwrite", v1alpha1.LabelRuntime+"=no")
	t.Cleanup(func() { On(t, Node3, "drover-agent install") })
	// The agent puts the label back in time.
	if said, err := s.Try("drover", "doctor"); strings.Contains(s.Kubectl("get", "node", Node3.Name, "--show-labels"), v1alpha1.LabelRuntime+"=no") {
		assert.Error(t, err)
		assert.Contains(t, said, "no Drover pods, on node3\n      Fix: Run `drover-agent install` there.")
	}

	links := t.TempDir()
	require.NoError(t, os.Symlink(filepath.Join(Lab.Checkout, "bin/kubectl-drover"), filepath.Join(links, "kubectl_complete-drover")))
	t.Setenv("PATH", links+":"+os.Getenv("PATH"))
	s.Create(SubjectPod("subject"))
	for want, words := range map[string][]string{
		"status":                 {"st"},
		"subject":                {"migrate", "-n", s.Namespace, "su"},
		"node1\nnode2\nnode3\n:": {"migrate", "subject", "--to", ""},
		s.Namespace:              {"status", "--namespace", s.Namespace[:8]},
	} {
		offered, err := cluster.Output(Lab.Kubectl(t.Context(), append([]string{"__complete", "drover"}, words...)...))
		require.NoError(t, err)
		assert.Contains(t, offered, want)
	}
}

func TestTheAlertsAndTheDashboardAskForWhatIsReported(t *testing.T) {
	t.Parallel()
	alerts, err := os.ReadFile("../../deploy/monitoring/alerts.yaml")
	require.NoError(t, err)
	text, err := os.ReadFile("../../deploy/monitoring/dashboard.json")
	require.NoError(t, err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal(text, &dashboard))
	queries := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		for j, target := range panel.Targets {
			queries += fmt.Sprintf("  - {record: panel%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__range", "1h"))
		}
	}

	root, err := cache.Promtool(t.Context())
	require.NoError(t, err)
	for _, rules := range []string{string(alerts), queries} {
		check := exec.Command("chroot", root, "/usr/bin/promtool", "check", "rules", "--lint-fatal")
		check.Stdin = strings.NewReader(rules)
		said, err := check.CombinedOutput()
		require.NoError(t, err, "%s", said)
		assert.Regexp(t, `SUCCESS: [1-9]\d* rules found`, string(said))
	}
	// A workload has series only once it has had a migration, or has a standby.
	s := NewSpace(t)
	s.AwaitStandby(s.Start(WithStandby(v1alpha1.StandbyWarm, SubjectPod("subject", "--memory=1"))))
	Eventually(t, func() error {
		reported := controllerMetrics(t)
		for _, name := range regexp.MustCompile(`drover_\w+`).FindAllString(string(alerts)+queries, -1) {
			if !strings.Contains(reported, "\n"+name+" ") && !strings.Contains(reported, "\n"+name+"{") {
				return fmt.Errorf("the controller does not report %s", name)
			}
		}
		return nil
	})
}
