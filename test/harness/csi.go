package harness

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/disks"
)

var diskSize = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("32Mi")}

// Disk is one of the lab's CSI driver, by the name of its PersistentVolume.
type Disk string

// Events lists each attachment, mount, unmount and detachment, with its node.
func (d Disk) Events() (history []string) {
	var events []disks.Event
	for _, machine := range Lab.Machines() {
		output, _ := os.ReadFile(machine.LogPath(cluster.Disks))
		for line := range strings.Lines(string(output)) {
			var event disks.Event
			if json.Unmarshal([]byte(line), &event) == nil && event.Disk == string(d) {
				events = append(events, event)
			}
		}
	}
	slices.SortFunc(events, func(a, b disks.Event) int { return a.Time.Compare(b.Time) })
	for _, event := range events {
		history = append(history, event.Verb+" "+event.Node)
	}
	return history
}

// Claim makes a claim of the default class, and waits for its disk.
func (s *Space) Claim(name string, mode corev1.PersistentVolumeAccessMode) (corev1.VolumeSource, Disk) {
	s.Helper()
	claim := s.claim(name, corev1.PersistentVolumeClaimSpec{AccessModes: []corev1.PersistentVolumeAccessMode{mode}})
	// A node's limit on attachments must find none that is left over.
	s.Cleanup(func() {
		s.DeleteWorkloads()
		Eventually(s.T, func() error {
			history := strings.Join(Disk(claim.Spec.VolumeName).Events(), ", ")
			return Expect(strings.Count(history, "attach") == strings.Count(history, "detach"), "disk %s is still attached: %s", name, history)
		})
	})
	return Claimed(name), Disk(claim.Spec.VolumeName)
}

func (s *Space) claim(name string, spec corev1.PersistentVolumeClaimSpec) *corev1.PersistentVolumeClaim {
	s.Helper()
	spec.Resources.Requests = diskSize
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}
	s.Create(claim)
	return Await(s, claim, "bound", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Phase == corev1.ClaimBound })
}

func Claimed(name string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

func (s *Space) Bind(name string, mode corev1.PersistentVolumeAccessMode, spec corev1.PersistentVolumeSpec) {
	s.Helper()
	spec.AccessModes, spec.Capacity = []corev1.PersistentVolumeAccessMode{mode}, diskSize
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace + "-" + name}, Spec: spec}
	require.NoError(s, API.Create(s.Context(), volume))
	s.Cleanup(func() { assert.NoError(s, API.Delete(context.Background(), volume)) })
	Await(s, volume, "available", func(v *corev1.PersistentVolume) bool { return v.Status.Phase == corev1.VolumeAvailable })
	s.claim(name, corev1.PersistentVolumeClaimSpec{AccessModes: spec.AccessModes, VolumeName: volume.Name, StorageClassName: new("")})
}
