package harness

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// patience is far more than any step needs; it only ends a test that has failed.
var (
	Patience     = 90 * time.Second
	PollInterval = 100 * time.Millisecond
)

// Space is a test's own namespace.
type Space struct {
	*testing.T
	Namespace string
	emptied   bool
}

func NewSpace(t *testing.T) *Space {
	t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}
	require.NoError(t, API.Create(t.Context(), namespace))
	s := &Space{T: t, Namespace: namespace.Name}
	// Pods are refused until their ServiceAccount exists.
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "default"}}
	require.NoError(t, client.IgnoreAlreadyExists(API.Create(t.Context(), account)))

	t.Cleanup(func() {
		s.DeleteWorkloads()
		assert.NoError(t, client.IgnoreNotFound(API.Delete(context.Background(), namespace)))
	})
	return s
}

// DeleteWorkloads spares a test's end the five seconds that the namespace controller takes to begin.
func (s *Space) DeleteWorkloads() {
	if s.emptied {
		return
	}
	ctx := context.Background()
	if s.emptied = true; s.Failed() {
		s.describe(ctx)
	}
	for _, kind := range []client.Object{&appsv1.Deployment{}, &appsv1.ReplicaSet{}, &appsv1.StatefulSet{}, &appsv1.DaemonSet{}, &batchv1.Job{}, &v1alpha1.PodMigration{}, &corev1.Pod{}} {
		assert.NoError(s, API.DeleteAllOf(ctx, kind, client.InNamespace(s.Namespace), client.GracePeriodSeconds(1), client.PropagationPolicy(metav1.DeletePropagationBackground)))
	}
}

// Long leaves a test to `make test-e2e`.
func Long(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for make test: make test-e2e runs it")
	}
}

// describe logs what helps to understand a failure.
func (s *Space) describe(ctx context.Context) {
	for _, args := range [][]string{{"pods", "-o", "wide"}, {"podmigrations", "-o", "yaml"}, {"events"}} {
		output, _ := Lab.Kubectl(ctx, append([]string{"-n", s.Namespace, "get"}, args...)...).CombinedOutput()
		s.Logf("%s", output)
	}
	for _, node := range Lab.Nodes {
		output, _ := node.Run(ctx, "grep", "-F", s.Namespace, "/var/log/"+cluster.Agent+".log")
		s.Logf("the agent of %s:\n%s", node.Name, output)
	}
}

// errUnderWay marks a migration that takes a step or waits for its turn. How long that lasts depends on the
// other tests, since all share the cores and the places of three nodes.
var errUnderWay = errors.New("it is under way")

// Eventually waits until check reports no error. Its patience starts afresh after errUnderWay, for a while.
func Eventually(t *testing.T, check func() error) {
	t.Helper()
	began := time.Now()
	deadline := began.Add(Patience)
	for tick := time.Tick(PollInterval); ; <-tick {
		err := check()
		if err == nil {
			return
		}
		if errors.Is(err, errUnderWay) && time.Since(began) < 2*Patience {
			deadline = time.Now().Add(Patience)
		}
		require.True(t, time.Now().Before(deadline), "after %s: %v", time.Since(began).Round(time.Second), err)
	}
}

// Expect is a check for eventually.
func Expect(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (s *Space) Create(object client.Object) {
	s.Helper()
	object.SetNamespace(s.Namespace)
	if pod, isPod := object.(*corev1.Pod); isPod {
		verifyMemory(&pod.ObjectMeta)
	}
	require.NoError(s, API.Create(s.Context(), object))
}

// Await rereads an object until the condition holds.
func Await[T client.Object](s *Space, object T, what string, condition func(T) bool) T {
	s.Helper()
	key := client.ObjectKeyFromObject(object)
	var progress time.Time
	Eventually(s.T, func() error {
		// Decoding into a used object would keep the fields that have gone.
		object = reflect.New(reflect.TypeOf(object).Elem()).Interface().(T)
		if err := API.Get(s.Context(), key, object); err != nil {
			return err
		}
		err := Expect(condition(object), "%s is not %s", key.Name, what)
		if m, moves := client.Object(object).(*Migration); err != nil && moves && (m.Status.Ledger.QueuedSince != nil || m.Status.LastProgress().After(progress)) {
			progress = m.Status.LastProgress()
			return errors.Join(err, errUnderWay)
		}
		return err
	})
	return object
}

// Try runs kubectl in the namespace, and returns both its streams.
func (s *Space) Try(args ...string) (string, error) {
	split := slices.Index(args, "--")
	if split < 0 {
		split = len(args)
	}
	output, err := Lab.Kubectl(s.Context(), slices.Insert(slices.Clone(args), split, "-n", s.Namespace)...).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func (s *Space) Kubectl(args ...string) string {
	s.Helper()
	output, err := s.Try(args...)
	require.NoError(s, err, "kubectl %v: %s", args, output)
	return output
}

// Shell runs a script in a pod's container.
func (s *Space) Shell(pod *corev1.Pod, container, script string) string {
	s.Helper()
	return s.Kubectl("exec", pod.Name, "-c", container, "--", "sh", "-ec", script)
}

// Type runs a script as an administrator whose context has this namespace, with variables given as NAME=VALUE.
func (s *Space) Type(script string, variables ...string) string {
	s.Helper()
	const setUp = `kubectl config view --raw >"$0"; export KUBECONFIG=$0; kubectl config set-context --current --namespace "$1" >/dev/null; `
	shell := Lab.Admin(s.Context(), "bash", "-euo", "pipefail", "-c", setUp+script, filepath.Join(s.TempDir(), "kubeconfig"), s.Namespace)
	shell.Env = append(shell.Env, variables...)
	said, err := shell.CombinedOutput()
	require.NoError(s, err, "%s%s", script, said)
	return string(said)
}

// On runs a script on a node, also while the test cleans up.
func On(t *testing.T, node *cluster.Machine, script string, args ...string) string {
	t.Helper()
	output, err := node.Run(context.Background(), "sh", append([]string{"-ec", script, "sh"}, args...)...)
	require.NoError(t, err)
	return strings.TrimSpace(output)
}
