package main

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	writers = 16
	// imagesPerNode is the most that a kubelet reports, and most of a Node's size.
	imagesPerNode = 50
)

func nodeName(i int) string { return fmt.Sprintf("simulated-%04d", i) }

func each(ctx context.Context, count int, create func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(writers)
	for i := 0; i < count && ctx.Err() == nil; i++ {
		group.Go(func() error { return create(ctx, i) })
	}
	return group.Wait()
}

// addNodes makes Nodes and MigrationNodes like node1's. They are tainted, and have no address that could be dialled.
func addNodes(ctx context.Context, api client.Client, count int) error {
	var model corev1.Node
	var agent v1alpha1.MigrationNode
	key := client.ObjectKey{Name: "node1"}
	if err := errors.Join(api.Get(ctx, key, &model), api.Get(ctx, key, &agent)); err != nil {
		return err
	}
	model.Status.Addresses, agent.Status.Address, agent.Status.Networks = nil, "", nil
	for i := len(model.Status.Images); i < imagesPerNode; i++ {
		name := fmt.Sprint("registry.example/team/image-", i)
		model.Status.Images = append(model.Status.Images, corev1.ContainerImage{Names: []string{fmt.Sprintf("%s@sha256:%064x", name, i), name + ":1"}, SizeBytes: 1 << 27})
	}
	return each(ctx, count, func(ctx context.Context, i int) error {
		node := &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: nodeName(i), Labels: map[string]string{corev1.LabelHostname: nodeName(i), v1alpha1.LabelRuntime: "true"}},
			Spec:       corev1.NodeSpec{Taints: []corev1.Taint{{Key: "simulated", Effect: corev1.TaintEffectNoSchedule}}},
			Status:     *model.Status.DeepCopy(),
		}
		published := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: node.Name}, Status: *agent.Status.DeepCopy()}
		return errors.Join(api.Create(ctx, node), api.Create(ctx, published))
	})
}

// addPods spreads pods of the Drover runtime over the simulated nodes.
func addPods(ctx context.Context, api client.Client, count, nodes int) error {
	return each(ctx, count, func(ctx context.Context, i int) error {
		return api.Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: fmt.Sprint("simulated-", i), Labels: map[string]string{"app": fmt.Sprint("app-", i/30)}},
			Spec: corev1.PodSpec{
				NodeName: nodeName(i % nodes), RuntimeClassName: new(v1alpha1.RuntimeClass), AutomountServiceAccountToken: new(false),
				Containers: []corev1.Container{{
					Name: "main", Image: "registry.example/team/image-1:1",
					Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m")}},
				}},
			},
		})
	})
}
