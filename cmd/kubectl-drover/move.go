package main

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"drover.dev/drover/internal/cli"
)

// move is what migrate and check are told.
type move struct {
	kube        *genericclioptions.ConfigFlags
	request     cli.Request
	selection   cli.Selection
	output      *output
	autoscalers bool
}

func newMove(kube *genericclioptions.ConfigFlags, command *cobra.Command) *move {
	m := &move{kube: kube, output: addOutput(command)}
	flags, request := command.Flags(), &m.request
	flags.StringVarP(&m.selection.Selector, "selector", "l", "", "take the namespace's pods that match this label selector")
	flags.StringVar(&request.TargetNode, "to", "", "node to move to; otherwise the scheduler picks")
	flags.StringVar(&request.Strategy, "strategy", "", "Auto (live, else handoff), Live (live or fail) or Handoff; by default the policy's, or Auto")
	flags.Func("max-pause", "the longest pause to accept, such as 500ms", func(text string) error {
		longest, err := time.ParseDuration(text)
		request.MaxPause = &longest
		return err
	})
	optionalBool(flags, &request.Spec.AllowSlowdown, "allow-slowdown", "lower the CPU limit of a pod that writes too fast for --max-pause")
	optionalBool(flags, &request.Spec.VerifyMemory, "verify-memory", "compare every page inside the pause")
	optionalBool(flags, &request.ResetConnections, "reset-connections", "reset the pod's connections instead of keeping them")
	optionalBool(flags, &request.Spec.KeepName, "keep-name", "give the replacement the pod's own name, at the price of a second pause (default for a pod without a controller)")
	flags.BoolVar(&request.Spec.AllowRestart, "allow-restart", false, "let Auto hand off even a bare pod or a Job's, which loses its memory and files")
	flags.BoolVar(&request.Spec.StepDown, "step-down", false, "have a leader give its role to another member first")
	return m
}

// optionalBool leaves the value nil unless the flag is given.
func optionalBool(flags *pflag.FlagSet, value **bool, name, usage string) {
	flags.BoolFunc(name, usage, func(text string) error {
		on, err := strconv.ParseBool(text)
		*value = &on
		return err
	})
}

// dryRunFlag also takes the words that kubectl's has.
func dryRunFlag(flags *pflag.FlagSet, value *bool, usage string) {
	flags.BoolFunc("dry-run", usage, func(text string) (err error) {
		if *value = text == "server" || text == "client"; !*value && text != "none" {
			*value, err = strconv.ParseBool(text)
		}
		return err
	})
}

func (m *move) choose(c cluster, args []string) (err error) {
	m.selection.Namespace, m.selection.Names = c.namespace, args
	m.selection.Mapper, err = m.kube.ToRESTMapper()
	return err
}

func (m *move) check(ctx context.Context, c cluster) error {
	report, err := cli.Check(ctx, c.API, m.selection, m.request, m.autoscalers)
	if err != nil {
		return err
	}
	return cmp.Or(printReport(m.output, "CheckReport", report, report.WriteText), report.Err())
}

func migrateCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:   "migrate (POD | TYPE/NAME)... | -l SELECTOR",
		Short: "Move pods to other nodes one after another, live if they can be",
		Example: `  kubectl drover migrate redis-0 --to node2
  kubectl drover migrate deployment/game --strategy Live --max-pause 500ms
  kubectl drover migrate -l app=notebook --dry-run`,
	}
	m, flags := newMove(kube, command), command.Flags()
	var dryRun bool
	dryRunFlag(flags, &dryRun, "say what would be done, as check does, and change nothing")
	waits := flags.Bool("wait", true, "follow each move until it ends; otherwise ask for all at once")
	flags.DurationVar(&m.request.Timeout, "timeout", 10*time.Minute, "time allowed to reach the commit, and again for a handoff after that")
	flags.StringVar(&m.request.Deadline, "deadline", "", "when to give up whatever --timeout allows: a time in RFC 3339, or a duration from now")
	flags.DurationVar(&m.request.CoolDown, "cool-down", 0, "wait until a pod that arrived by a move has stayed this long")
	flags.BoolVar(&m.request.Spec.Evacuate, "evacuate", false, "go before other moves, and count --timeout from the last progress")
	flags.BoolVar(&m.request.SuspendIfNoRoom, "suspend-if-no-room", false, "suspend the pod if no node takes it in time")
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		if len(args) == 0 && m.selection.Selector == "" {
			return cli.BadInputf("give a POD, a TYPE/NAME or --selector")
		} else if err := m.choose(c, args); err != nil {
			return err
		} else if m.request.Detach = !*waits; dryRun {
			return m.check(ctx, c)
		}
		return m.output.following(c.API, func(progress *cli.Progress) error { return cli.Migrate(ctx, c.API, m.selection, m.request, progress) })
	})
	return command
}

func checkCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	command := &cobra.Command{
		Use:   "check [POD | TYPE/NAME]... | -l SELECTOR | --node NODE | -A",
		Short: "Say what a migration would do, and what would make it live, without touching any pod",
		Example: `  kubectl drover check redis-0
  kubectl drover check -n notebooks
  kubectl drover check --node node1 --autoscalers -o json`,
	}
	m, flags := newMove(kube, command), command.Flags()
	flags.StringVar(&m.selection.Node, "node", "", "check the pods on this node, in all namespaces")
	flags.BoolVarP(&m.selection.All, "all-namespaces", "A", false, "check every pod")
	flags.BoolVar(&m.autoscalers, "autoscalers", false, "say what keeps an autoscaler from evicting each pod, even if none is found in the cluster")
	flags.DurationVar(&m.request.Timeout, "timeout", 30*time.Second, "time allowed for each pod")
	command.RunE = connected(kube, func(ctx context.Context, c cluster, args []string) error {
		if err := m.choose(c, args); err != nil {
			return err
		}
		return m.check(ctx, c)
	})
	return command
}
