package nodesetup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/network/kept"
	"drover.dev/drover/shim/fence"
)

// Uninstall undoes Install, unless pods or migrations rely on it. The operator's own settings stay.
func (n Node) Uninstall(ctx context.Context) error {
	record, err := readReceipt()
	if err != nil {
		return err
	}
	containerd := n.containerd(record)
	now, err := containerd.ask(ctx)
	if err != nil {
		return err
	}
	if err := containerd.locate(ctx); err != nil {
		return err
	}
	runtimeFiles, err := containerd.withoutRuntime()
	if err != nil {
		return err
	}
	api, err := n.cluster(ctx)
	if err != nil {
		return err
	}
	if err := n.requireUnused(ctx, api, containerd); err != nil {
		return err
	}
	if err := n.withdraw(ctx, api, containerd); err != nil {
		return err
	}
	if err := forgetAddresses(ctx, containerd); err != nil {
		return err
	}
	if err := containerd.setHook(ctx, false); err != nil {
		return err
	}
	restarted, err := containerd.reconfigure(ctx, runtimeFiles, now.hasRuntime, false)
	if err != nil {
		return err
	}
	if restarted {
		n.say("Removed the drover runtime from %s, and restarted %s.", containerd.Config, containerd.Unit)
	}
	if err := n.removeFiles(ctx, now); err != nil {
		return err
	}
	n.say("Drover is uninstalled from node %s.", n.Agent.NodeName)
	return nil
}

// cluster returns nil for a node that has left its own.
func (n Node) cluster(ctx context.Context) (client.Client, error) {
	if firstExisting(n.Agent.Kubeconfig) == "" {
		n.say("There is no %s, so the node is taken to have left its cluster.", n.Agent.Kubeconfig)
		return nil, nil
	}
	api, err := connect(n.Agent.Kubeconfig)
	if err != nil {
		return nil, err
	}
	if err = api.Get(ctx, client.ObjectKey{Name: n.Agent.NodeName}, &corev1.Node{}); apierrors.IsNotFound(err) {
		n.say("There is no Node %s, so the node is taken to have left its cluster.", n.Agent.NodeName)
		return nil, nil
	}
	return api, err
}

// requireUnused and withdraw get no api for a node that has left its cluster.
func (n Node) requireUnused(ctx context.Context, api client.Client, containerd daemon) error {
	now, err := containerd.ask(ctx)
	if err != nil {
		return err
	}
	if len(now.pods) > 0 {
		return fmt.Errorf("pods run on the Drover runtime here: %s; move or delete them first", strings.Join(now.pods, ", "))
	}
	if api == nil {
		return nil
	}
	var addresses v1alpha1.KeptAddressList
	if err := api.List(ctx, &addresses, client.Limit(1)); err != nil && !clusterLacksDrover(err) {
		return fmt.Errorf("look for kept addresses: %w", err)
	} else if len(addresses.Items) > 0 {
		first := addresses.Items[0]
		return fmt.Errorf("this node translates the addresses that moved pods keep, such as %s in namespace %s; restart those pods, or take the node out of the cluster",
			first.Spec.Address, first.Namespace)
	}
	for _, role := range []string{v1alpha1.FieldSourceNode, v1alpha1.FieldTargetNode} {
		var migrations v1alpha1.PodMigrationList
		if err := api.List(ctx, &migrations, client.MatchingFields{role: n.Agent.NodeName}); err != nil && !clusterLacksDrover(err) {
			return fmt.Errorf("look for this node's migrations: %w", err)
		}
		for _, m := range migrations.Items {
			if m.Moving() && m.Status.Phase != v1alpha1.PhaseSuspended {
				return fmt.Errorf("PodMigration %s/%s is under way on this node; let it end first", m.Namespace, m.Name)
			}
		}
	}
	return nil
}

// withdraw takes the node out of Drover's use. A pod may have been placed meanwhile, and then the agent comes back.
func (n Node) withdraw(ctx context.Context, api client.Client, containerd daemon) error {
	hasAgent := firstExisting(agentUnitFile) != ""
	if hasAgent {
		if _, err := systemctl(ctx, "disable", "--now", agentUnit); err != nil {
			return err
		}
	}
	if api == nil {
		return nil
	}
	err := node.Label(ctx, api, n.Agent.NodeName, false)
	if err == nil {
		err = n.requireUnused(ctx, api, containerd)
	}
	if err == nil {
		err = api.Delete(ctx, &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: n.Agent.NodeName}})
		if clusterLacksDrover(err) {
			err = nil
		}
	}
	if err != nil && hasAgent {
		_, startErr := systemctl(context.WithoutCancel(ctx), "enable", "--now", agentUnit)
		return errors.Join(err, startErr)
	}
	return err
}

// forgetAddresses removes the rules and reservations that no agent will keep true any more.
func forgetAddresses(ctx context.Context, containerd daemon) error {
	runtime, err := node.NewRuntime(containerd.socket, "", "")
	if err != nil {
		return err
	}
	ipam, err := runtime.IPAM(ctx)
	if err != nil {
		return err
	}
	return kept.Forget(ipam.HostLocal, runtime.RunsSandbox(ctx))
}

func (n Node) removeFiles(ctx context.Context, containerd facts) error {
	options, err := layout.Read(runcConfig)
	if err != nil {
		return err
	}
	if _, err := apply(containerdconf.Files{runcConfig: containerdconf.WithoutBlock(options), agentUnitFile: ""}); err != nil {
		return err
	}
	_, err = systemctl(ctx, "daemon-reload")
	errs := []error{err, unlink(commandTarget(), commandLink), unlink(ownCRIU(), filepath.Join(containerd.programDir, "criu"))}

	// The state and staging folders are the operator's choice, and may hold other things.
	own := []string{
		filepath.Dir(health.File), fixups.Yard, string(fence.Node), facade.MeetingPlace, "/var/log/" + layout.CRIULogs,
		filepath.Join(n.Agent.StateDir, "journal.db"), filepath.Join(n.Agent.StateDir, "key.pem"), filepath.Join(n.Agent.StateDir, "agent.lock"), layout.Reservations,
	}
	if firstExisting(filepath.Join(layout.Root, layout.Packaged)) == "" {
		own = append(own, layout.Root)
	}
	for _, path := range own {
		errs = append(errs, checkpoint.RemoveWorkDir(path))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if _, err := apply(containerdconf.Files{layout.NodeSettings: "", receiptFile: "", attemptFile: ""}); err != nil {
		return err
	}
	for _, dir := range []string{n.Agent.StagingDir, n.Agent.StateDir, filepath.Dir(fixups.Yard), filepath.Dir(receiptFile), filepath.Dir(runcConfig)} {
		_ = os.Remove(dir) // Only if it is empty.
	}
	return nil
}
