package node

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// oneImageVolume is a runtime whose containers mount one image, under a name that is not its ID.
type oneImageVolume struct {
	cri.RuntimeServiceClient
	cri.ImageServiceClient
}

func (oneImageVolume) ContainerStatus(context.Context, *cri.ContainerStatusRequest, ...grpc.CallOption) (*cri.ContainerStatusResponse, error) {
	return &cri.ContainerStatusResponse{Status: &cri.ContainerStatus{Mounts: []*cri.Mount{
		{ContainerPath: "/etc/hosts"}, {ContainerPath: "/model", Image: &cri.ImageSpec{Image: "model@sha256:1"}},
	}}}, nil
}

func (oneImageVolume) ImageStatus(_ context.Context, r *cri.ImageStatusRequest, _ ...grpc.CallOption) (*cri.ImageStatusResponse, error) {
	return &cri.ImageStatusResponse{Image: &cri.Image{Id: "id of " + r.GetImage().GetImage()}}, nil
}

func TestImageVolumesAreAmongAPodsImages(t *testing.T) {
	object := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{}}}}}}
	runtime := &Runtime{cri: oneImageVolume{}, images: oneImageVolume{}}
	images, err := runtime.Images(t.Context(), object, journal.Pod{Containers: []journal.Container{{Name: "main", ImageID: "own"}}})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"main": "own", "main at /model": "id of model@sha256:1"}, images)
}
