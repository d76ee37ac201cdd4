package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const targetSecondUpload = 0.05

// storeRun is one run of each use of the snapshot store.
type storeRun struct {
	firstUpload, secondUpload int64
	suspend, resume, podman   time.Duration
}

func runStore(ctx context.Context, lab *cluster.Lab, o options) error {
	if o.storeMiB < 1 {
		return nil
	}
	o.tools = []string{string(drover), string(podman)}
	if err := o.installImage(ctx, lab); err != nil {
		return err
	}
	runs := make([]storeRun, o.runs)
	for i := range runs {
		r := &runs[i]
		moved, err := measure(ctx, lab, trial{o.storeMiB, podman, plain})
		if err := errors.Join(err, withWarmRedis(ctx, lab, o.storeMiB, r.snapshots), withWarmRedis(ctx, lab, o.storeMiB, r.suspension)); err != nil {
			return err
		}
		r.podman = moved.whole - moved.transit
		log.Printf("the store, run %d of %d: %+v", i+1, o.runs, *r)
	}
	o = o.on("results/snapshots.md")
	millis := func(of func(storeRun) time.Duration) spread {
		return spreadOf(runs, func(r storeRun) float64 { return float64(of(r).Milliseconds()) })
	}
	first := spreadOf(runs, func(r storeRun) float64 { return float64(r.firstUpload) / (1 << 20) })
	second := spreadOf(runs, func(r storeRun) float64 { return float64(r.secondUpload) / (1 << 20) })
	both, theirs := millis(func(r storeRun) time.Duration { return r.suspend + r.resume }), millis(func(r storeRun) time.Duration { return r.podman })
	return o.conclude(table([]string{fmt.Sprintf("%d MiB", o.storeMiB), fmt.Sprintf("Median and range of %d", o.runs)}, [][]string{
		{"The first snapshot uploads, MiB", first.String()},
		{"The second, MiB", second.String()},
		{"Suspend, ms", millis(func(r storeRun) time.Duration { return r.suspend }).String()},
		{"Resume, ms", millis(func(r storeRun) time.Duration { return r.resume }).String()},
		{"Podman's checkpoint and restore, ms", theirs.String()},
	}), []verdict{
		compare("After 1% has changed, a snapshot uploads under 5%", second.median, first.median, "MiB", targetSecondUpload),
		compare("Suspending and resuming takes no longer than Podman", both.median, theirs.median, "ms", 1),
	})
}

// withRedis fails if the Redis is another afterwards, or lacks a key.
func withRedis(ctx context.Context, lab *cluster.Lab, mebibytes int, use func(context.Context, kubectl, *workload.Pod) error) (err error) {
	pod, err := workload.StartPod(ctx, lab, benchImage)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pod.Remove(context.WithoutCancel(ctx))) }()
	if err := pod.Redis.Fill(ctx, mebibytes); err != nil {
		return err
	}
	before, err := pod.Redis.State(ctx)
	if err := errors.Join(err, use(ctx, kubectl{lab, pod.Namespace}, pod)); err != nil {
		return err
	}
	after, err := pod.Redis.State(ctx)
	if err == nil && after != before {
		err = fmt.Errorf("the Redis was %+v, and is %+v", before, after)
	}
	return err
}

// withWarmRedis is for a use that is timed from its start.
func withWarmRedis(ctx context.Context, lab *cluster.Lab, mebibytes int, use func(context.Context, kubectl, *workload.Pod) error) error {
	release, err := warmMemory(copiesHeld[drover] * mebibytes)
	if err != nil {
		return err
	}
	defer release()
	return withRedis(ctx, lab, mebibytes, use)
}

func (r *storeRun) snapshots(ctx context.Context, k kubectl, pod *workload.Pod) error {
	take := func() error { return k.run(ctx, "drover", "snapshot", workload.PodName) }
	var taken v1alpha1.PodSnapshotList
	state, err := pod.Redis.State(ctx)
	if err := errors.Join(err, take(), pod.Redis.Rewrite(ctx, state.Keys), take(), pod.API.List(ctx, &taken, client.InNamespace(pod.Namespace))); err != nil {
		return err
	}
	slices.SortFunc(taken.Items, func(a, b v1alpha1.PodSnapshot) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	r.firstUpload, r.secondUpload = taken.Items[0].Status.UploadedBytes, taken.Items[1].Status.UploadedBytes
	return nil
}

func (r *storeRun) suspension(ctx context.Context, k kubectl, _ *workload.Pod) error {
	timed := func(verb string, took *time.Duration) error {
		defer func(began time.Time) { *took = time.Since(began) }(time.Now())
		return k.run(ctx, "drover", verb, workload.PodName)
	}
	return errors.Join(timed("suspend", &r.suspend), timed("resume", &r.resume))
}
