package preflight

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestANodeTakesOnlyTheVolumesThatItCanAttach(t *testing.T) {
	bound := map[string]*corev1.PersistentVolume{}
	for _, name := range []string{"data", "logs"} {
		bound[name] = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
		bound[name].Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "disks"}
	}
	attached := func(volume, driver string, leaving *metav1.Time) storagev1.VolumeAttachment {
		return storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: leaving},
			Spec:       storagev1.VolumeAttachmentSpec{NodeName: "node", Attacher: driver, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume}},
		}
	}
	for name, c := range map[string]struct {
		driver  string
		has     storagev1.VolumeAttachment
		refusal string
	}{
		"room for only one":      {"disks", attached("other", "disks", nil), "its limit is 2"},
		"one is there already":   {"disks", attached("data", "disks", nil), ""},
		"another's is detaching": {"disks", attached("other", "disks", &metav1.Time{}), ""},
		"another driver's":       {"disks", attached("other", "tapes", nil), ""},
		"no such driver":         {"tapes", attached("other", "tapes", nil), "lacks disks"},
	} {
		t.Run(name, func(t *testing.T) {
			node := storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "node"}}
			node.Spec.Drivers = []storagev1.CSINodeDriver{{Name: c.driver, Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(2))}}}
			cluster := Cluster{Nodes: map[string]*corev1.Node{"node": {}}, Attachments: NewAttachments([]storagev1.CSINode{node}, []storagev1.VolumeAttachment{c.has})}
			if problem := cluster.unattachable(bound, "node"); c.refusal == "" {
				assert.Nil(t, problem)
			} else {
				require.NotNil(t, problem)
				assert.Contains(t, problem.Message, c.refusal)
			}
		})
	}
}

func TestAClaimIsADiskOnlyIfKubernetesKeepsItFromASecondNode(t *testing.T) {
	once, onePod, readers := corev1.ReadWriteOnce, corev1.ReadWriteOncePod, corev1.ReadOnlyMany
	for name, c := range map[string]struct {
		modes      []corev1.PersistentVolumeAccessMode
		attachedTo string
		want       []v1alpha1.Disk
	}{
		"for one node":     {[]corev1.PersistentVolumeAccessMode{once}, "node", []v1alpha1.Disk{{Claim: "data", Volume: "pv", Driver: "disks", Handle: "1"}}},
		"for one pod":      {[]corev1.PersistentVolumeAccessMode{onePod}, "node", []v1alpha1.Disk{{Claim: "data", Volume: "pv", Driver: "disks", Handle: "1", OnePod: true}}},
		"also for readers": {[]corev1.PersistentVolumeAccessMode{once, readers}, "node", nil},
		"not attached":     {[]corev1.PersistentVolumeAccessMode{once}, "another", nil},
	} {
		volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
		volume.Spec.AccessModes, volume.Spec.CSI = c.modes, &corev1.CSIPersistentVolumeSource{Driver: "disks", VolumeHandle: "1"}
		claimed := corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}
		pod := &corev1.Pod{Spec: corev1.PodSpec{NodeName: "node", Volumes: []corev1.Volume{claimed, claimed}}}
		attachments := NewAttachments(nil, []storagev1.VolumeAttachment{{
			Spec: storagev1.VolumeAttachmentSpec{NodeName: c.attachedTo, Attacher: "disks", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume.Name}},
		}})
		assert.Equal(t, c.want, attachments.Disks(pod, map[string]*corev1.PersistentVolume{"data": volume}), name)
	}
}
