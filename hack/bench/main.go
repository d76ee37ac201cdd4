// Command bench moves the same Redis with Drover and with Podman in the running lab, and compares the pauses.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	"drover.dev/drover/hack/workload"
)

const (
	benchImage   = "lab.local/redis-clockgap:1"
	benchArchive = cluster.StateDir + "/bench-image.tar"
)

type options struct {
	sizes []int
	runs  int
	// timeLimit ends the runs early, unless it is 0.
	timeLimit time.Duration
	variants  []string
	tools     []string
	document  string
	// connections are the numbers of connections to carry; noPauses leaves only those cases.
	connections []int
	noPauses    bool
	// drainPods is how many pods a drain moves; onlyDrains leaves only that case.
	drainPods  int
	onlyDrains bool
	// files is how many a pod has that is checked and moved; onlyFiles leaves only that case.
	files     int
	onlyFiles bool
	// storeMiB is the size of a Redis that is stored; onlyStore leaves only that case.
	storeMiB  int
	onlyStore bool
	// standbyMiB is the size of a Redis that has a standby; onlyStandby leaves only that case.
	standbyMiB  int
	onlyStandby bool
}

func main() {
	log.SetFlags(log.Ltime)
	var o options
	cmd := &cobra.Command{
		Use:          "bench",
		Short:        "Compare the pause of a Redis moved by Drover and by Podman",
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE:         func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), o) },
	}
	cmd.Flags().IntSliceVar(&o.sizes, "sizes", []int{0, targetSize, largeSize}, "how much data Redis holds, in MiB")
	cmd.Flags().IntVar(&o.runs, "runs", 5, "moves for each size and tool")
	cmd.Flags().DurationVar(&o.timeLimit, "time-limit", 0, "time after which only each size's first run still begins; 0 for none")
	cmd.Flags().StringSliceVar(&o.variants, "variants", variantNames(), "further cases for Drover; empty for none")
	cmd.Flags().StringSliceVar(&o.tools, "tools", []string{string(drover), string(podman)}, "what to move it with")
	cmd.Flags().StringVar(&o.document, "document", "docs/reference/performance.md", "page whose results to replace; empty for none")
	cmd.Flags().IntSliceVar(&o.connections, "connections", []int{1, 5000}, "numbers of connections to carry through a move; 0 for no such case")
	cmd.Flags().BoolVar(&o.noPauses, "only-connections", false, "leave out the comparison with Podman")
	cmd.Flags().IntVar(&o.drainPods, "drain-pods", 50, "how many small pods to drain from a node; 0 for no such case")
	cmd.Flags().BoolVar(&o.onlyDrains, "only-drains", false, "leave out all but the drains")
	cmd.Flags().IntVar(&o.files, "files", 1_000_000, "how many files a pod has that is checked and moved; 0 for no such case")
	cmd.Flags().BoolVar(&o.onlyFiles, "only-files", false, "leave out all but that pod")
	cmd.Flags().IntVar(&o.storeMiB, "store", targetSize, "MiB of data in a Redis that goes to the snapshot store; 0 for no such case")
	cmd.Flags().BoolVar(&o.onlyStore, "only-store", false, "leave out all but that Redis")
	cmd.Flags().IntVar(&o.standbyMiB, "standby", largeSize, "MiB of data in a Redis that has a standby; 0 for no such case")
	cmd.Flags().BoolVar(&o.onlyStandby, "only-standby", false, "leave out all but that Redis")
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := cmd.ExecuteContext(ctx)
	stop()
	if err != nil {
		os.Exit(1)
	}
}

func (o options) check() error {
	if o.runs < 1 || len(o.sizes) == 0 || len(o.tools) == 0 || slices.Min(o.sizes) < 0 {
		return errors.New("give at least one run, one tool and one size, and no negative size")
	}
	for _, name := range o.tools {
		if starters[tool(name)] == nil {
			return fmt.Errorf("a tool is %s or %s, not %q", drover, podman, name)
		}
	}
	for _, name := range o.variants {
		if !slices.Contains(variantNames(), name) {
			return fmt.Errorf("a variant is one of %q, not %q", variantNames(), name)
		}
	}
	return nil
}

func run(ctx context.Context, o options) (err error) {
	if err := o.check(); err != nil {
		return err
	}
	lab, err := cluster.Open()
	if err != nil {
		return err
	}
	// Each node's copy rewrites its rules for every new pod. The lab's nodes share their cores, and no
	// priority on one node keeps the other two's off them.
	for _, node := range lab.Nodes {
		defer func() { err = errors.Join(err, node.Services.Start(cluster.KubeRouter)) }()
		if err := node.Services.Stop(cluster.KubeRouter); err != nil {
			return err
		}
	}
	if o.noPauses {
		return runConnections(ctx, lab, o)
	}
	if o.onlyDrains {
		return runDrains(ctx, lab, o)
	}
	if o.onlyFiles {
		return runCrowd(ctx, lab, o)
	}
	if o.onlyStandby {
		return runStandby(ctx, lab, o)
	}
	if o.onlyStore {
		return runStore(ctx, lab, o)
	}
	return errors.Join(runPauses(ctx, lab, o), runConnections(ctx, lab, o), runDrains(ctx, lab, o), runCrowd(ctx, lab, o), runStore(ctx, lab, o), runStandby(ctx, lab, o))
}

