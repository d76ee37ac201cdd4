// Command scale measures the controller and the agents in a large cluster: the lab, with simulated nodes and pods added
// to its API server. It leaves the lab fit only for `lab down`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/cli"
)

const (
	memoryLimitMiB = 300
	// idleWindow is the agents' longest period.
	idleWindow = 30 * time.Second
	patience   = 2 * time.Minute
)

type bench struct {
	lab *cluster.Lab
	api client.WithWatch
}

func main() {
	log.SetFlags(log.Ltime)
	ctrllog.SetLogger(logr.Discard())
	nodes := flag.Int("nodes", 1000, "simulated nodes")
	pods := flag.Int("pods", 30000, "simulated pods")
	kept := flag.Int("kept-addresses", 10000, "simulated pods that keep an earlier address")
	flag.Parse()
	if *nodes < 1 || *pods < 1 || *kept < 1 || *kept > mostKept {
		log.Fatalf("-nodes, -pods and -kept-addresses must be at least 1, and the last at most %d", mostKept)
	}
	if err := run(context.Background(), *nodes, *pods, *kept); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, nodes, pods, kept int) error {
	b, err := prepare(ctx)
	if err != nil {
		return err
	}
	log.Printf("adding %d nodes", nodes)
	if err := addNodes(ctx, b.api, nodes); err != nil {
		return err
	}
	err = await(ctx, "the controller to label them", func(ctx context.Context) error {
		var unlabelled corev1.NodeList
		err := b.api.List(ctx, &unlabelled, &client.ListOptions{Raw: &metav1.ListOptions{LabelSelector: "!" + v1alpha1.LabelNode}})
		if err == nil && len(unlabelled.Items) > 0 {
			err = fmt.Errorf("%d are left", len(unlabelled.Items))
		}
		return err
	})
	if err != nil {
		return err
	}
	idle := func() error { <-time.After(idleWindow); return nil }
	fmt.Printf("%-34s %8s %13s %13s %13s %14s\n", fmt.Sprintf("With %d nodes", nodes), "Seconds", "Controller:", "KiB/s to it", "Its peak MiB", "Agents:")
	empty, err := b.measure(ctx, "Idle, no pods", idle)
	if err != nil {
		return err
	}
	if _, err := b.measure(ctx, fmt.Sprintf("While %d pods are created", pods), func() error { return addPods(ctx, b.api, pods, nodes) }); err != nil {
		return err
	}
	full, err := b.measure(ctx, fmt.Sprintf("Idle, %d pods", pods), idle)
	if err != nil {
		return err
	}
	requests, err := audited(b.lab.ControlPlane, time.Time{})
	if err != nil {
		return err
	}
	lines, watchErr := watches(requests)
	if err := b.keepAddresses(ctx, kept, nodes); err != nil {
		return err
	}
	restarted, err := b.restartAndMove(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("\nWatches, from the API server's audit log:\n  %s\n", strings.Join(lines, "\n  "))
	return errors.Join(watchErr, b.judgeAgents(kept), judge(empty, full, max(full.peakMiB, restarted)))
}

// judge allows for a watch that happens to be renewed in one window and not in the other.
func judge(empty, full usage, peakMiB float64) error {
	switch {
	case peakMiB >= memoryLimitMiB:
		return fmt.Errorf("the controller took %.0f MiB, and may take %d", peakMiB, memoryLimitMiB)
	case full.controller > 1.25*empty.controller, full.agents > 2*empty.agents+0.2, full.receivedKiB > 1.5*empty.receivedKiB:
		return errors.New("idle traffic grew with the pods")
	}
	return nil
}

func prepare(ctx context.Context) (b bench, err error) {
	if b.lab, err = cluster.Open(); err != nil {
		return b, err
	}
	config, err := b.lab.RESTConfig()
	if err != nil {
		return b, err
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return b, err
	}
	if b.api, err = client.NewWithWatch(config, client.Options{Scheme: scheme}); err != nil {
		return b, err
	}
	// It would evict the pods of nodes that have no kubelet.
	if err := b.lab.ControlPlane.Services.Stop(cluster.ControllerManager); err != nil {
		return b, err
	}
	if err := startAudit(ctx, b.lab.ControlPlane); err != nil {
		return b, err
	}
	return b, await(ctx, "the API server", func(ctx context.Context) error {
		return errors.Join(b.api.List(ctx, &v1alpha1.MigrationNodeList{}), b.api.List(ctx, &corev1.NodeList{}))
	})
}

// usage is over one stretch of time. All but the peak are per second.
type usage struct{ controller, agents, receivedKiB, peakMiB float64 }

func (b bench) measure(ctx context.Context, title string, during func() error) (u usage, err error) {
	controller, err := findController(ctx, b.lab)
	if err != nil {
		return u, err
	}
	before, err := controller.receivedBytes()
	start := time.Now()
	if err := errors.Join(err, during()); err != nil {
		return u, err
	}
	seconds := time.Since(start).Seconds()
	after, bytesErr := controller.receivedBytes()
	requests, auditErr := audited(b.lab.ControlPlane, start)
	u.peakMiB, err = controller.peakMiB()
	if err := errors.Join(err, bytesErr, auditErr); err != nil {
		return u, fmt.Errorf("%s: %w", title, err)
	}
	u.receivedKiB = float64(after-before) / 1024 / seconds
	for _, r := range requests {
		if r.byController() {
			u.controller += 1 / seconds
		} else if r.byAgent() {
			u.agents += 1 / seconds
		}
	}
	fmt.Printf("%-34s %8.0f %7.2f req/s %13.1f %13.0f %8.2f req/s\n", title, seconds, u.controller, u.receivedKiB, u.peakMiB, u.agents)
	return u, nil
}

// restartAndMove has a controller start in the full cluster and move a real pod. It returns that controller's peak.
func (b bench) restartAndMove(ctx context.Context) (float64, error) {
	old, err := findController(ctx, b.lab)
	if err != nil {
		return 0, err
	}
	if _, err := old.node.Run(ctx, "kill", fmt.Sprint(old.PID)); err != nil {
		return 0, err
	}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "redis"},
		Spec:       corev1.PodSpec{NodeName: "node1", RuntimeClassName: new(v1alpha1.RuntimeClass), Containers: []corev1.Container{{Name: "redis", Image: cluster.RedisImage}}},
	}
	if err := b.api.Create(ctx, pod); err != nil {
		return 0, err
	}
	if _, err := cluster.Output(b.lab.Kubectl(ctx, "wait", "--for=condition=Ready", "--timeout="+patience.String(), "pod/redis")); err != nil {
		return 0, err
	}
	fmt.Println("\nA move to a node of the scheduler's choice, by a controller that has just started:")
	request := cli.Request{Strategy: string(v1alpha1.StrategyLive), Timeout: patience, Spec: v1alpha1.PodMigrationSpec{KeepName: new(false)}}
	if err := cli.Migrate(ctx, b.api, cli.Selection{Namespace: pod.Namespace, Names: []string{pod.Name}}, request, &cli.Progress{Out: os.Stdout}); err != nil {
		return 0, err
	}
	controller, err := findController(ctx, b.lab)
	if err != nil {
		return 0, err
	}
	peak, err := controller.peakMiB()
	fmt.Printf("Its peak: %.0f MiB\n", peak)
	return peak, err
}

func await(ctx context.Context, what string, check func(context.Context) error) (err error) {
	_ = wait.PollUntilContextTimeout(ctx, time.Second, patience, true, func(ctx context.Context) (bool, error) {
		err = check(ctx)
		return err == nil, nil
	})
	if err != nil {
		return fmt.Errorf("gave up waiting for %s: %w", what, err)
	}
	return nil
}
