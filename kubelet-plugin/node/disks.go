package node

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
)

// mountedDisk is how a pod has one.
type mountedDisk struct {
	name corev1.UniqueVolumeName
	// records are files that the kubelet removes once the driver has let go of the disk: for the pod, and for the node.
	records      [2]string
	major, minor int
}

func (d mountedDisk) isUnmounted() bool {
	for _, record := range d.records {
		if _, err := os.Lstat(record); !errors.Is(err, fs.ErrNotExist) {
			return false
		}
	}
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Major != d.major || m.Minor != d.minor, false })
	return err == nil && len(mounts) == 0
}

// mounted leaves out a disk that it does not find where it expects it.
func (k Kubelet) mounted(pod types.UID, disks []v1alpha1.Disk) (found []mountedDisk) {
	const record = "vol_data.json"
	root, _ := filepath.EvalSymlinks(k.Root)
	for _, disk := range disks {
		published := filepath.Join(root, "pods", string(pod), "volumes/kubernetes.io~csi", disk.Volume)
		staged := filepath.Join(root, "plugins/kubernetes.io/csi", disk.Driver, fmt.Sprintf("%x", sha256.Sum256([]byte(disk.Handle))))
		if mounts, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(filepath.Join(published, "mount"))); len(mounts) > 0 {
			found = append(found, mountedDisk{disk.UniqueName(), [2]string{filepath.Join(published, record), filepath.Join(staged, record)}, mounts[0].Major, mounts[0].Minor})
		}
	}
	return found
}

// WatchDisks returns a function that takes each of a pod's disks off the Node's volumesInUse once it is unmounted, as the kubelet would
// with its next report. Kubernetes detaches a disk only after that.
func (k Kubelet) WatchDisks(api client.Client, pod types.UID, disks []v1alpha1.Disk) (release func(context.Context) error) {
	const pollInterval = 20 * time.Millisecond
	mounted := k.mounted(pod, disks)
	return func(ctx context.Context) error {
		return wait.PollUntilContextTimeout(ctx, pollInterval, v1alpha1.HeraldPatience, true, func(ctx context.Context) (_ bool, err error) {
			mounted = slices.DeleteFunc(mounted, func(disk mountedDisk) bool {
				if err != nil || !disk.isUnmounted() {
					return false
				}
				err = k.reportUnused(ctx, api, disk)
				return err == nil
			})
			if apierrors.IsConflict(err) {
				return false, nil
			}
			return len(mounted) == 0, err
		})
	}
}

func (k Kubelet) reportUnused(ctx context.Context, api client.Client, disk mountedDisk) error {
	var before corev1.Node
	// The kubelet reports a disk before it mounts it again, which the patch would meet as a conflict.
	if err := api.Get(ctx, client.ObjectKey{Name: k.Node}, &before); err != nil || !disk.isUnmounted() {
		return err
	}
	after := before.DeepCopy()
	after.Status.VolumesInUse = slices.DeleteFunc(after.Status.VolumesInUse, func(name corev1.UniqueVolumeName) bool { return name == disk.name })
	if err := api.Status().Patch(ctx, after, client.MergeFromWithOptions(&before, client.MergeFromWithOptimisticLock{})); err != nil {
		return err
	}
	log.FromContext(ctx).Info("Reported a disk unmounted", "disk", disk.name)
	return nil
}
