package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const drainPatience = 10 * time.Minute

// The slow drain has more to copy than its link carries in slowDrainTime.
const (
	slowDrainPods = 12
	slowDrainMiB  = 128
	// slowDrainRate is 64 Mbit/s, in bytes a second.
	slowDrainRate = 8_000_000
	slowDrainTime = 3 * time.Minute
)

var stockDrain = []string{"drain", "--pod-selector=app=drained"}

// drained is one drain of all the pods.
type drained struct {
	name   string
	policy v1alpha1.EvictionPolicy
	// took lasts until the command has returned and all pods are ready.
	took, worstPause time.Duration
	pods, restarted  int
}

// drainBench sends a Deployment's pods back and forth between two nodes.
type drainBench struct {
	kubectl
	api  client.Client
	pods int
}

func runDrains(ctx context.Context, lab *cluster.Lab, o options) error {
	if o.drainPods < 1 {
		return nil
	}
	if err := loadTalker(ctx, lab); err != nil {
		return err
	}
	small, err := withDeployment(ctx, lab, o.drainPods, corev1.Container{Image: talkerImage}, drainBench.inEachWay)
	if err != nil {
		return err
	}
	slow, err := withDeployment(ctx, lab, slowDrainPods, corev1.Container{Image: cluster.RedisImage, Args: []string{"redis-server", "--save", "", "--protected-mode", "no"}}, drainBench.overASlowLink)
	if err != nil {
		return err
	}
	var rows [][]string
	var verdicts []verdict
	for _, d := range slices.Concat(small, slow) {
		rows = append(rows, []string{d.name, fmt.Sprint(d.pods), fmt.Sprint(d.restarted), fmt.Sprintf("%.0f", d.took.Seconds()), fmt.Sprint(d.worstPause.Milliseconds())})
		if d.policy == v1alpha1.OnEvictionMigrate {
			verdicts = append(verdicts, verdict{"No pod restarts under " + d.name, fmt.Sprint(d.restarted, " restarted"), d.restarted == 0})
		}
	}
	verdicts = append(verdicts, verdict{"That drain copies for three minutes", fmt.Sprintf("%.0f s", slow[0].took.Seconds()), slow[0].took >= slowDrainTime})
	o = o.on("results/drains.md")
	return o.conclude(table([]string{"Drain", "Pods", "Restarted", "Time, s", "Worst pause, ms"}, rows), verdicts)
}

// withDeployment calls measure with that many pods on the first node.
func withDeployment(ctx context.Context, lab *cluster.Lab, pods int, main corev1.Container, measure func(drainBench, context.Context) ([]drained, error)) (results []drained, err error) {
	space, err := workload.NewSpace(ctx, lab, "drain-")
	if err != nil {
		return nil, err
	}
	b := drainBench{kubectl{lab, space.Namespace}, space.API, pods}
	defer func() {
		ctx := context.WithoutCancel(ctx)
		err = errors.Join(err, b.run(ctx, "delete", "deployment", "--all"), space.Remove(ctx), b.run(ctx, "uncordon", lab.Nodes[0].Name, lab.Nodes[1].Name))
	}()
	if err := b.start(ctx, main, lab.Nodes[0].Name, lab.Nodes[1].Name); err != nil {
		return nil, err
	}
	return measure(b, ctx)
}

func (b drainBench) inEachWay(ctx context.Context) (results []drained, err error) {
	for i, way := range []struct {
		name    string
		policy  v1alpha1.EvictionPolicy
		command []string
	}{
		{"`kubectl drain`", v1alpha1.OnEvictionMigrate, stockDrain},
		{"`kubectl drover drain`", v1alpha1.OnEvictionMigrate, []string{"drover", "drain", "--selector=app=drained"}},
		{"`kubectl drain` without Drover", v1alpha1.OnEvictionEvict, stockDrain},
	} {
		result, err := b.drain(ctx, way.name, b.lab.Nodes[i%2].Name, way.policy, way.command)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", way.name, err)
		}
		results = append(results, result)
	}
	return results, nil
}

