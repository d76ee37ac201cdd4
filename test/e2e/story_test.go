package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// awaitEventOf waits until one of an object's events matches.
func awaitEventOf(s *Space, object, pattern string) {
	s.Helper()
	Eventually(s.T, func() error {
		told := s.Kubectl("events", "--for", object)
		return Expect(regexp.MustCompile(pattern).MatchString(told), "no %s in:\n%s", pattern, told)
	})
}

func TestAPodTellsItsStoryUnderAllItsNames(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web", "--memory=1"), 1))
	first := s.PodOf("web")
	s.DialSubject(first)

	m, second := s.Succeeded(s.BeginAsGiven(Spec{PodName: first.Name, Terms: Terms{Connections: v1alpha1.ConnectionsReset}}), v1alpha1.StrategyLive)
	live := fmt.Sprintf("Normal +Migrated .*%s moved live from node %s to pod %s on node %s .* a pause of %d ms",
		first.Name, first.Spec.NodeName, second.Name, second.Spec.NodeName, m.Status.FrozenMilliseconds)
	awaitEventOf(s, "pod/"+second.Name, live)
	awaitEventOf(s, "deployment/web", live)
	assert.NotContains(t, s.Kubectl("events"), "FailedCreate")

	_, third := s.Succeeded(s.BeginAsGiven(handoff(second)), v1alpha1.StrategyHandoff)
	handedOff := "Migrated .*" + second.Name + " was handed off .* were not kept"
	awaitEventOf(s, "pod/"+third.Name, handedOff)
	awaitEventOf(s, "deployment/web", handedOff)

	now := fmt.Sprintf("is now pod %s on node %s", third.Name, third.Spec.NodeName)
	s.AwaitPods(1)
	assert.Contains(t, pluginRefusal(s, "migrate", first.Name), now)
	for _, name := range []string{first.Name, second.Name, third.Name} {
		shown := s.Kubectl("drover", "status", name)
		assert.Regexp(t, `New pod: +`+third.Name+`(?s:.*)Requester: +\S+\nStarted: .*\nEnded: .*\nDuration: +\d+s`, shown)
		assert.Regexp(t, m.Name+` +`+first.Name+` +Succeeded +Live`, shown)
	}
	assert.Contains(t, s.FailedWith(s.BeginAsGiven(Spec{PodName: first.Name}), v1alpha1.ReasonPodMoved).Status.Message, now)

	labels := fmt.Sprintf(`{namespace=%q,workload="Deployment/web"}`, s.Namespace)
	reported := controllerMetrics(t)
	for series, want := range map[string]float64{
		"drover_workload_migrations_total" + strings.Replace(labels, ",", `,outcome="Live",`, 1):    1,
		"drover_workload_migrations_total" + strings.Replace(labels, ",", `,outcome="Handoff",`, 1): 1,
		"drover_workload_reset_connections_total" + labels:                                          1,
		"drover_workload_pause_seconds_sum" + labels:                                                float64(m.Status.FrozenMilliseconds) / 1000,
	} {
		assert.InDelta(t, want, sample(reported, series), 1e-6, series)
	}
}

func TestAMoveThatKeepsANameShowsAsOneWithNoWarning(t *testing.T) {
	Long(t)
	t.Parallel()
	for name, template := range map[string]*corev1.Pod{"interim": SubjectPod("db"), "sequential": WithoutInterim(SubjectPod("db"))} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			pod := s.MoveAsGiven(s.StartSet(template), Node2)
			awaitEventOf(s, "statefulset/db", "Migrated .*db-0 moved live from node node1 to pod db-0 on node node2")
			awaitEventOf(s, "pod/db-0", "Migrated")
			assert.NotContains(t, s.Kubectl("events"), "FailedCreate")
			assert.NotRegexp(t, "Retries|All of this pod's", s.Kubectl("drover", "status", pod.Name))
		})
	}
}

func TestTheRequesterIsWhoAsked(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Kubectl("create", "rolebinding", "ada", "--clusterrole=edit", "--user=ada")
	s.Create(DeploymentOf(SubjectPod("web", "--memory=1"), 1))
	pod := s.PodOf("web")

	forged := &Migration{Spec: Spec{PodName: pod.Name}, ObjectMeta: metav1.ObjectMeta{
		Namespace: s.Namespace, Name: "forged", Annotations: map[string]string{v1alpha1.AnnotationRequestedBy: "someone-else"},
	}}
	ada := dryRunAs(t, "ada")
	Eventually(t, func() error { return ada.Create(t.Context(), forged) })
	assert.Equal(t, "ada", forged.Annotations[v1alpha1.AnnotationRequestedBy])

	s.Type(`! echo '{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":"'$POD'"}}' | kubectl create --as=ada -f - --raw "$URL"`,
		"POD="+pod.Name, "URL=/api/v1/namespaces/"+s.Namespace+"/pods/"+pod.Name+"/eviction")
	m, _ := s.Succeeded(migrationOf(s, pod), v1alpha1.StrategyLive)
	assert.Regexp(t, m.Name+` .* ada `, s.Kubectl("drover", "status"))
}
