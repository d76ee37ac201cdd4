package e2e

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
	. "drover.dev/drover/test/harness"
)

// govern returns once the controller judges the pod by the policy named want.
func govern(s *Space, pod *corev1.Pod, name, want string, defaults v1alpha1.Defaults) {
	s.Helper()
	s.Create(&v1alpha1.MigrationPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.MigrationPolicySpec{Selector: *onlyApp(pod.Labels["app"]), Defaults: defaults},
	})
	Eventually(s.T, func() error {
		applied := s.Check(pod.Name)[pod.Name].Policy
		return Expect(applied == want, "the policy is %q", applied)
	})
}

var impossiblePause = Terms{Strategy: v1alpha1.StrategyLive, MaxPause: &metav1.Duration{Duration: time.Millisecond}}

func TestAnEvictionObeysThePolicyAndAMigrationsOwnFieldsWin(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web", "--memory=1"), 1))
	pod := s.PodOf("web")
	before, terms := s.State(pod), impossiblePause
	s.DialSubject(pod)
	terms.Connections = v1alpha1.ConnectionsReset
	govern(s, pod, "senior", "senior", v1alpha1.Defaults{Terms: terms, OnEviction: v1alpha1.OnEvictionBlock})
	// Policies of the same second would go by name.
	created := time.Now().Unix()
	Eventually(t, func() error { return Expect(time.Now().Unix() > created, "it is still the same second") })
	govern(s, pod, "junior", "senior", v1alpha1.Defaults{OnEviction: v1alpha1.OnEvictionEvict})

	require.True(t, apierrors.IsTooManyRequests(s.Evict(pod.Name)))
	m := s.FailedWith(migrationOf(s, pod), v1alpha1.ReasonPauseTooLong)
	assert.Regexp(t, `Policy: +senior`, s.Kubectl("drover", "status", m.Name))
	require.True(t, apierrors.IsTooManyRequests(s.Evict(pod.Name)), "block holds after the failure")
	s.RequireRunsOn(pod, before)

	m, moved := s.Succeeded(s.BeginAsGiven(Spec{PodName: pod.Name, Terms: Terms{MaxPause: &metav1.Duration{Duration: time.Hour}}}), v1alpha1.StrategyLive)
	assert.EqualValues(t, 1, m.Status.Connections.Reset)
	assert.NotContains(t, moved.Labels, v1alpha1.LabelOnEviction, "the policy has left a mark that would outlast it")

	s.Kubectl("label", "pod", moved.Name, v1alpha1.LabelOnEviction+"=evict")
	assert.NoError(t, s.Evict(moved.Name), "the pod's own label wins")
}

func TestAPolicyGivesASlowdownAndAnEvictionsTimeUnlessThePodHasItsOwn(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	for name, own := range map[string]time.Duration{"governed": 0, "annotated": 2 * time.Hour} {
		pod := SubjectPod(name, "--memory=1")
		if own > 0 {
			pod.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: own.String()}
		}
		pod = s.Start(pod)
		govern(s, pod, name, name, v1alpha1.Defaults{Terms: Terms{AllowSlowdown: new(true)}, EvictionTimeout: &metav1.Duration{Duration: time.Hour}})

		require.True(t, apierrors.IsTooManyRequests(s.Evict(pod.Name)))

		m := s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseSucceeded)
		assert.WithinDuration(t, m.CreationTimestamp.Add(cmp.Or(own, time.Hour)), m.Due(), time.Minute, name)
		assert.Equal(t, new(true), m.Terms().AllowSlowdown)
	}
}

func TestADrainObeysThePolicy(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	pod := s.Start(SubjectPod("game", "--memory=1"))
	before := s.State(pod)
	govern(s, pod, "games", "games", v1alpha1.Defaults{Terms: impossiblePause})

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{PodSelector: onlyApp("game")}), v1alpha1.DrainPodsRemain)
	assert.Equal(t, v1alpha1.ReasonPauseTooLong, drain.Status.Pods[0].Reason)
	s.RequireRunsOn(pod, before)
}

func TestAPolicyGivesAllowancesAStandbyAndTheEvictionsOfStockPods(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	ported := SubjectPod("ported")
	ported.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: SubjectPort, HostPort: 28021}}
	ported = s.Start(ported)
	require.Equal(t, v1alpha1.ReasonHostPort, s.Check(ported.Name)[ported.Name].Reason)
	govern(s, ported, "ports", "ports", v1alpha1.Defaults{Allow: []allow.Word{allow.HostPort}})
	assert.Equal(t, cli.OutcomeLive, s.Check(ported.Name)[ported.Name].Outcome)

	guarded := s.Start(SubjectPod("guarded"))
	govern(s, guarded, "guards", "guards", v1alpha1.Defaults{Standby: v1alpha1.StandbyWarm})
	standby := s.AwaitStandby(guarded)
	s.Kubectl("delete", "migrationpolicy", "guards")
	Eventually(t, func() error {
		return Expect(!slices.ContainsFunc(s.Pods(), func(pod corev1.Pod) bool { return pod.Name == standby.Status.TargetPod }), "the standby stays")
	})

	stock := s.Start(StockPodOn("stock", Node1))
	before := s.State(stock)
	govern(s, stock, "stock", "stock", v1alpha1.Defaults{OnEviction: v1alpha1.OnEvictionMigrate})
	require.True(t, apierrors.IsTooManyRequests(s.Evict(stock.Name)))
	_, moved := s.Succeeded(migrationOf(s, stock), v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
}

func TestAMalformedPolicyIsRefusedByItsField(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	for field, spec := range map[string]string{
		"maxPause":   `{selector: {}, maxPause: soon}`,
		"standby":    `{selector: {}, standby: 1ms}`,
		"allow":      `{selector: {}, allow: [everything]}`,
		"onEviction": `{selector: {}, onEviction: sometimes}`,
		"selector":   `{selector: {matchExpressions: [{key: app, operator: Near}]}}`,
	} {
		assert.Contains(t, s.Type(`! kubectl create -f - <<<"$POLICY"`, "POLICY=apiVersion: drover.dev/v1alpha1\nkind: MigrationPolicy\nmetadata: {name: p}\nspec: "+spec), field)
	}
	assert.Empty(t, s.Kubectl("get", "migrationpolicies", "-o", "name"))
}
