package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

// variant is how a trial differs from one container on idle nodes and an unlimited link. Only Drover has any.
type variant string

const (
	plain          variant = ""
	slowLink       variant = "1 Gbit/s"
	fourContainers variant = "four containers"
	limitedCPU     variant = "CPU limit"
	busyBurstable  variant = "busy nodes with Burstable"
	busyBestEffort variant = "busy nodes with BestEffort"
	keptName       variant = "kept name"
	oneNodeVolume  variant = "single-node volume"
	stockRuntime   variant = "stock runtime"
	saving         variant = "in a BGSAVE"
	manyProcesses  variant = "100 processes"
	manyThreads    variant = "2000 threads"
	// podStart moves nothing.
	podStart variant = "start"
)

// difference is what a variant changes.
type difference struct {
	// mebibytes is the one size at which it is measured.
	mebibytes int
	edit      func(*corev1.PodSpec)
	// prepare follows the filling.
	prepare func(workload.Redis, context.Context) error
	// surround lasts for the move alone: a starved Redis could not be filled or checked.
	surround func(context.Context, *cluster.Lab) (lift func() error, err error)
}

var variants = map[variant]difference{
	slowLink: {mebibytes: targetSize, surround: func(_ context.Context, lab *cluster.Lab) (func() error, error) {
		return limitLink(workload.RouteIn(lab).Source, slowLinkRate)
	}},
	fourContainers: {edit: addContainers},
	limitedCPU:     {edit: func(spec *corev1.PodSpec) { spec.Containers[0].Resources.Limits = cpu("100m") }},
	busyBurstable:  {edit: func(spec *corev1.PodSpec) { spec.Containers[0].Resources.Requests = cpu("250m") }, surround: keepBusy},
	busyBestEffort: {surround: keepBusy},
	keptName:       {},
	oneNodeVolume:  {edit: mountClaim},
	stockRuntime:   {mebibytes: stockSize, edit: func(spec *corev1.PodSpec) { spec.RuntimeClassName = nil }},
	saving:         {mebibytes: targetSize, prepare: workload.Redis.SaveSlowly},
	manyProcesses:  {edit: beside("for i in $(seq 100); do sleep 100000 & done")},
	manyThreads:    {edit: beside("idlers 2000 &")},
	podStart:       {},
}

// besideVariable holds a shell command that the image runs before Redis.
const besideVariable = "BESIDE"

func beside(command string) func(*corev1.PodSpec) {
	return func(spec *corev1.PodSpec) {
		spec.Containers[0].Env = []corev1.EnvVar{{Name: besideVariable, Value: command}}
	}
}

func variantNames() (names []string) {
	for _, v := range slices.Sorted(maps.Keys(variants)) {
		names = append(names, string(v))
	}
	return names
}

func cpu(amount string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(amount)}
}

func addContainers(spec *corev1.PodSpec) {
	for port := 6380; len(spec.Containers) < 4; port++ {
		spec.Containers = append(spec.Containers, corev1.Container{
			Name: fmt.Sprint("redis-", port), Image: benchImage, Args: []string{"redis-server", "--save", "", "--port", strconv.Itoa(port)},
		})
	}
}

// mountClaim has workload make the claim.
func mountClaim(spec *corev1.PodSpec) {
	spec.Volumes = []corev1.Volume{{Name: "disk", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "disk"}}}}
	spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "disk", MountPath: "/disk"}}
}

// keepBusy gives the source and the target each a pod that would use all cores.
func keepBusy(ctx context.Context, lab *cluster.Lab) (lift func() error, err error) {
	space, err := workload.NewSpace(ctx, lab, "busy-")
	if err != nil {
		return nil, err
	}
	route := workload.RouteIn(lab)
	lift = func() error { return space.Remove(ctx) }
	for _, node := range []*cluster.Machine{route.Source, route.Target} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: space.Namespace, Name: node.Name},
			Spec: corev1.PodSpec{NodeName: node.Name, TerminationGracePeriodSeconds: new(int64(1)), Containers: []corev1.Container{{
				Name: "main", Image: benchImage, Resources: corev1.ResourceRequirements{Requests: cpu("500m")},
				Command: []string{"sh", "-c", "for core in $(seq $(nproc)); do while :; do :; done & done; wait"},
			}}},
		}
		err := space.API.Create(ctx, pod)
		if err == nil {
			err = wait.PollUntilContextTimeout(ctx, sampleInterval, moveTimeout, true, func(ctx context.Context) (bool, error) {
				err := space.API.Get(ctx, client.ObjectKeyFromObject(pod), pod)
				return pod.Status.Phase == corev1.PodRunning, err
			})
		}
		if err != nil {
			return nil, errors.Join(fmt.Errorf("keep %s busy: %w", node.Name, err), lift())
		}
	}
	return lift, nil
}
