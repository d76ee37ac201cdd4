package nodesetup

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/version"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/node"
)

const (
	runInstall  = "Run `drover-agent install`."
	dialTimeout = 3 * time.Second
)

// Examine checks the node, and changes nothing.
func (n Node) Examine(ctx context.Context, report *doctor.Report) {
	record, err := readReceipt()
	if err != nil {
		report.Fail("Install", err.Error(), "Run the release that wrote that file.")
	}
	if containerd, now, answers := n.examineFitness(ctx, report, record); answers {
		examineRuntimes(report, now)
		examineCNI(ctx, report, containerd)
	}
	n.examineMachine(report)
	examineAgent(ctx, report)
	n.examineCluster(ctx, report)
}

func (n Node) examineMachine(report *doctor.Report) {
	var machine v1alpha1.MigrationNodeStatus
	err := node.Describe(&machine)
	report.Check("CRIU", err, fmt.Sprintf("%s, on cgroup v%d", machine.CRIUVersion, machine.CgroupVersion), "Run `drover-agent install`, which brings its own.")

	var disk unix.Statfs_t
	if err := unix.Statfs(n.Agent.StagingDir, &disk); err != nil {
		report.Fail("Staging", n.Agent.StagingDir+": "+err.Error(), "Start the agent, which makes that folder.")
	} else {
		report.OK("Staging", "%d MiB free in %s", int64(disk.Bavail)*disk.Bsize>>20, n.Agent.StagingDir)
	}
}

func examineRuntimes(report *doctor.Report, now facts) {
	if _, outcome, _ := lastAttempt(); outcome != "" {
		report.Fail("Last restart", outcome, retryHint)
	}
	_, err := os.Stat(layout.Root + "/" + layout.Shim)
	if !now.hasRuntime {
		err = errors.New("containerd has no runtime named " + v1alpha1.RuntimeClass)
	}
	report.Check("Runtime", err, fmt.Sprintf("%s, with %d pods", v1alpha1.RuntimeClass, len(now.pods)), runInstall)

	const subject, consequence = "Stock runtime", ", so its pods are handed off, not moved live"
	switch missing, err := (checkpoint.KubeletEngine{CRIUConfig: runcConfig}).MissingOptions(); {
	case err != nil:
		report.Warn(subject, err.Error()+consequence, runInstall)
	case len(missing) > 0:
		report.Warn(subject, runcConfig+" lacks "+strings.Join(missing, ", ")+consequence, runInstall)
	case now.programDir == "" || requireMount(now.programDir, unix.ST_NOEXEC) != nil,
		firstExisting(now.programDir+"/criu") == "" && requireMount(now.programDir, unix.ST_RDONLY) != nil:
		report.Warn(subject, "containerd has no opt folder that can take Drover's CRIU", "Put "+ownCRIU()+", or another CRIU 4.2, on containerd's PATH.")
	case firstExisting(now.programDir+"/criu") == "":
		report.Warn(subject, "containerd has not been given Drover's CRIU", runInstall)
	default:
		report.OK(subject, "its pods can move live too")
	}
}

func examineCNI(ctx context.Context, report *doctor.Report, containerd daemon) {
	const subject = "CNI"
	var ipam node.IPAM
	runtime, err := node.NewRuntime(containerd.socket, "", "")
	if err == nil {
		ipam, err = runtime.IPAM(ctx)
	}
	switch {
	case err != nil:
		report.Fail(subject, err.Error(), "See `journalctl -u containerd`.")
	case !ipam.Configured:
		report.Fail(subject, "containerd has no CNI configuration, so no pod can start here", "Install the cluster's CNI, and see that the Node has its pod range.")
	case ipam.HostLocal == "" && !ipam.Calico:
		report.Warn(subject, "its addresses come from neither host-local nor Calico's IPAM, so a pod that knows its own is refused",
			"Use one of those, or give such a pod `drover.dev/allow: new-address` if it can do with another.")
	default:
		report.OK(subject, "a moved pod can keep its address")
	}
}

func examineAgent(ctx context.Context, report *doctor.Report) {
	_, err := systemctl(ctx, "is-active", agentUnit)
	if !report.Check("Agent", err, "running", "See `journalctl -u drover-agent`, and run `drover-agent install`.") {
		return
	}
	result, err := health.ReadSelfTest()
	if err == nil && !result.Passed {
		err = errors.New(result.Message)
	}
	if report.Check("Self-test", err, result.Message, "Mend what this and the other findings name. The agent tries again every 30 seconds.") &&
		result.AgentVersion != version.Version {
		report.Warn("Agent", fmt.Sprintf("%s runs, and this program is %s", result.AgentVersion, version.Version), runInstall)
	}
}

func (n Node) examineCluster(ctx context.Context, report *doctor.Report) {
	name, err := NodeName(ctx, n.Agent.Kubeconfig)
	if err == nil && name != n.Agent.NodeName {
		err = fmt.Errorf("%s is that of node %s, but node-name is %s", n.Agent.Kubeconfig, name, n.Agent.NodeName)
	}
	var api client.Client
	if err == nil {
		api, err = connect(n.Agent.Kubeconfig)
	}
	if !report.Check("Credentials", err, "those of node "+name, "Check that the kubelet reaches the API server, and run `drover-agent install --kubeconfig PATH` with its kubeconfig.") {
		return
	}
	var own corev1.Node
	if err = api.Get(ctx, client.ObjectKey{Name: name}, &own); err == nil && own.Labels[v1alpha1.LabelRuntime] != "true" {
		err = errors.New("the node lacks " + v1alpha1.LabelRuntime + "=true, so no Drover pod is scheduled here")
	}
	report.Check("Label", err, v1alpha1.LabelRuntime+"=true", runInstall)

	var agents v1alpha1.MigrationNodeList
	err = api.List(ctx, &agents)
	if report.Check("Cluster", err, fmt.Sprintf("%d nodes have an agent", len(agents.Items)), "Install the Helm chart or install.yaml.") {
		examinePeers(ctx, report, slices.DeleteFunc(agents.Items, func(m v1alpha1.MigrationNode) bool { return m.Name == name }))
	}
}

func examinePeers(ctx context.Context, report *doctor.Report, peers []v1alpha1.MigrationNode) {
	errs := make([]error, len(peers))
	var dials errgroup.Group
	dials.SetLimit(100)
	for i, peer := range peers {
		dials.Go(func() error {
			conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", peer.Status.Address)
			if errs[i] = err; err != nil {
				return err
			}
			return conn.Close()
		})
	}
	if dials.Wait() == nil {
		report.OK("Peers", "all %d can be reached", len(peers))
	}
	for i, err := range errs {
		if err != nil {
			report.Warn("Peers", fmt.Sprintf("no pod can move live to %s: %v", peers[i].Name, err), "Start its agent, and let nodes reach each other at that TCP port.")
		}
	}
}
