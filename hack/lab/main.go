// Command lab runs a real three-node Kubernetes cluster, with Drover installed, on this machine.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
	"drover.dev/drover/hack/lab/provision"
)

func main() {
	log.SetFlags(log.Ltime)
	root := &cobra.Command{
		Use:               "lab",
		Short:             "Run a Kubernetes cluster with Drover on this machine",
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(upCommand(), downCommand(), kubectlCommand(), helmCommand(), execCommand(), loadCommand(), powerCommand(), initCommand())
	if root.ExecuteContext(context.Background()) != nil {
		os.Exit(1)
	}
}

func upCommand() *cobra.Command {
	var options provision.Options
	var cpus []string
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Start the lab, or bring a running one up to date",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			self, err := os.Executable()
			if err != nil {
				return err
			}
			options.Checkout = filepath.Dir(filepath.Dir(self))
			options.CPUs = map[string]string{}
			for _, cpu := range cpus {
				node, model, _ := strings.Cut(cpu, "=")
				options.CPUs[node] = model
			}
			start := time.Now()
			if err := provision.Up(cmd.Context(), options); err != nil {
				return err
			}
			log.Printf("the lab is ready after %v", time.Since(start).Round(100*time.Millisecond))
			return nil
		},
	}
	cmd.Flags().StringVar(&options.ProxyMode, "proxy-mode", "", "kube-proxy's mode, nftables or iptables (default: as it is, or nftables)")
	cmd.Flags().StringVar(&options.Artifacts, "dist", "", "install the artifacts in this `folder`, which make dist wrote (default: pack them from bin and deploy)")
	cmd.Flags().StringVar(&options.Versions.Kubernetes, "kubernetes", "", "a new lab's `release` of Kubernetes (default "+cache.DefaultKubernetes+")")
	cmd.Flags().StringVar(&options.Versions.Containerd, "containerd", "", "a new lab's `release` of containerd (default: Debian's)")
	cmd.Flags().StringVar((*string)(&options.CNI), "cni", "", "flannel, to give a new lab that over VXLAN (default: routes between the nodes)")
	cmd.Flags().BoolVar(&options.NoDrover, "no-drover", false, "do not install or update Drover")
	cmd.Flags().BoolVar(&options.VM, "vm", false, "make the nodes virtual machines, with systemd and cgroup v2")
	cmd.Flags().StringArrayVar(&cpus, "cpu", nil, "give a virtual machine a CPU model of QEMU's, as `NODE=MODEL`; a change cuts its power")
	cmd.Flags().StringToIntVar(&options.CPUCounts, "cpu-count", nil, "give a virtual machine that many CPUs until the next up, as `NODE=COUNT`; a change cuts its power")
	return cmd
}

func downCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down",
		Short: "Remove all of the lab but its download cache",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return provision.Down(cmd.Context()) },
	}
}

func kubectlCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "kubectl ARGS...",
		Short:              "Run kubectl as the administrator, with `kubectl drover`",
		DisableFlagParsing: true,
		RunE: withLab(func(ctx context.Context, lab *cluster.Lab, args []string) error {
			return become(lab.Kubectl(ctx, args...))
		}),
	}
}

func helmCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "helm ARGS...",
		Short:              "Run helm as the administrator",
		DisableFlagParsing: true,
		RunE: withLab(func(ctx context.Context, lab *cluster.Lab, args []string) error {
			helm, err := lab.Helm(ctx, args...)
			if err != nil {
				return err
			}
			return become(helm)
		}),
	}
}

func execCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec NODE COMMAND...",
		Short: "Run a command on node1, node2, node3 or control",
		Args:  cobra.MinimumNArgs(2),
		RunE: withLab(func(ctx context.Context, lab *cluster.Lab, args []string) error {
			node, err := lab.Node(args[0])
			if err != nil {
				return err
			}
			command := node.Command(ctx, args[1], args[2:]...)
			command.Env = append(command.Env, "TERM="+os.Getenv("TERM"))
			return become(command)
		}),
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func loadCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "load ARCHIVE",
		Short: "Import an uncompressed OCI or Docker image archive on every node",
		Args:  cobra.ExactArgs(1),
		RunE: withLab(func(ctx context.Context, lab *cluster.Lab, args []string) error {
			return lab.Load(ctx, args[0])
		}),
	}
}

func powerCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "power on|off NODE",
		Short: "Cut a virtual machine's power, or boot it again",
		Args:  cobra.ExactArgs(2),
		RunE: withLab(func(ctx context.Context, lab *cluster.Lab, args []string) error {
			node, err := lab.Node(args[1])
			if err != nil {
				return err
			}
			switch args[0] {
			case "on":
				return node.PowerOn(ctx)
			case "off":
				return node.PowerOff()
			}
			return fmt.Errorf("the power is on or off, not %q", args[0])
		}),
	}
}

func initCommand() *cobra.Command {
	return &cobra.Command{
		Use:    machine.InitCommand + " DIR ROOT KUBERNETES SHARED",
		Hidden: true,
		Args:   cobra.ExactArgs(4),
		RunE: func(_ *cobra.Command, args []string) error {
			return machine.Machine{Dir: args[0], Root: args[1], Kubernetes: args[2], Shared: args[3]}.Init()
		},
	}
}

func withLab(run func(context.Context, *cluster.Lab, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		lab, err := cluster.Open()
		if err != nil {
			return err
		}
		return run(cmd.Context(), lab, args)
	}
}

// become replaces this process with cmd, so that streams, signals and the exit status are its own.
func become(cmd *exec.Cmd) error {
	if cmd.Err != nil {
		return cmd.Err
	}
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Env)
}
