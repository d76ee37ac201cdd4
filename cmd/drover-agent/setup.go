package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup"
	"drover.dev/drover/internal/settings"
	agent "drover.dev/drover/kubelet-plugin"
	"drover.dev/drover/network/kept"
)

// configuration is the agent's settings, and the flags that write to them.
type configuration struct {
	agent.Config
	runcDir string
	flags   *pflag.FlagSet
}

// apply sets these, of which the later count, and makes the programs that the agent runs findable.
func (c *configuration) apply(layers ...[]settings.Setting) error {
	if err := settings.Apply(c.flags, slices.Concat(layers...)); err != nil {
		return err
	}
	if c.runcDir != "" {
		layout.PrependPath(c.runcDir)
	}
	layout.PreferOwnCRIU()
	return nil
}

// load is for the service, whose command line has the flags of layout.Environment.
func (c *configuration) load() error {
	node, nodeErr := settings.ReadYAML(layout.NodeSettings)
	operator, operatorErr := settings.ReadYAML(layout.Settings)
	return errors.Join(nodeErr, operatorErr, c.apply(node, operator, settings.Given(c.flags)))
}

// loadAsService arrives at the settings that the service would have if layout.NodeSettings held those that it
// returns: what the node implies, then what that file has unless forget is set, then the command line.
func (c *configuration) loadAsService(forget bool) ([]settings.Setting, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("this command needs root")
	}
	nodesetup.ChooseRoot()
	implied, surveyErr := nodesetup.Survey()
	var earlier []settings.Setting
	var earlierErr error
	if !forget {
		earlier, earlierErr = settings.ReadYAML(layout.NodeSettings)
	}
	own := slices.Concat(implied, earlier, settings.Given(c.flags))
	operator, operatorErr := settings.ReadYAML(layout.Settings)
	environment, environmentErr := settings.ReadEnvironment(layout.Environment, layout.FlagsVariable)
	return own, errors.Join(surveyErr, earlierErr, operatorErr, environmentErr, c.apply(own, operator, environment))
}

// identify takes the node's name from its credentials, and refuses another that was set.
func (c *configuration) identify(ctx context.Context) error {
	name, err := nodesetup.NodeName(ctx, c.Kubeconfig)
	if err != nil {
		return err
	}
	if c.flags.Changed(nodeNameFlag) && c.NodeName != name {
		return fmt.Errorf("%s is set to %s, but %s is the kubeconfig of node %s; `drover-agent install --reset` forgets a name that was stored",
			nodeNameFlag, c.NodeName, c.Kubeconfig, name)
	}
	c.NodeName = name
	return nil
}

func addContainerdFlags(command *cobra.Command, containerd *nodesetup.Containerd) {
	command.Flags().StringVar(&containerd.Config, "containerd-config", "", "containerd's configuration file (default: the one it runs with)")
	command.Flags().StringVar(&containerd.Unit, "containerd-unit", "", "the systemd service that restarts containerd (default: the one it runs in)")
}

func installCommand(c *configuration) *cobra.Command {
	var containerd nodesetup.Containerd
	var forget, fromPod bool
	command := &cobra.Command{
		Use:   "install",
		Short: "Set this node up for Drover, or bring it up to date",
		Long: "Set this node up for Drover, or bring it up to date. No pod is restarted.\n\n" +
			"The agent's flags that are given here are kept in " + layout.NodeSettings + ".",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			ctx := signals.SetupSignalHandler()
			program, err := os.Executable()
			if err != nil {
				return err
			}
			// Opened first, so that it can still be read from the node's root.
			release, err := os.OpenRoot(filepath.Dir(filepath.Dir(program)))
			if err != nil {
				return err
			}
			defer release.Close()
			if fromPod {
				if err := nodesetup.EnterHost(); err != nil {
					return err
				}
			}
			own, err := c.loadAsService(forget)
			if err != nil {
				return err
			}
			if err := c.identify(ctx); err != nil {
				return err
			}
			node := nodesetup.Node{Agent: c.Config, Containerd: containerd, Forget: forget, Out: command.OutOrStdout()}
			return node.Install(ctx, release.FS(), append(own, settings.Setting{Name: nodeNameFlag, Value: c.NodeName}))
		},
	}
	addContainerdFlags(command, &containerd)
	command.Flags().BoolVar(&forget, "reset", false, "forget the flags that earlier runs were given")
	command.Flags().BoolVar(&fromPod, "from-pod", false, "set up the node that this privileged pod runs on")
	return command
}

func uninstallCommand(c *configuration) *cobra.Command {
	var containerd nodesetup.Containerd
	command := &cobra.Command{
		Use:   "uninstall",
		Short: "Undo install, unless Drover pods run on this node",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			ctx := signals.SetupSignalHandler()
			if _, err := c.loadAsService(false); err != nil {
				return err
			}
			// Install stores the name.
			if !c.flags.Changed(nodeNameFlag) {
				if err := c.identify(ctx); err != nil {
					return err
				}
			}
			return nodesetup.Node{Agent: c.Config, Containerd: containerd, Out: command.OutOrStdout()}.Uninstall(ctx)
		},
	}
	addContainerdFlags(command, &containerd)
	return command
}

func doctorCommand(c *configuration) *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check this node, and say how to mend what is wrong",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			report := &doctor.Report{Out: command.OutOrStdout()}
			_, err := c.loadAsService(false)
			if os.Geteuid() != 0 {
				return err
			}
			report.Check("Settings", err, "all are known and valid", "Correct that line, and run `drover-agent install`.")
			nodesetup.Node{Agent: c.Config}.Examine(command.Context(), report)
			return report.Err()
		},
	}
}

// restoreCommand is for systemd, which runs it before it starts containerd.
func restoreCommand() *cobra.Command {
	return &cobra.Command{Use: nodesetup.RestoreCommand, Hidden: true, RunE: func(*cobra.Command, []string) error {
		return errors.Join(kept.Record(layout.Reservations).Restore(), nodesetup.RestoreRuntime())
	}}
}

// idleCommand keeps the installer's pod running, as a DaemonSet requires.
func idleCommand() *cobra.Command {
	return &cobra.Command{Use: "idle", Hidden: true, Run: func(*cobra.Command, []string) { <-signals.SetupSignalHandler().Done() }}
}
