package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"path/filepath"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const drainPatience = 10 * time.Minute

// drained is one drain of all the pods.
type drained struct {
	// took lasts until the command has returned and all pods are ready.
	took, worstPause time.Duration
	restarted        int
}

// drainBench sends a Deployment's pods back and forth between two nodes.
type drainBench struct {
	lab       *cluster.Lab
	api       client.Client
	namespace string
	pods      int
}

// runDrains writes its results to the page on draining, beside the other document.
func runDrains(ctx context.Context, lab *cluster.Lab, o options) (err error) {
	if o.drainPods < 1 {
		return nil
	}
	if err := loadTalker(ctx, lab); err != nil {
		return err
	}
	space, err := workload.NewSpace(ctx, lab, "drain-")
	if err != nil {
		return err
	}
	b := drainBench{lab, space.API, space.Namespace, o.drainPods}
	defer func() {
		ctx := context.WithoutCancel(ctx)
		err = errors.Join(err, b.kubectl(ctx, "delete", "deployment", "--all"), space.Remove(ctx), b.kubectl(ctx, "uncordon", lab.Nodes[0].Name, lab.Nodes[1].Name))
	}()
	from, to := lab.Nodes[0].Name, lab.Nodes[1].Name
	if err := b.start(ctx, from, to); err != nil {
		return err
	}
	stock := []string{"drain", "--pod-selector=app=small"}
	var rows [][]string
	var verdicts []verdict
	for _, way := range []struct {
		name    string
		policy  v1alpha1.EvictionPolicy
		command []string
	}{
		{"`kubectl drain`", v1alpha1.OnEvictionMigrate, stock},
		{"`kubectl drover drain --concurrency 2`", v1alpha1.OnEvictionMigrate, []string{"drover", "drain", "--selector=app=small", "--concurrency=2"}},
		{"`kubectl drain` without Drover", v1alpha1.OnEvictionEvict, stock},
	} {
		result, err := b.drain(ctx, from, way.policy, way.command)
		if err != nil {
			return fmt.Errorf("%s: %w", way.name, err)
		}
		log.Printf("%s: %s, worst pause %s, %d restarted", way.name, result.took, result.worstPause, result.restarted)
		rows = append(rows, []string{way.name, fmt.Sprint(b.pods), fmt.Sprint(result.restarted), fmt.Sprintf("%.0f", result.took.Seconds()), fmt.Sprint(result.worstPause.Milliseconds())})
		if way.policy == v1alpha1.OnEvictionMigrate {
			verdicts = append(verdicts, verdict{"No pod restarts under " + way.name, fmt.Sprint(result.restarted, " restarted"), result.restarted == 0})
		}
		from, to = to, from
	}
	if o.document != "" {
		o.document = filepath.Join(filepath.Dir(o.document), "draining.md")
	}
	return o.conclude(table([]string{"Drain", "Pods", "Restarted", "Time, s", "Worst pause, ms"}, rows)+"\n"+verdictTable("Target for drains", verdicts), verdicts)
}

func (b drainBench) kubectl(ctx context.Context, args ...string) error {
	_, err := cluster.Output(b.lab.Kubectl(ctx, append(slices.Clone(args), "--namespace", b.namespace)...))
	return err
}

// start puts all pods on one node, and lets them run only there and on the other.
func (b drainBench) start(ctx context.Context, node, other string) error {
	labels := map[string]string{"app": "small"}
	either := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node, other}}}}
	err := errors.Join(b.kubectl(ctx, "cordon", other), b.api.Create(ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Namespace: b.namespace, Name: "small"},
		Spec: appsv1.DeploymentSpec{Replicas: new(int32(b.pods)), Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels, Annotations: map[string]string{v1alpha1.AnnotationEvictionTimeout: drainPatience.String()}},
			Spec: corev1.PodSpec{
				RuntimeClassName: new(v1alpha1.RuntimeClass), Containers: []corev1.Container{{Name: "main", Image: talkerImage}},
				Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
					RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{either}},
				}},
			},
		}},
	}))
	if err == nil {
		_, err = b.awaitReady(ctx)
	}
	return errors.Join(err, b.kubectl(ctx, "uncordon", other))
}

func (b drainBench) awaitReady(ctx context.Context) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, drainPatience, true, func(ctx context.Context) (bool, error) {
		err := b.api.List(ctx, &pods, client.InNamespace(b.namespace))
		return len(pods.Items) == b.pods && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return !v1alpha1.PodHas(&pod, corev1.PodReady) }), err
	})
	return pods.Items, err
}

func (b drainBench) drain(ctx context.Context, node string, policy v1alpha1.EvictionPolicy, command []string) (result drained, err error) {
	if err := b.kubectl(ctx, "label", "pods", "--all", "--overwrite", v1alpha1.LabelOnEviction+"="+string(policy)); err != nil {
		return result, err
	}
	began := time.Now()
	if err := b.kubectl(ctx, append(slices.Clone(command), node)...); err != nil {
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
	return result, errors.Join(b.kubectl(ctx, "uncordon", node), b.api.DeleteAllOf(ctx, &v1alpha1.NodeDrain{}))
}