// overASlowLink also asks each Redis whether it is the same one.
func (b drainBench) overASlowLink(ctx context.Context) ([]drained, error) {
	before, err := b.redisStates(ctx, slowDrainMiB)
	if err != nil {
		return nil, err
	}
	lift, err := limitLink(b.lab.Nodes[0], slowDrainRate)
	if err != nil {
		return nil, err
	}
	name := fmt.Sprintf("`kubectl drain`, Redis of %d MiB, %d Mbit/s", slowDrainMiB, slowDrainRate*8/1_000_000)
	result, err := b.drain(ctx, name, b.lab.Nodes[0].Name, v1alpha1.OnEvictionMigrate, stockDrain)
	if err := errors.Join(err, lift()); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	after, err := b.redisStates(ctx, 0)
	result.restarted = max(result.restarted, before.Difference(after).Len())
	return []drained{result}, err
}

// redisStates first fills each Redis to that size.
func (b drainBench) redisStates(ctx context.Context, mebibytes int) (sets.Set[workload.State], error) {
	pods, err := b.awaitReady(ctx)
	if err != nil {
		return nil, err
	}
	states := sets.New[workload.State]()
	for _, pod := range pods {
		redis := workload.Redis(func(ctx context.Context) (net.Conn, error) {
			return workload.RouteIn(b.lab).Client.DialContext(ctx, "tcp", net.JoinHostPort(pod.Status.PodIP, workload.Port))
		})
		if err := redis.Fill(ctx, mebibytes); err != nil {
			return nil, err
		}
		state, err := redis.State(ctx)
		if err != nil {
			return nil, err
		}
		states.Insert(state)
	}
	return states, nil
}

// start puts all pods on one node, and lets them run only there and on the other.
func (b drainBench) start(ctx context.Context, main corev1.Container, node, other string) error {
	labels := map[string]string{"app": "drained"}
	main.Name = "main"
	either := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node, other}}}}
	err := errors.Join(b.run(ctx, "cordon", other), b.api.Create(ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Namespace: b.namespace, Name: "drained"},
		Spec: appsv1.DeploymentSpec{Replicas: new(int32(b.pods)), Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec: corev1.PodSpec{
				RuntimeClassName: new(v1alpha1.RuntimeClass), Containers: []corev1.Container{main},
				Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
					RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{either}},
				}},
			},
		}},
	}))
	if err == nil {
		_, err = b.awaitReady(ctx)
	}
	return errors.Join(err, b.run(ctx, "uncordon", other))
}

func (b drainBench) awaitReady(ctx context.Context) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, drainPatience, true, func(ctx context.Context) (bool, error) {
		err := b.api.List(ctx, &pods, client.InNamespace(b.namespace))
		return len(pods.Items) == b.pods && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return !v1alpha1.PodHas(&pod, corev1.PodReady) }), err
	})
	return pods.Items, err
}

func (b drainBench) drain(ctx context.Context, name, node string, policy v1alpha1.EvictionPolicy, command []string) (result drained, err error) {
	result = drained{name: name, policy: policy, pods: b.pods}
	if err := b.run(ctx, "label", "pods", "--all", "--overwrite", v1alpha1.LabelOnEviction+"="+string(policy)); err != nil {
		return result, err
	}
	began := time.Now()
	if err := b.run(ctx, append(slices.Clone(command), node)...); err != nil {
		return result, err
	}
	pods, err := b.awaitReady(ctx)
	result.took = time.Since(began)
	var migrations v1alpha1.PodMigrationList
	if err := errors.Join(err, b.api.List(ctx, &migrations, client.InNamespace(b.namespace))); err != nil {
		return result, err
	}
	for _, pod := range pods {
		i := slices.IndexFunc(migrations.Items, func(m v1alpha1.PodMigration) bool {
			return m.Status.TargetPodUID == pod.UID && m.Status.Strategy == v1alpha1.StrategyLive && m.Status.Phase != v1alpha1.PhaseFailed
		})
		// An evicted pod's successor is created as it is deleted.
		pause := v1alpha1.PodCondition(&pod, corev1.PodReady).LastTransitionTime.Sub(pod.CreationTimestamp.Time)
		if i >= 0 && pod.Status.ContainerStatuses[0].RestartCount == 0 {
			pause = time.Duration(migrations.Items[i].Status.FrozenMilliseconds) * time.Millisecond
		} else {
			result.restarted++
		}
		result.worstPause = max(result.worstPause, pause)
	}
	log.Printf("%s: %s, worst pause %s, %d restarted", name, result.took, result.worstPause, result.restarted)
	return result, errors.Join(b.run(ctx, "uncordon", node), b.api.DeleteAllOf(ctx, &v1alpha1.NodeDrain{}))
}
