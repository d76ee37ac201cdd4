package harness

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

const residentImage = "lab.local/resident:1"

var loadResident = sync.OnceValue(func() error { return LoadProgram(context.Background(), residentImage, "../guests/resident") })

// ResidentPod has a container of ./resident for each list of arguments, and the emptyDir /shared.
func (s *Space) ResidentPod(name string, containers ...string) *corev1.Pod {
	require.NoError(s, loadResident())
	pod := SubjectPod(name)
	pod.Spec.Containers = nil
	for i, args := range containers {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: []string{"main", "second", "third", "fourth"}[i], Image: residentImage,
			Args: append([]string{fmt.Sprint("--listen=:", SubjectPort+i)}, strings.Fields(args)...),
		})
	}
	Mount(pod, "shared", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	return pod
}

// Residents waits until each container has its fixtures, and returns their instances.
func (s *Space) Residents(pod *corev1.Pod) (instances []string) {
	s.Helper()
	for i := range pod.Spec.Containers {
		instances = append(instances, s.Get(AddressOf(pod, SubjectPort+i), "/instance"))
	}
	return instances
}

func (s *Space) CheckResidents(pod *corev1.Pod, instances []string) {
	s.Helper()
	require.Equal(s, instances, s.Residents(pod), "a program was restarted")
	for i, c := range pod.Spec.Containers {
		failures, err := Request(s.Context(), http.MethodGet, AddressOf(pod, SubjectPort+i), "/check")
		require.NoError(s, err)
		require.Empty(s, failures, "container %s on %s", c.Name, pod.Spec.NodeName)
	}
}

func LimitMemory(c *corev1.Container, limit string) {
	c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(limit)}
}
