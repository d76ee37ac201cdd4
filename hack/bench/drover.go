package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const (
	agentMetrics   = "http://127.0.0.1:9477/metrics"
	heapMetric     = "go_memstats_heap_inuse_bytes"
	sampleInterval = 250 * time.Millisecond
	moveTimeout    = 5 * time.Minute
)

type droverSubject struct {
	lab       *cluster.Lab
	pod       *workload.Pod
	keepName  bool
	migration v1alpha1.PodMigration
}

func startDrover(ctx context.Context, lab *cluster.Lab, v variant) (subject, error) {
	pod, err := workload.StartPodWith(ctx, lab, benchImage, func(spec *corev1.PodSpec) {
		if edit := variants[v].edit; edit != nil {
			edit(spec)
		}
	})
	if err == nil && v == keptName {
		// The gap of the first pause is in the interim pod's log.
		_, err = cluster.Output(lab.Kubectl(ctx, "annotate", "--namespace", pod.Namespace, "pod", workload.PodName, v1alpha1.AnnotationKeepLogs+"=true"))
	}
	return &droverSubject{lab: lab, pod: pod, keepName: v == keptName || v == oneNodeVolume}, err
}

func (d *droverSubject) redis() workload.Redis { return d.pod.Redis }

func (d *droverSubject) move(ctx context.Context, s *sample) error {
	route := workload.RouteIn(d.lab)
	d.migration = v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.pod.Namespace, Name: "bench"},
		Spec:       v1alpha1.PodMigrationSpec{PodName: workload.PodName, TargetNode: route.Target.Name, KeepName: &d.keepName, Terms: v1alpha1.Terms{Strategy: v1alpha1.StrategyLive}},
	}
	asked := time.Now()
	if err := d.pod.API.Create(ctx, &d.migration); err != nil {
		return err
	}
	status := &d.migration.Status
	err := wait.PollUntilContextTimeout(ctx, sampleInterval, moveTimeout, true, func(ctx context.Context) (bool, error) {
		for _, node := range []*cluster.Machine{route.Source, route.Target} {
			heap, err := agentHeap(ctx, node)
			if err != nil {
				return false, fmt.Errorf("read the heap of the agent on %s: %w", node.Name, err)
			}
			s.heap = max(s.heap, heap)
		}
		err := d.pod.API.Get(ctx, client.ObjectKeyFromObject(&d.migration), &d.migration)
		if status.Phase.Final() && s.whole == 0 {
			s.whole = time.Since(asked)
		}
		// The client is watched until the old pod has gone.
		return status.Over(), err
	})
	if err != nil {
		return fmt.Errorf("in phase %q: %w", status.Phase, err)
	}
	if status.Phase != v1alpha1.PhaseSucceeded {
		return fmt.Errorf("the migration failed: %s: %s", status.Reason, status.Message)
	}
	s.frozen = time.Duration(status.FrozenMilliseconds) * time.Millisecond
	s.load = time.Duration(status.CurrentTarget().LoadMilliseconds) * time.Millisecond
	s.report = status.Source.Pause // A sequential move's is of its first attempt.
	return nil
}

func (d *droverSubject) output(ctx context.Context) (string, error) {
	return cluster.Output(d.lab.Kubectl(ctx, "logs", "--container", workload.PodName, "--namespace", d.pod.Namespace, d.migration.Status.TargetPod))
}

func (d *droverSubject) remove(ctx context.Context) error { return d.pod.Remove(ctx) }

func agentHeap(ctx context.Context, node *cluster.Machine) (float64, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, agentMetrics, nil)
	if err != nil {
		return 0, err
	}
	transport := http.Transport{DialContext: node.DialContext, DisableKeepAlives: true, DisableCompression: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	metrics, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(metrics)) {
		if value, ok := strings.CutPrefix(line, heapMetric+" "); ok {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("%s answered %s with no %s", agentMetrics, response.Status, heapMetric)
}
