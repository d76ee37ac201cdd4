package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/internal/packing"
)

// plansAtOnce bounds the nodes whose pods are being inspected at one time.
const plansAtOnce = 4

// Plan finds which of the nodes can be emptied into the others, by dry runs that it deletes again. Unless some are
// named, it looks at all that take pods.
func Plan(ctx context.Context, api client.Client, among Nodes) (*packing.Plan, error) {
	nodes, err := among.find(ctx, api)
	if err != nil {
		return nil, err
	}
	if len(among.Names) == 0 {
		nodes = slices.DeleteFunc(nodes, func(node corev1.Node) bool {
			return metav1.HasLabel(node.ObjectMeta, "node-role.kubernetes.io/control-plane")
		})
	}
	drains := chain(nodes, v1alpha1.NodeDrainSpec{DryRun: true}, 0)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(plansAtOnce)
	for _, drain := range drains {
		group.Go(func() error {
			if err := submit(groupCtx, api, drain); err != nil {
				return err
			}
			return errors.Join(drainFailure(drain, followDrain(groupCtx, api, drain, func() {})), remove(ctx, api, drain))
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	world, err := observe(ctx, api)
	if err != nil {
		return nil, err
	}
	return packing.Pack(world, drains), nil
}

func observe(ctx context.Context, api client.Reader) (packing.World, error) {
	var (
		nodes   corev1.NodeList
		agents  v1alpha1.MigrationNodeList
		drains  v1alpha1.NodeDrainList
		pods    corev1.PodList
		volumes corev1.PersistentVolumeList
		moves   v1alpha1.PodMigrationList
	)
	err := errors.Join(api.List(ctx, &nodes), api.List(ctx, &agents), api.List(ctx, &drains), api.List(ctx, &pods), api.List(ctx, &volumes), api.List(ctx, &moves))
	cluster := preflight.NewCluster(nodes.Items, agents.Items, drains.Items, time.Now())
	return packing.World{Cluster: cluster, Pods: pods.Items, Volumes: volumes.Items, Migrations: moves.Items}, err
}

// WritePlan prints what would become of each node's pods, and the command that does it.
func WritePlan(out io.Writer, plan *packing.Plan) error {
	var text strings.Builder
	var emptied []string
	for _, node := range plan.Nodes {
		if !node.CanBeEmptied {
			fmt.Fprintf(&text, "Node %s stays. %s\n", node.Name, node.Why)
		} else {
			emptied = append(emptied, node.Name)
			fmt.Fprintf(&text, "Node %s can be emptied.\n", node.Name)
		}
		rows := []string{"  NAMESPACE\tPOD\tHOW\tTO\tPAUSE\tBYTES\tREASON"}
		var blocks strings.Builder
		for _, pod := range node.Pods {
			bytes := ""
			if pod.Bytes > 0 {
				bytes = size(pod.Bytes)
			}
			rows = append(rows, "  "+row(pod.Namespace, pod.Name, string(pod.Outcome), pod.TargetNode, pause(pod.PredictedMilliseconds), bytes, string(pod.Reason)))
			if pod.Outcome != v1alpha1.OutcomeMoved && pod.Message != "" {
				fmt.Fprintf(&blocks, "  %s/%s: %s\n", pod.Namespace, pod.Name, pod.Message)
			}
		}
		if len(rows) > 1 {
			text.WriteString(aligned(rows...) + blocks.String())
		}
		text.WriteString("\n")
	}
	if emptied == nil {
		text.WriteString("No node can be emptied into the others.\n")
	} else {
		text.WriteString("To follow this plan, run: kubectl drover drain " + strings.Join(emptied, " ") + "\n")
	}
	_, err := io.WriteString(out, printable(text.String()))
	return err
}
