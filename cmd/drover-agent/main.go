// Command drover-agent is Drover's node service.
package main

import (
	"log/slog"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"drover.dev/drover/checkpoint/selftest"
	"drover.dev/drover/internal/heap"
	"drover.dev/drover/internal/settings"
	"drover.dev/drover/internal/version"
	agent "drover.dev/drover/kubelet-plugin"
	"drover.dev/drover/transfer"
	_ "drover.dev/drover/transfer/store/drivers"
)

const (
	guardCommand = "guard"
	nodeNameFlag = "node-name"
)

func main() {
	logger := logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	if newCommand().Execute() != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var config configuration
	command := &cobra.Command{
		Use:          "drover-agent",
		Short:        "Move this node's pods to and from other nodes",
		Version:      version.Version,
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE: func(*cobra.Command, []string) error {
			if err := config.load(); err != nil {
				return err
			}
			heap.LimitGarbage()
			config.GuardArgs = append([]string{guardCommand}, os.Args[1:]...)
			return agent.Run(signals.SetupSignalHandler(), config.Config)
		},
	}
	hostname, _ := os.Hostname()
	flags := command.PersistentFlags()
	config.flags = flags
	flags.StringVar(&config.NodeName, nodeNameFlag, strings.ToLower(hostname), "this node's name in the cluster")
	flags.StringVar(&config.Kubeconfig, "kubeconfig", "/etc/kubernetes/kubelet.conf", "the kubelet's kubeconfig")
	flags.Uint16Var(&config.Port, "port", 9478, "the port at which other agents reach this one")
	flags.StringVar(&config.MetricsAddress, "metrics-address", "127.0.0.1:9477", "where to serve Prometheus metrics, or 0 for nowhere")
	flags.StringVar(&config.StateDir, "state-dir", "/var/lib/drover", "the folder for the agent's key and journal")
	flags.StringVar(&config.StagingDir, "staging-dir", "/var/lib/drover/staging", "the folder for checkpoints in transit")
	flags.StringVar(&config.ContainerdSocket, "containerd-socket", "/run/containerd/containerd.sock", "containerd's socket")
	flags.StringVar(&config.ContainerdState, "containerd-state", "/run/containerd", "containerd's state folder")
	flags.StringVar(&config.KubeletRoot, "kubelet-root", "/var/lib/kubelet", "the kubelet's --root-dir")
	flags.StringVar(&config.runcDir, "runc-dir", "", "the folder that has runc, if that is not on the PATH")
	flags.Var((*trackingFlag)(&config.Tracking), "tracking", "how to find written pages, if not in the best way that works: Userfaultfd, SoftDirty or Hashing")
	config.Limits.Outgoing, config.Limits.Incoming = 2, 2
	flags.Var((*settings.Count)(&config.Limits.Outgoing), "max-outgoing", "how many pods may move live from this node at once, or 0 for any number")
	flags.Var((*settings.Count)(&config.Limits.Incoming), "max-incoming", "how many pods may move live to this node at once, or 0 for any number")
	flags.Var(settings.Bytes{Value: &config.Limits.Bandwidth, Least: transfer.MinBandwidth}, "bandwidth",
		"the bytes a second that this node sends for all running pods together, such as 100Mi, or 0 for no limit")
	config.Limits.StandbyBandwidth = 64 << 20
	flags.Var(settings.Bytes{Value: &config.Limits.StandbyBandwidth, Least: transfer.MinBandwidth}, "standby-bandwidth",
		"the bytes a second that this node sends to all its pods' standbys together, or 0 for no limit")
	flags.Var(settings.Bytes{Value: &config.Limits.StagingBytes, Least: 1 << 20}, "staging-limit",
		"the space that all arriving pods may take together, such as 64Gi, or 0 for all that is free")

	command.CompletionOptions.DisableDefaultCmd = true
	command.AddCommand(installCommand(&config), uninstallCommand(&config), doctorCommand(&config), restoreCommand(), idleCommand())
	command.AddCommand(&cobra.Command{
		Use:    selftest.SubjectCommand,
		Hidden: true,
		RunE:   func(*cobra.Command, []string) error { return selftest.Subject(os.Stdin, os.Stdout) },
	}, &cobra.Command{
		Use:    guardCommand,
		Hidden: true,
		RunE: func(guard *cobra.Command, _ []string) error {
			if err := config.load(); err != nil {
				return err
			}
			return agent.Guard(guard.Context(), config.Config, os.Stdin)
		},
	})
	return command
}
