package e2e

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func ownedBy[T client.Object](pod *corev1.Pod, object T) T {
	object.SetOwnerReferences([]metav1.OwnerReference{OwnerReferenceTo(pod)})
	return object
}

func TestWhatAPodOwnsStays(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("managed")), 1))
	owners := []*corev1.Pod{s.Start(SubjectPod("bare")), s.PodOf("managed")}
	var dependents [][]client.Object
	for _, owner := range owners {
		name := "of-" + owner.Labels["app"]
		config := ownedBy(owner, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"key": "value"}})
		s.Create(config)
		dependents = append(dependents, []client.Object{config, s.Start(ownedBy(owner, StockPodOn(name, Node3)))})
	}
	requireOwned := func() {
		for i, owner := range owners {
			for _, dependent := range dependents[i] {
				uid := dependent.GetUID()
				require.NoError(t, API.Get(t.Context(), client.ObjectKeyFromObject(dependent), dependent))
				assert.Equal(t, uid, dependent.GetUID())
				assert.Nil(t, dependent.GetDeletionTimestamp())
				assert.Equal(t, []metav1.OwnerReference{OwnerReferenceTo(owner)}, dependent.GetOwnerReferences())
			}
		}
	}

	for _, to := range []*cluster.Machine{Node2, Node3} {
		for i, owner := range owners {
			owners[i] = s.MoveAsGiven(owner, to)
		}
		requireOwned()
	}
	s.RemoveNode(Node1)
	requireOwned()

	s.Kubectl("delete", "pod", "bare", "--wait=false")
	Eventually(t, func() error {
		err := API.Get(t.Context(), client.ObjectKeyFromObject(dependents[0][0]), &corev1.ConfigMap{})
		return Expect(apierrors.IsNotFound(err), "the ConfigMap outlasts its pod")
	})
}

func TestADependentThatCannotBeGivenAwayIsRefusedByName(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("owner"))
	s.Create(ownedBy(pod, &corev1.LimitRange{ObjectMeta: metav1.ObjectMeta{Name: "limits"}}))

	m := s.FailedWith(s.Begin(Spec{PodName: pod.Name}), v1alpha1.ReasonDependentNotKept)
	assert.Contains(t, m.Status.Message, "LimitRange limits")

	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.LostDependents))
	s.Move(pod, Node2.Name)
}

func TestTheControllerCanChangeOnlyTheOwnerOfADependent(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "config"}, Data: map[string]string{"key": "value"}}
	s.Create(object)
	config, err := Lab.RESTConfig()
	require.NoError(t, err)
	config.Impersonate.UserName = "system:serviceaccount:drover-system:drover-controller"
	controller, err := client.New(config, client.Options{})
	require.NoError(t, err)
	for _, patch := range []string{
		`{"data": {"key": "other"}}`, `{"data": null}`, `{"metadata": {"labels": {"a": "b"}}}`,
		`{"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "none", "uid": "none"}]}}`,
	} {
		assert.ErrorContains(t, controller.Patch(t.Context(), object, client.RawPatch(types.MergePatchType, []byte(patch))), "may only give what a pod owns", patch)
	}
}

func TestAControllerKeepsItsLease(t *testing.T) {
	Long(t)
	const image = "lab.local/operator:1"
	s := NewSpace(t)
	require.NoError(t, LoadProgram(context.Background(), image, "../guests/operator"))
	s.Kubectl("create", "role", "leader", "--verb=get,create,update", "--resource=leases,events")
	s.Kubectl("create", "rolebinding", "leader", "--role=leader", "--serviceaccount="+s.Namespace+":default")
	template := Preferring(Node1, SubjectPod("operator"))
	template.Spec.Containers[0].Image = image
	s.Create(DeploymentOf(template, 1))
	pod := s.PodOf("operator")
	renewedAfter := func(moment time.Time) *coordinationv1.Lease {
		return Await(s, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "operator"}}, "renewed", func(lease *coordinationv1.Lease) bool {
			return lease.Spec.RenewTime != nil && lease.Spec.RenewTime.After(moment)
		})
	}
	first := renewedAfter(time.Time{})

	assert.Contains(t, s.Kubectl("drover", "check", pod.Name, "--keep-name"), v1alpha1.AnnotationAfterMove)
	var last *Migration
	for _, to := range []*cluster.Machine{Node2, Node3} {
		old := pod
		last = s.AwaitPhase(s.BeginAsGiven(Spec{PodName: pod.Name, TargetNode: to.Name}), v1alpha1.PhaseSucceeded)
		require.Equal(t, v1alpha1.StrategyLive, last.Status.Strategy)
		pod = s.Pod(last.Status.TargetPod)
		Await(s, old, "kept only for its token", v1alpha1.OnlyHoldsToken)
		if to == Node2 {
			t.Log("a drain does not wait for it")
			uncordon := Cordon(t, Node1)
			s.Kubectl("drain", Node1.Name, "--pod-selector=app=operator", "--timeout=20s")
			uncordon()
		}
	}
	s.RemoveNode(Node1)
	s.RequireNothingLeft(last)
	s.AwaitPods(1)

	// The API server remembers a good token for ten seconds, and a leader gives up after ten more.
	lease := renewedAfter(time.Now().Add(20 * time.Second))
	assert.Equal(t, first.Spec.HolderIdentity, lease.Spec.HolderIdentity)
	assert.Equal(t, first.Spec.LeaseTransitions, lease.Spec.LeaseTransitions)
	assert.Zero(t, Restarts(s.Pod(pod.Name)))
	assert.NotContains(t, s.Kubectl("logs", pod.Name), "Unauthorized")
}
