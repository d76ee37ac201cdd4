package provision

import (
	"context"
	"errors"
	"fmt"
	"log"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	"drover.dev/drover/hack/lab/machine"
)

const (
	droverNamespace = "drover-system"
	controllerName  = "drover-controller"
)

// installDrover installs or updates Drover from a folder of artifacts, and returns when all its parts are ready.
func installDrover(ctx context.Context, lab *cluster.Lab, api *apiClient, artifacts string) error {
	log.Print("installing Drover")
	// The nodes come first, since a containerd that restarts would hold up the controller's pod.
	archive := filepath.Join(artifacts, pack.ControllerImage)
	err := onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error {
		if lab.VM == nil || node == controllerNode(lab) {
			if err := node.Load(ctx, archive); err != nil {
				return err
			}
		}
		return setUpNode(ctx, node, artifacts)
	})
	if err != nil {
		return err
	}
	if err := installChart(ctx, lab, artifacts); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, node := range lab.Nodes {
		group.Go(func() error {
			return await(ctx, lab, "the agent on "+node.Name, node.LogPath(cluster.Agent), func(ctx context.Context) error {
				return agentReady(ctx, api, node.Name)
			})
		})
	}
	group.Go(func() error {
		return await(ctx, lab, "the controller", "", func(ctx context.Context) error { return controllerReady(ctx, api) })
	})
	return group.Wait()
}

// controllerNode runs the controller among virtual machines, so that the others can lose power without it.
func controllerNode(lab *cluster.Lab) *cluster.Machine { return lab.Nodes[2] }

func installChart(ctx context.Context, lab *cluster.Lab, artifacts string) error {
	digests, err := image.Digests(filepath.Join(artifacts, pack.ControllerImage))
	if err != nil {
		return err
	}
	// Tests scale the controller and edit objects, and this puts them back.
	args := []string{"upgrade", "--install", "drover", filepath.Join(artifacts, pack.Chart),
		"--reset-values", "--take-ownership", "--force-conflicts", "--history-max=2", "--set=installer.enabled=false"}
	for _, digest := range digests {
		// Builds of a changed tree share a tag.
		args = append(args, "--set-string=controller.podAnnotations.image="+digest.String())
	}
	if lab.VM != nil {
		args = append(args, fmt.Sprintf("--set-json=controller.nodeSelector={%q:%q}", corev1.LabelHostname, controllerNode(lab).Name))
	} else {
		args = append(args, "--set=store.url=file://"+machine.SharedDir, "--set=store.volume.hostPath.path="+machine.SharedDir)
	}
	helm, err := lab.Helm(ctx, args...)
	if err != nil {
		return err
	}
	if _, err := cluster.Output(helm); err != nil {
		return fmt.Errorf("install the chart: %w", err)
	}
	return nil
}

// controllerReady looks at the pods too, because a Deployment's status lags behind their deletion.
func controllerReady(ctx context.Context, api *apiClient) error {
	deployment, err := api.AppsV1().Deployments(droverNamespace).Get(ctx, controllerName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	pods, err := api.CoreV1().Pods(droverNamespace).List(ctx,
		metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(deployment.Spec.Selector)})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		ready := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
		if pod.DeletionTimestamp != nil {
			return fmt.Errorf("the old pod %s has not ended", pod.Name)
		}
		if !ready {
			return fmt.Errorf("its pod is not ready: see `lab kubectl -n %s logs %s`", droverNamespace, pod.Name)
		}
	}
	status, wanted := deployment.Status, *deployment.Spec.Replicas
	if status.ObservedGeneration < deployment.Generation || status.UpdatedReplicas != wanted ||
		status.AvailableReplicas != wanted || len(pods.Items) != int(wanted) {
		return errors.New("its Deployment has not rolled out")
	}
	return nil
}
