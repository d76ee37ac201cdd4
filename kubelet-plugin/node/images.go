package node

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// Images returns the ID of each image that a pod's running containers use. A container's own is under its
// name, and that of an image volume under "NAME at MOUNTPATH", as is the digest of a host path.
func (r *Runtime) Images(ctx context.Context, object *corev1.Pod, pod journal.Pod) (map[string]string, error) {
	hasVolumes := slices.ContainsFunc(object.Spec.Volumes, func(v corev1.Volume) bool { return v.Image != nil })
	images := map[string]string{}
	for _, c := range pod.Containers {
		if images[c.Name] = c.ImageID; !hasVolumes {
			continue
		}
		container, err := r.cri.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.Bundle.ID()})
		if err != nil {
			return nil, fmt.Errorf("ask containerd: %w", err)
		}
		for _, mount := range container.GetStatus().GetMounts() {
			if mount.GetImage().GetImage() == "" {
				continue
			}
			// The kubelet names it by a digest, but not by the same kind after a pull and without one.
			image, err := r.images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: mount.GetImage()})
			if err != nil {
				return nil, fmt.Errorf("ask containerd: %w", err)
			}
			images[c.Name+" at "+mount.GetContainerPath()] = cmp.Or(image.GetImage().GetId(), mount.GetImage().GetImage())
		}
	}
	return images, addHostPaths(images, object, pod)
}
