// Package node asks the node's own services, containerd and the kubelet, and
// describes the machine.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// ErrNoSandbox means that the node does not run the pod.
var ErrNoSandbox = errors.New("the pod has no running sandbox")

// outlastRestarts makes a call wait for a containerd that is restarting.
const outlastRestarts = `{"methodConfig": [{"name": [{}], "waitForReady": true, "timeout": "15s"}]}`

// Runtime finds pods in containerd.
type Runtime struct {
	cri         cri.RuntimeServiceClient
	images      cri.ImageServiceClient
	bundles     string
	kubeletRoot string
}

// NewRuntime connects when first used.
func NewRuntime(socket, stateDir, kubeletRoot string) (*Runtime, error) {
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(outlastRestarts),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}}))
	if err != nil {
		return nil, err
	}
	return &Runtime{cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn), filepath.Join(stateDir, "io.containerd.runtime.v2.task", "k8s.io"), kubeletRoot}, nil
}

// SandboxID returns the ID of a pod's running sandbox.
func (r *Runtime) SandboxID(ctx context.Context, uid types.UID) (string, error) {
	sandboxes, err := r.cri.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{
		State:         &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
		LabelSelector: map[string]string{"io.kubernetes.pod.uid": string(uid)},
	}})
	if err != nil {
		return "", fmt.Errorf("ask containerd: %w", err)
	}
	if len(sandboxes.GetItems()) == 0 {
		return "", ErrNoSandbox
	}
	return sandboxes.GetItems()[0].GetId(), nil
}

// Find describes a pod as it runs now.
func (r *Runtime) Find(ctx context.Context, of *corev1.Pod) (journal.Pod, error) {
	pod := journal.Pod{Namespace: of.Namespace, Name: of.Name, UID: of.UID, EmptyDirs: map[string]string{}}
	id, err := r.SandboxID(ctx, of.UID)
	if err != nil {
		return pod, err
	}
	pod.Sandbox = r.bundle(id)
	if pod.NetNS, pod.Addresses, err = r.network(ctx, id); err != nil {
		return pod, err
	}

	containers, err := r.cri.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{
		PodSandboxId: id, State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil {
		return pod, fmt.Errorf("ask containerd: %w", err)
	}
	for _, c := range containers.GetContainers() {
		status, err := r.cri.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.GetId()})
		if err != nil {
			return pod, fmt.Errorf("ask containerd: %w", err)
		}
		pod.Containers = append(pod.Containers, journal.Container{
			Name: c.GetMetadata().GetName(), ImageID: cmp.Or(c.GetImageId(), c.GetImageRef()), Bundle: r.bundle(c.GetId()), Log: status.GetStatus().GetLogPath(),
		})
	}
	slices.SortFunc(pod.Containers, func(a, b journal.Container) int { return strings.Compare(a.Name, b.Name) })

	for _, volume := range of.Spec.Volumes {
		// The kubelet makes no folder for a volume that nothing mounts.
		dir := filepath.Join(r.kubeletRoot, "pods", string(of.UID), "volumes", "kubernetes.io~empty-dir", volume.Name)
		if _, err := os.Stat(dir); volume.EmptyDir != nil && err == nil {
			pod.EmptyDirs[volume.Name] = dir
		}
	}
	return pod, nil
}

// Exit waits until containerd knows how a container has ended.
func (r *Runtime) Exit(ctx context.Context, container bundle.Bundle) (code int32, reason string, err error) {
	const interval, patience = 100 * time.Millisecond, 20 * time.Second
	err = wait.PollUntilContextTimeout(ctx, interval, patience, true, func(ctx context.Context) (bool, error) {
		response, err := r.cri.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: container.ID()})
		code, reason = response.GetStatus().GetExitCode(), response.GetStatus().GetReason()
		return response.GetStatus().GetState() == cri.ContainerState_CONTAINER_EXITED, err
	})
	return code, reason, err
}

// Stop gives a container a second to end.
func (r *Runtime) Stop(ctx context.Context, container bundle.Bundle) error {
	_, err := r.cri.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: container.ID(), Timeout: 1})
	return err
}

func (r *Runtime) bundle(id string) bundle.Bundle { return bundle.Bundle(filepath.Join(r.bundles, id)) }

// network returns nothing for a pod on the node's network.
func (r *Runtime) network(ctx context.Context, sandbox string) (netns string, addresses []netip.Addr, err error) {
	spec, err := r.bundle(sandbox).Spec()
	if err != nil {
		return "", nil, fmt.Errorf("is --containerd-state right? %w", err)
	}
	for _, namespace := range spec.Linux.Namespaces {
		if namespace.Type == specs.NetworkNamespace {
			netns = namespace.Path
		}
	}
	status, err := r.cri.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: sandbox})
	if err != nil {
		return "", nil, fmt.Errorf("ask containerd: %w", err)
	}
	network := status.GetStatus().GetNetwork()
	for _, ip := range append([]*cri.PodIP{{Ip: network.GetIp()}}, network.GetAdditionalIps()...) {
		if address, err := netip.ParseAddr(ip.GetIp()); err == nil {
			addresses = append(addresses, address)
		}
	}
	return netns, addresses, nil
}
