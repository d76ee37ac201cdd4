package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const (
	filesInAFolder = 1000
	checksAtOnce   = 3
	targetAgentMiB = 400
	targetRefusal  = 10 * time.Second
)

// crowdBench checks and moves a pod with very many empty files.
type crowdBench struct {
	kubectl
	api   client.Client
	route workload.Route
	pod   string
	rows  [][]string
	// peak is the most memory that either agent has had, in MiB.
	peak int
}

func runCrowd(ctx context.Context, lab *cluster.Lab, o options) (err error) {
	if o.files < 1 {
		return nil
	}
	if err := loadTalker(ctx, lab); err != nil {
		return err
	}
	pod, err := workload.StartPodWith(ctx, lab, talkerImage, func(spec *corev1.PodSpec) {
		spec.Volumes = []corev1.Volume{{Name: "many", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
		spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "many", MountPath: "/many"}}
	})
	if err != nil {
		return err
	}
	b := &crowdBench{kubectl: kubectl{lab, pod.Namespace}, api: pod.API, route: workload.RouteIn(lab), pod: workload.PodName}
	defer func() {
		// The kubelet would take longer than Remove waits.
		_, _ = b.shell(context.WithoutCancel(ctx), "rm -r /many/*")
		err = errors.Join(err, pod.Remove(ctx))
	}()
	verdicts, err := b.measure(ctx, o.files)
	if err != nil {
		return err
	}
	o = o.on("files.md")
	header := []string{"Case", "Time, s", "Source agent's peak, MiB", "Target agent's peak, MiB", "Outcome"}
	return o.conclude(table(header, b.rows), verdicts)
}

func (b *crowdBench) measure(ctx context.Context, count int) ([]verdict, error) {
	folders := (count + filesInAFolder - 1) / filesInAFolder
	if err := errors.Join(b.run(ctx, "wait", "--for=condition=Ready", "--timeout=2m", "pod/"+b.pod), b.populate(ctx, "kept", folders)); err != nil {
		return nil, err
	}
	names := fmt.Sprint(folders*filesInAFolder, " files: ")
	if _, err := b.observe(ctx, names+"three checks at once", func() (string, error) { return "Live", b.checks(ctx, checksAtOnce, "Live") }); err != nil {
		return nil, err
	}
	if _, err := b.observe(ctx, names+"a move", func() (string, error) { return b.move(ctx, folders) }); err != nil {
		return nil, err
	}
	if err := b.populate(ctx, "excess", max(files.MaxNames/filesInAFolder-folders, 0)+1); err != nil {
		return nil, err
	}
	b.route.Source, b.route.Target = b.route.Target, b.route.Source
	refusal := string(v1alpha1.ReasonTooLarge)
	took, err := b.observe(ctx, "Past the limit: a check", func() (string, error) { return refusal, b.checks(ctx, 1, refusal) })
	return []verdict{
		{fmt.Sprintf("Neither agent passes %d MiB", targetAgentMiB), fmt.Sprint(b.peak, " MiB at most"), b.peak < targetAgentMiB},
		{fmt.Sprint("The refusal comes within ", targetRefusal), took.Round(100 * time.Millisecond).String(), took < targetRefusal},
	}, err
}

func (b *crowdBench) shell(ctx context.Context, script string) (string, error) {
	return b.output(ctx, "exec", b.pod, "--", "sh", "-ec", script)
}

func (b *crowdBench) populate(ctx context.Context, prefix string, folders int) error {
	_, err := b.shell(ctx, fmt.Sprintf(`for i in $(seq %d); do mkdir /many/%[2]s-$i; cd /many/%[2]s-$i; seq %d | sed 's/.*/document-&.json/' | xargs touch; done`,
		folders, prefix, filesInAFolder))
	return err
}

func (b *crowdBench) checks(ctx context.Context, count int, want string) error {
	var group errgroup.Group
	for range count {
		group.Go(func() error {
			said, err := b.output(ctx, "drover", "check", b.pod)
			if err == nil && !strings.Contains(said, " "+want+" ") {
				err = fmt.Errorf("check does not say %s: %s", want, said)
			}
			return err
		})
	}
	return group.Wait()
}

func (b *crowdBench) move(ctx context.Context, folders int) (outcome string, err error) {
	if err := b.run(ctx, "drover", "migrate", b.pod, "--to", b.route.Target.Name, "--strategy=Live", "--keep-name=false"); err != nil {
		return "", err
	}
	var moves v1alpha1.PodMigrationList
	if err := b.api.List(ctx, &moves, client.InNamespace(b.namespace)); err != nil {
		return "", err
	}
	status := moves.Items[slices.IndexFunc(moves.Items, func(m v1alpha1.PodMigration) bool { return !m.Spec.DryRun })].Status
	b.pod = status.TargetPod
	arrived, err := b.shell(ctx, "find /many -name 'document-*' | wc -l")
	if err == nil && strings.TrimSpace(arrived) != fmt.Sprint(folders*filesInAFolder) {
		err = fmt.Errorf("%s files have arrived", arrived)
	}
	return fmt.Sprintf("Moved, frozen for %d ms where %d were predicted", status.FrozenMilliseconds, status.Source.Pause.PredictedMilliseconds), err
}

// observe adds a row with the time of a case, and the most resident memory that each agent had during it.
func (b *crowdBench) observe(ctx context.Context, name string, run func() (outcome string, err error)) (time.Duration, error) {
	nodes := []*cluster.Machine{b.route.Source, b.route.Target}
	for _, node := range nodes {
		if _, err := atAgent(ctx, node, "echo 5 >clear_refs"); err != nil {
			return 0, err
		}
	}
	began := time.Now()
	outcome, err := run()
	took := time.Since(began)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", name, err)
	}
	row := []string{name, fmt.Sprintf("%.0f", took.Seconds())}
	for _, node := range nodes {
		text, readErr := atAgent(ctx, node, `sed -n 's/^VmHWM:\(.*\)kB/\1/p' status`)
		kibibytes, err := strconv.Atoi(strings.TrimSpace(text))
		if err := errors.Join(readErr, err); err != nil {
			return 0, fmt.Errorf("read the memory of the agent on %s: %w", node.Name, err)
		}
		row, b.peak = append(row, fmt.Sprint(kibibytes>>10)), max(b.peak, kibibytes>>10)
	}
	b.rows = append(b.rows, append(row, outcome))
	log.Print(b.rows[len(b.rows)-1])
	return took, nil
}

// atAgent runs a script in the agent's folder of /proc.
func atAgent(ctx context.Context, node *cluster.Machine, script string) (string, error) {
	agent, err := node.Services.Status(cluster.Agent)
	if err != nil {
		return "", err
	}
	return node.Run(ctx, "sh", "-ec", fmt.Sprintf("cd /proc/%d; %s", agent.PID, script))
}
