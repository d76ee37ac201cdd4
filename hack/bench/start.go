package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

// start is the start of one pod that never moves.
type start struct {
	// took runs from the pod's creation to Redis's first line of output.
	took time.Duration
	// shimKiB is the shim's anonymous memory. Its program's pages are shared by all pods of a node.
	shimKiB float64
}

// starts holds the starts on Drover's runtime, and on stock runc.
type starts struct{ drover, runc []start }

func measureStarts(ctx context.Context, lab *cluster.Lab, runs int) (measured starts, err error) {
	// The first start on each runtime is not counted: it reads the shim from disk.
	for run := range runs + 1 {
		ours, ourErr := measureStart(ctx, lab, new("drover"))
		theirs, theirErr := measureStart(ctx, lab, nil)
		if err := errors.Join(ourErr, theirErr); err != nil {
			return measured, fmt.Errorf("start a pod: %w", err)
		}
		if run > 0 {
			measured.drover, measured.runc = append(measured.drover, ours), append(measured.runc, theirs)
		}
	}
	return measured, nil
}

func measureStart(ctx context.Context, lab *cluster.Lab, runtimeClass *string) (s start, err error) {
	var created time.Time
	pod, err := workload.StartPodWith(ctx, lab, cluster.RedisImage, func(spec *corev1.PodSpec) {
		spec.RuntimeClassName, created = runtimeClass, time.Now()
	})
	if err != nil {
		return s, err
	}
	defer func() { err = errors.Join(err, pod.Remove(ctx)) }()
	var object corev1.Pod
	err = wait.PollUntilContextTimeout(ctx, sampleInterval, time.Minute, false, func(ctx context.Context) (bool, error) {
		err := pod.API.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: workload.PodName}, &object)
		return object.Status.Phase == corev1.PodRunning, err
	})
	if err != nil {
		return s, err
	}
	if _, err := pod.Redis.State(ctx); err != nil {
		return s, err
	}
	output, err := cluster.Output(lab.Kubectl(ctx, "logs", "--timestamps", "--namespace", pod.Namespace, workload.PodName))
	if err != nil {
		return s, err
	}
	stamp, _, _ := strings.Cut(output, " ")
	spoke, err := time.Parse(time.RFC3339Nano, stamp)
	if err != nil {
		return s, err
	}
	s.took = spoke.Sub(created)

	const script = `field() { sed -n "s/^$1:\s*//p" /proc/$2/status; }
		field RssAnon $(field PPid $(cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/$0/init.pid))`
	id := strings.TrimPrefix(object.Status.ContainerStatuses[0].ContainerID, "containerd://")
	if output, err = workload.RouteIn(lab).Source.Run(ctx, "sh", "-c", script, id); err == nil {
		_, err = fmt.Sscan(output, &s.shimKiB)
	}
	return s, err
}

func startMillis(s start) float64 { return s.took.Seconds() * 1000 }
func shimKiB(s start) float64     { return s.shimKiB }
