package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const (
	targetWarmMove       = 1.5
	targetCheckpointCost = 0.1

	checkpointPeriod = 10 * time.Second
	loadClients      = 4
	// fillTimeout is for a standby's first copy, which has a bandwidth limit.
	fillTimeout = 15 * time.Minute
)

// standbyRun is one run of each use of a standby.
type standbyRun struct {
	emptyMove, largeMove moveTimes
	// The same, for a pod that keeps its name.
	emptyNamed, largeNamed moveTimes
	// alone and guarded are writes a second, without and with checkpoints.
	alone, guarded float64
}

// naming says whether a pod keeps its name.
type naming bool

const newName, sameName naming = false, true

// moveTimes count from the request, until the program runs on its target and until it has all its memory there.
type moveTimes struct{ arrival, whole time.Duration }

func runStandby(ctx context.Context, lab *cluster.Lab, o options) (err error) {
	if o.standbyMiB < 1 {
		return nil
	}
	o.tools = []string{string(drover)}
	if err := o.installImage(ctx, lab); err != nil {
		return err
	}
	lift, err := limitLink(workload.RouteIn(lab).Source, slowLinkRate)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lift()) }()

	runs := make([]standbyRun, o.runs)
	for i := range runs {
		r := &runs[i]
		if err := errors.Join(
			withRedis(ctx, lab, 0, warmMove(&r.emptyMove, 0, newName)),
			withRedis(ctx, lab, o.standbyMiB, r.large(o.standbyMiB)),
			withRedis(ctx, lab, 0, warmMove(&r.emptyNamed, 0, sameName)),
			withRedis(ctx, lab, o.standbyMiB, warmMove(&r.largeNamed, o.standbyMiB, sameName)),
		); err != nil {
			return err
		}
		log.Printf("standbys, run %d of %d: %+v", i+1, o.runs, *r)
	}
	millis := func(of func(standbyRun) time.Duration) spread {
		return spreadOf(runs, func(r standbyRun) float64 { return float64(of(r).Milliseconds()) })
	}
	empty, large := millis(func(r standbyRun) time.Duration { return r.emptyMove.whole }), millis(func(r standbyRun) time.Duration { return r.largeMove.whole })
	emptyNamed, largeNamed := millis(func(r standbyRun) time.Duration { return r.emptyNamed.whole }), millis(func(r standbyRun) time.Duration { return r.largeNamed.whole })
	alone, guarded := spreadOf(runs, func(r standbyRun) float64 { return r.alone }), spreadOf(runs, func(r standbyRun) float64 { return r.guarded })
	return o.on("results/standbys.md").conclude(table([]string{"Case", fmt.Sprintf("Median and range of %d", o.runs)}, [][]string{
		{"A nearly empty Redis runs on its target after, ms", millis(func(r standbyRun) time.Duration { return r.emptyMove.arrival }).String()},
		{"Its whole move, ms", empty.String()},
		{fmt.Sprintf("One of %d MiB runs on its target after, ms", o.standbyMiB), millis(func(r standbyRun) time.Duration { return r.largeMove.arrival }).String()},
		{"Its whole move, ms", large.String()},
		{"Its writes a second without a standby", alone.String()},
		{fmt.Sprint("With a checkpoint every ", checkpointPeriod), guarded.String()},
		{"Both moves of a nearly empty one that keeps its name, ms", emptyNamed.String()},
		{"Those of a large one, ms", largeNamed.String()},
	}), []verdict{
		compare("With a warm standby a large Redis moves in 1.5 times an empty one's time", large.median, empty.median, "ms", targetWarmMove),
		compare("So does one that keeps its name", largeNamed.median, emptyNamed.median, "ms", targetWarmMove),
		compare("Checkpoints cost under 10% of the throughput", alone.median-guarded.median, alone.median, "writes/s", targetCheckpointCost),
	})
}

func (r *standbyRun) large(mebibytes int) func(context.Context, kubectl, *workload.Pod) error {
	return func(ctx context.Context, k kubectl, pod *workload.Pod) error {
		if err := r.checkpoints(ctx, k, pod); err != nil {
			return err
		}
		return warmMove(&r.largeMove, mebibytes, newName)(ctx, k, pod)
	}
}

// checkpoints measures the load alone before and after, since the machine's speed drifts.
func (r *standbyRun) checkpoints(ctx context.Context, k kubectl, pod *workload.Pod) error {
	load := func(mode v1alpha1.StandbyMode, duration time.Duration) (float64, error) {
		if err := keepStandby(ctx, k, pod, mode, newName); err != nil {
			return 0, err
		}
		return pod.Redis.Throughput(ctx, loadClients, duration)
	}
	before, beforeErr := load(v1alpha1.StandbyNone, 2*checkpointPeriod)
	guarded, err := load(v1alpha1.StandbyMode(checkpointPeriod.String()), 4*checkpointPeriod)
	after, afterErr := load(v1alpha1.StandbyNone, 2*checkpointPeriod)
	r.alone, r.guarded = (before+after)/2, guarded
	return cmp.Or(beforeErr, err, afterErr)
}

func warmMove(took *moveTimes, mebibytes int, name naming) func(context.Context, kubectl, *workload.Pod) error {
	return func(ctx context.Context, k kubectl, pod *workload.Pod) error {
		if err := keepStandby(ctx, k, pod, v1alpha1.StandbyWarm, name); err != nil {
			return err
		}
		// Redis has its own copy by now.
		release, err := warmMemory((copiesHeld[drover] - 1) * mebibytes)
		if err != nil {
			return err
		}
		defer release()
		m := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: "bench"}, Spec: v1alpha1.PodMigrationSpec{PodName: workload.PodName}}
		began := time.Now()
		if err := pod.API.Create(ctx, m); err != nil {
			return err
		}
		return wait.PollUntilContextTimeout(ctx, sampleInterval, moveTimeout, true, func(ctx context.Context) (bool, error) {
			err := pod.API.Get(ctx, client.ObjectKeyFromObject(m), m)
			if took.whole = time.Since(began); m.Status.CurrentTarget().State == v1alpha1.TargetResumed {
				took.arrival = cmp.Or(took.arrival, took.whole)
			}
			if m.Status.Phase.Final() && (!m.Moved() || m.Status.Standby == "") {
				return false, fmt.Errorf("the standby did not carry the move out: %s", m.Status.Message)
			}
			return m.Status.Phase.Final(), err
		})
	}
}

// keepStandby returns once the pod has such a standby, and that has caught up.
func keepStandby(ctx context.Context, k kubectl, pod *workload.Pod, mode v1alpha1.StandbyMode, name naming) error {
	err := k.run(ctx, "annotate", "--overwrite", "pod", workload.PodName, v1alpha1.AnnotationStandby+"="+string(mode), fmt.Sprint(v1alpha1.AnnotationKeepName, "=", name))
	if err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, time.Second, fillTimeout, true, func(ctx context.Context) (bool, error) {
		var all v1alpha1.PodMigrationList
		err := pod.API.List(ctx, &all, client.InNamespace(pod.Namespace))
		if mode == v1alpha1.StandbyNone {
			return !slices.ContainsFunc(all.Items, func(m v1alpha1.PodMigration) bool { return !m.Status.Over() }), err
		}
		return slices.ContainsFunc(all.Items, func(m v1alpha1.PodMigration) bool {
			report := m.Status.CurrentSource().Standby
			return m.Spec.Standby == mode && m.Status.Phase == v1alpha1.PhaseStandby && (report.CheckpointAt != nil || mode.Period() == 0 && report.FedAt != nil)
		}), err
	})
}