func runConnections(ctx context.Context, lab *cluster.Lab, o options) error {
	measured, err := measureConnections(ctx, lab, slices.DeleteFunc(o.connections, func(n int) bool { return n < 1 }), o.runs)
	if err != nil || len(measured) == 0 {
		return err
	}
	o = o.on("results/connections.md")
	address, err := measureKeptAddress(ctx, lab)
	if err != nil {
		return fmt.Errorf("with a kept address: %w", err)
	}
	text, verdicts := reportConnections(measured)
	return o.conclude(text+fmt.Sprintf("\nThroughput to a kept address, against that to the plain address of a pod that made the same move: %s.\n", address.measured), append(verdicts, address))
}

func runPauses(ctx context.Context, lab *cluster.Lab, o options) error {
	if err := o.installImage(ctx, lab); err != nil {
		return err
	}
	// Starts come first, since the disk stays busy for a while after a large move.
	var started starts
	if o.has(podStart) {
		var err error
		if started, err = measureStarts(ctx, lab, o.runs); err != nil {
			return err
		}
	}
	measured, err := measureAll(ctx, lab, o)
	if err != nil {
		return err
	}
	if o.document != "" {
		if err := os.WriteFile(filepath.Join(filepath.Dir(o.document), plotFile), []byte(plot(measured)), 0o644); err != nil {
			return err
		}
	}
	verdicts := append(judge(measured), judgeStarts(started)...)
	return o.conclude(report(measured), verdicts)
}

// on has the results go to another page, beside the document.
func (o options) on(page string) options {
	if o.document != "" {
		o.document = filepath.Join(filepath.Dir(o.document), page)
	}
	return o
}

func (o options) conclude(text string, verdicts []verdict) error {
	text += "\n" + describeMachine()
	fmt.Print("\n", text, "\n", verdictTable(verdicts))
	if o.document != "" {
		if err := updateDocument(o.document, text); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(verdicts, func(v verdict) bool { return !v.met }) {
		return errors.New("a target was missed")
	}
	return nil
}

func (o options) installImage(ctx context.Context, lab *cluster.Lab) error {
	if err := buildImage(lab); err != nil {
		return err
	}
	if route := workload.RouteIn(lab); slices.Contains(o.tools, string(podman)) {
		if err := errors.Join(preparePodman(ctx, route.Source), preparePodman(ctx, route.Target)); err != nil {
			return err
		}
	}
	return lab.Load(ctx, benchArchive)
}

// buildImage puts clockgap beside Redis in one container, so that both tools move both.
func buildImage(lab *cluster.Lab) error {
	spec := lab.RedisSpec()
	spec.Name = benchImage
	spec.Programs = map[string]string{
		"/usr/bin/clockgap": filepath.Join(lab.Checkout, "bin/clockgap"),
		"/usr/bin/idlers":   filepath.Join(lab.Checkout, "bin/idlers"),
	}
	spec.Entrypoint = []string{"sh", "-c", `eval "$` + besideVariable + `"; clockgap & exec "$@"`, "sh"}
	return image.Write(benchArchive, spec)
}

// measureAll lets the tools take turns, so that a busy spell of the machine falls on both.
func measureAll(ctx context.Context, lab *cluster.Lab, o options) (results, error) {
	began := time.Now()
	for _, name := range o.tools {
		log.Printf("%s: one move to warm up, not counted", name)
		if _, err := measure(ctx, lab, trial{tool: tool(name)}); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	measured := results{}
	for _, group := range o.trials() {
		for run := 0; run < o.runs && (run == 0 || o.timeLimit == 0 || time.Since(began) < o.timeLimit); run++ {
			for _, t := range group {
				s, err := measure(ctx, lab, t)
				if errors.Is(err, errLittleMemory) {
					log.Printf("%s, %s: NOT MEASURED: %v", t.tool, t, err)
					continue
				} else if err != nil {
					return nil, fmt.Errorf("%s, %s: %w", t.tool, t, err)
				}
				log.Printf("%s, %s, run %d of %d: the client paused %d ms, the container's clock %d ms; frozen for %d ms, predicted %d ms",
					t.tool, t, run+1, o.runs, s.pause.Milliseconds(), s.gap.Milliseconds(), s.frozen.Milliseconds(), s.report.PredictedMilliseconds)
				measured[t] = append(measured[t], s)
			}
		}
	}
	return measured, nil
}

func (o options) has(v variant) bool {
	return slices.Contains(o.variants, string(v)) && slices.Contains(o.tools, string(drover))
}

// trials returns those that take turns: first of each size, and then each variant of another size.
func (o options) trials() (groups [][]trial) {
	for _, size := range o.sizes {
		var group []trial
		for _, name := range o.tools {
			group = append(group, trial{size, tool(name), plain})
		}
		groups = append(groups, group)
	}
	for _, v := range slices.Sorted(maps.Keys(variants)) {
		if !o.has(v) || v == podStart {
			continue
		}
		t := trial{variants[v].mebibytes, drover, v}
		if i := slices.Index(o.sizes, t.mebibytes); i >= 0 {
			groups[i] = append(groups[i], t)
		} else {
			groups = append(groups, []trial{t})
		}
	}
	return groups
}
