package test

import (
	"context"
	"errors"
	"fmt"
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
	patience     = 90 * time.Second
	pollInterval = 100 * time.Millisecond
)

// space is a test's own namespace.
type space struct {
	*testing.T
	namespace string
	emptied   bool
}

func newSpace(t *testing.T) *space {
	t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}
	require.NoError(t, api.Create(t.Context(), namespace))
	s := &space{T: t, namespace: namespace.Name}
	// Pods are refused until their ServiceAccount exists.
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "default"}}
	require.NoError(t, client.IgnoreAlreadyExists(api.Create(t.Context(), account)))

	t.Cleanup(func() {
		s.deleteWorkloads()
		assert.NoError(t, client.IgnoreNotFound(api.Delete(context.Background(), namespace)))
	})
	return s
}

// deleteWorkloads spares a test's end the five seconds that the namespace controller takes to begin.
func (s *space) deleteWorkloads() {
	if s.emptied {
		return
	}
	ctx := context.Background()
	if s.emptied = true; s.Failed() {
		s.describe(ctx)
	}
	for _, kind := range []client.Object{&appsv1.Deployment{}, &appsv1.ReplicaSet{}, &appsv1.StatefulSet{}, &appsv1.DaemonSet{}, &batchv1.Job{}, &v1alpha1.PodMigration{}, &corev1.Pod{}} {
		assert.NoError(s, api.DeleteAllOf(ctx, kind, client.InNamespace(s.namespace), client.GracePeriodSeconds(1), client.PropagationPolicy(metav1.DeletePropagationBackground)))
	}
}

// long leaves a test to `make test-e2e`.
func long(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for make test: make test-e2e runs it")
	}
}

// describe logs what helps to understand a failure.
func (s *space) describe(ctx context.Context) {
	for _, args := range [][]string{{"pods", "-o", "wide"}, {"podmigrations", "-o", "yaml"}, {"events"}} {
		output, _ := lab.Kubectl(ctx, append([]string{"-n", s.namespace, "get"}, args...)...).CombinedOutput()
		s.Logf("%s", output)
	}
	for _, node := range lab.Nodes {
		output, _ := node.Run(ctx, "grep", "-F", s.namespace, "/var/log/"+cluster.Agent+".log")
		s.Logf("the agent of %s:\n%s", node.Name, output)
	}
}

// errQueued marks a wait for the moves of other tests, since all share the places of three nodes.
var errQueued = errors.New("it waits for its turn")

// eventually waits until check reports no error. Its patience starts afresh after errQueued, for a while.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	began := time.Now()
	deadline := began.Add(patience)
	for tick := time.Tick(pollInterval); ; <-tick {
		err := check()
		if err == nil {
			return
		}
		if errors.Is(err, errQueued) && time.Since(began) < 2*patience {
			deadline = time.Now().Add(patience)
		}
		require.True(t, time.Now().Before(deadline), "after %s: %v", time.Since(began).Round(time.Second), err)
	}
}

// expect is a check for eventually.
func expect(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (s *space) create(object client.Object) {
	s.Helper()
	object.SetNamespace(s.namespace)
	if pod, isPod := object.(*corev1.Pod); isPod {
		verifyMemory(&pod.ObjectMeta)
	}
	require.NoError(s, api.Create(s.Context(), object))
}

// await rereads an object until the condition holds.
func await[T client.Object](s *space, object T, what string, condition func(T) bool) T {
	s.Helper()
	key := client.ObjectKeyFromObject(object)
	eventually(s.T, func() error {
		// Decoding into a used object would keep the fields that have gone.
		object = reflect.New(reflect.TypeOf(object).Elem()).Interface().(T)
		if err := api.Get(s.Context(), key, object); err != nil {
			return err
		}
		err := expect(condition(object), "%s is not %s", key.Name, what)
		if m, moves := client.Object(object).(*migration); err != nil && moves && m.Status.Ledger.QueuedSince != nil {
			return errors.Join(err, errQueued)
		}
		return err
	})
	return object
}

// try runs kubectl in the namespace, and returns both its streams.
func (s *space) try(args ...string) (string, error) {
	split := slices.Index(args, "--")
	if split < 0 {
		split = len(args)
	}
	output, err := lab.Kubectl(s.Context(), slices.Insert(slices.Clone(args), split, "-n", s.namespace)...).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func (s *space) kubectl(args ...string) string {
	s.Helper()
	output, err := s.try(args...)
	require.NoError(s, err, "kubectl %v: %s", args, output)
	return output
}

// shell runs a script in a pod's container.
func (s *space) shell(pod *corev1.Pod, container, script string) string {
	s.Helper()
	return s.kubectl("exec", pod.Name, "-c", container, "--", "sh", "-ec", script)
}

// on runs a script on a node, also while the test cleans up.
func on(t *testing.T, node *cluster.Machine, script string, args ...string) string {
	t.Helper()
	output, err := node.Run(context.Background(), "sh", append([]string{"-ec", script, "sh"}, args...)...)
	require.NoError(t, err)
	return strings.TrimSpace(output)
}
